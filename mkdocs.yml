site_name: flowtrain
theme: readthedocs
nav:
  - index.md
  - How-tos:
      - how-to/own-loop.md
      - how-to/notebook.md
      - how-to/write-a-callback.md
      - how-to/evaluate.md
      - how-to/hub.md
      - how-to/fine-tune.md
      - how-to/chat.md
      - how-to/generate.md
      - how-to/pretrain.md
      - how-to/sweep.md
      - how-to/debug.md
      - how-to/look-back.md
      - how-to/scale.md
      - how-to/cluster.md
      - how-to/unattended.md
      - how-to/bucket.md
      - how-to/serve.md
  - Reference:
      - reference/models.md
      - reference/training.md
      - reference/weights.md
      - reference/dataflow.md
      - reference/images.md
      - reference/text.md
      - reference/callbacks.md
      - reference/hooks.md
      - reference/notifications.md
      - reference/checkpoints.md
      - reference/commands.md
      - api.md
      - reference/docstrings.md
  - More:
      - examples.md
      - performance.md
      - accelerators.md
      - tensorpack.md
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
