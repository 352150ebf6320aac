site_name: tf_sparse_ops
site_description: Fast sparse training on CPUs for TensorFlow and Keras
site_dir: build/site
strict: true
theme:
  name: readthedocs

nav:
  - index.md
  - tutorial.md
  - Training:
      - embeddings.md
      - dynamic.md
      - attention.md
      - interactions.md
      - optimizers.md
      - regularizers.md
      - adafactor.md
      - keras2.md
      - accelerate.md
  - Serving:
      - deployment.md
      - quantization.md
  - api.md
  - reference.md
  - performance.md
  - architecture.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The optimizers' classes get their docstrings at import.
            force_inspection: true
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [tools/fence_examples.py]
            filters: ["!^_", "!^(compute_mask|has_rows|load_own_variables|on_epoch_begin)$", "!_spec"]
            show_source: false
            show_bases: false
            show_root_heading: true
            separate_signature: true
            merge_init_into_class: true
