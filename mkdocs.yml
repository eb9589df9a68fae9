site_name: jax_rope
site_description: Rotary position embeddings for JAX, as fused CUDA and CPU kernels
use_directory_urls: false  # So that site/index.html works without a server.

theme:
  name: readthedocs

nav:
  - Home: index.md
  - install.md
  - By task:
      - training.md
      - serving.md
      - diffusion.md
      - models.md
      - migrating.md
  - Reference:
      - guide.md
      - layers.md
      - caches.md
      - sharding.md
      - projection.md
      - families.md
      - accuracy.md
      - benchmarks.md
      - api.md
      - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences  # Docstrings have fenced code inside their Example sections.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
