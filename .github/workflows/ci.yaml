name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the test of an upgrade builds the release from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The runner has Docker, kind, kubectl, helm, Chromium and conda.
      - name: Install promtool and SeaweedFS, and make room for torch's CUDA build in the images
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends prometheus
          conda create --yes --quiet --prefix "$RUNNER_TEMP/weed" --override-channels --channel conda-forge seaweedfs
          sudo ln -s "$RUNNER_TEMP/weed/bin/weed" /usr/local/bin/weed
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: .ci/run
