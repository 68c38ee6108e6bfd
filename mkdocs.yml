site_name: gaussjax
theme: readthedocs
nav:
  - Getting started: index.md
  - Gaussians: gaussians.md
  - Mixtures and EM: mixtures.md
  - What fit does: fitting.md
  - Richer models: models.md
  - Heavy tails and an unknown K: families.md
  - Recipes: recipes.md
  - Gradients: gradients.md
  - Scale: scale.md
  - Files and plots: files-and-plots.md
  - From scikit-learn or mclust: migrating.md
  - Precision and devices: precision.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - Reference: reference.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_root_full_path: false
            members_order: source
            filters: ["!^_"]
