site_name: gpytorch-degp
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
hooks:
  - docs/gallery.py
exclude_docs: |
  gallery.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - worth-it.md
  - Start from what you have:
      - svgp.md
      - tables.md
      - columns.md
      - networks.md
  - Train and predict:
      - training.md
      - targets.md
      - prediction.md
      - metrics.md
  - Make decisions:
      - bandits.md
      - bayesian-optimization.md
  - Understand the model:
      - concepts.md
      - remainder.md
      - kernels.md
      - methods.md
  - Ship and maintain:
      - distillation.md
      - integrations.md
      - scaling.md
      - formats.md
      - troubleshooting.md
  - Notebooks:
      - notebooks/index.md
  - Benchmarks:
      - benchmarks/inducing-points.md
      - benchmarks/gpytorch.md
      - benchmarks/tables.md
      - benchmarks/text.md
      - benchmarks/uci.md
      - benchmarks/shift.md
      - benchmarks/methods.md
      - benchmarks/networks.md
      - benchmarks/distillation.md
      - benchmarks/familiarity.md
      - benchmarks/images.md
      - benchmarks/speed.md
      - benchmarks/targets.md
      - benchmarks/forecasts.md
      - benchmarks/decisions.md
  - API reference:
      - reference/core.md
      - reference/fit.md
      - reference/sklearn.md
      - reference/kernels.md
      - reference/baselines.md
      - reference/metrics.md
      - reference/decisions.md
  - changelog.md
  - contributing.md
