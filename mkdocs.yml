site_name: flowtrain
theme: readthedocs
nav:
  - index.md
  - How-tos:
      - How to write a callback: writing-callbacks.md
      - How to fine-tune: fine-tuning.md
      - How to pre-train: pretraining.md
      - How to sweep: sweeps.md
      - How to debug a run: debugging.md
      - How to run on a cluster: cluster.md
      - How to run on a bucket: buckets.md
  - Models and data:
      - own-loop.md
      - models.md
      - dataflow.md
      - splits.md
      - images.md
      - detection.md
      - text.md
      - graphs.md
      - live-data.md
  - Callbacks and runs:
      - callbacks.md
      - evaluation.md
      - step-callbacks.md
      - stats.md
      - notifications.md
      - checkpoints.md
  - Weights:
      - weights.md
      - freezing.md
      - serving.md
  - Scale and speed:
      - scaling.md
      - asynchronous.md
      - accelerators.md
      - performance.md
  - Reference:
      - examples.md
      - tensorpack.md
      - api.md
      - architecture.md
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__init__$", "^__call__$"]
            # A NamedTuple has no signature here; the tests compare each Args section with the real one.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            heading_level: 2
