site_name: ddpjob
site_description: PyTorch training on Kubernetes, where a fault costs seconds and never changes the result

theme:
  name: mkdocs
  color_mode: auto
  highlightjs: false  # it would be loaded from another host

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/laptop.md
      - tutorials/cluster.md
      - tutorials/teams.md
  - How-to guides:
      - ways-in.md
      - frameworks.md
      - protect.md
      - library.md
      - sharding.md
      - strategies.md
      - other-frameworks.md
      - local.md
      - client.md
      - page.md
      - debugging.md
      - trackers.md
      - report.md
      - retry.md
      - troubleshooting.md
      - install.md
      - volumes.md
      - buckets.md
      - gpus.md
      - scheduling.md
      - spares.md
      - from-torchrun.md
      - from-ray-train.md
      - from-kubeflow.md
  - Reference:
      - fields.md
      - command.md
      - library-reference.md
      - client-reference.md
      - environment.md
      - metrics.md
      - alerts.md
      - performance.md
      - glossary.md
  - Explanation:
      - faults.md
      - checkpoints.md
      - warm-start.md
      - stalls.md
      - security.md
      - architecture.md
