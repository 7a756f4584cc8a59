site_name: qcnn-jax
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Manual:
      - training.md
      - settings.md
      - data.md
      - own-data.md
      - arrays.md
      - tasks.md
      - predicting.md
      - own-models.md
      - comparing.md
      - distributed.md
      - fault-tolerance.md
  - Layers and models:
      - layers.md
      - equivariance.md
      - nnx.md
      - porting.md
      - classics.md
      - capsules.md
      - quadratic.md
      - denoising.md
  - Measurements:
      - results.md
      - speed.md
  - API reference:
      - api/qcnn_jax.md
      - api/ops.md
      - api/nn.md
      - api/nnx.md
      - api/models.md
      - api/tasks.md
      - api/porting.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            filters: ["!^_", "^__call__$"]
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_bases: false
