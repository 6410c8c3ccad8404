site_name: flowtrain
theme: readthedocs
nav:
  - index.md
  - models.md
  - dataflow.md
  - splits.md
  - images.md
  - detection.md
  - text.md
  - live-data.md
  - callbacks.md
  - evaluation.md
  - writing-callbacks.md
  - step-callbacks.md
  - stats.md
  - notifications.md
  - checkpoints.md
  - buckets.md
  - fine-tuning.md
  - weights.md
  - freezing.md
  - serving.md
  - scaling.md
  - asynchronous.md
  - accelerators.md
  - performance.md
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
