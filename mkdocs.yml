site_name: Squall
site_description: Defend image classifiers with randomness, and measure how robust a randomized classifier really is.
use_directory_urls: false
extra_css: [docs/style.css]
hooks: [docs/layout.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
nav:
  - Squall: README.md
  - Measure:
      - docs/audit.md
      - docs/checkpoint.md
      - docs/reports.md
      - docs/data.md
      - docs/attacks.md
      - docs/extending.md
  - Defend:
      - docs/defenses.md
      - docs/barrage.md
      - docs/noise.md
      - docs/training.md
      - docs/shipping.md
  - Results:
      - docs/experiments.md
      - docs/findings.md
      - docs/benchmarks.md
  - Reference:
      - docs/glossary.md
      - docs/api.md
      - docs/formats.md
      - docs/architecture.md
      - CHANGELOG.md
