site_name: numpyro_bounds
theme: readthedocs
nav:
  - index.md
  - method.md
  - choosing.md
  - designs.md
  - statuses.md
  - data.md
  - results.md
  - models.md
  - reference.md
  - studies.md
  - comparison.md
  - limits.md
  - figures.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: {warn_unknown_params: false, warnings: false}
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
