site_name: pointgraph
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - inputs.md
  - neighborhoods.md
  - cross-attention.md
  - physics.md
  - geometry.md
  - message-passing.md
  - models.md
  - pretrained.md
  - fine-tuning.md
  - ptv3.md
  - volt.md
  - detectors.md
  - recipes.md
  - lidar.md
  - own-scans.md
  - migrating.md
  - pytorch.md
  - performance.md
  - api.md
  - architecture.md
  - development.md
validation:
  anchors: warn
markdown_extensions:
  - admonition
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_[^_]", "!^extra_repr$", "!^__(repr|post_init)__$", "!^reset_parameters$"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
