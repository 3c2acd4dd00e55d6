# The manual as a site. `make docs` builds it into site/, and fails on any warning.
site_name: Embedrock
site_description: Train large embedding tables fast, on ordinary hardware.
strict: true
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: |
  tools/
not_in_nav: |
  examples/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/tools/site_pages.py]
watch: [src, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/tools/docstrings.py]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # one entry may describe several. tests/project/test_docstrings.py checks them
            filters: public
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - From data to a model:
          - training.md
          - daily-loop.md
          - retrieval.md
          - serving.md
      - In your framework:
          - pytorch.md
          - tensorflow.md
          - from-tpu.md
          - keras.md
          - jax.md
      - Tables on their own:
          - tables.md
          - raw-keys.md
          - large-and-small-tables.md
          - checkpoints.md
          - your-own-optimizer.md
      - More hardware:
          - sharding.md
          - gpu.md
      - Computing with arrays:
          - programs.md
          - segments.md
  - Reference:
      - command-line.md
      - input-files.md
      - models.md
      - optimizers.md
      - api.md
      - api-frameworks.md
      - ops.md
      - checkpoint-format.md
      - model-format.md
      - changelog.md
  - Explanation:
      - how-training-works.md
      - accuracy.md
      - performance.md
      - architecture.md
      - contributing.md
