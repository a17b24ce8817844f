name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch's CUDA build in the trainer image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: make dist TAG="$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: ddpjob-${{ github.ref_name }}
          path: dist/
          compression-level: 0
