site_name: expfam_jax
site_description: Batched maximum likelihood for exponential families, from A and T alone.
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  *.pyc
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [docs/site_hooks.py:FenceExamples]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
nav:
  - Start: index.md
  - Coming from other tools: coming-from.md
  - Fitting:
      - Samples: fitting.md
      - Regression: regression.md
      - Latent models: latent.md
      - Statuses: statuses.md
  - Families:
      - The catalogue: catalogue.md
      - Methods, truncation, products and curves: families.md
      - A new family: new-family.md
  - After the fit:
      - Tests, comparisons and resampling: inference.md
      - Profiles and bounds: efficiency.md
      - Sufficiency: sufficiency.md
      - Bayes: bayes.md
      - Plots: plots.md
  - Scale:
      - Many devices, and gradients: scale.md
      - Larger than memory: large-data.md
      - GPUs: gpu.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - Accuracy: accuracy.md
      - Speed: speed.md
      - Benchmark results: results.md
      - The sweep: sweep.md
      - Internals: internals.md
