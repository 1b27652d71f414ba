# Zensical builds the manual from this file.
site_name: Parquet to a trained model
site_dir: build/site

theme:
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - packages/callbacks-periodic/src
            - packages/collation-facade/src
            - packages/core-runner/src
            - packages/io-petastorm-adaptor/src
            - packages/loaders-combined/src
          options:
            merge_init_into_class: true
            filters: ["!^_"]
            show_root_heading: true
            show_source: false

nav:
  - Quick start: index.md
  - Guides:
      - Tables: tables.md
      - Language models: language-models.md
      - Images and audio: images-and-audio.md
      - With torchvision: torchvision.md
      - Our loaders in other trainers: other-trainers.md
      - Many machines: distributed.md
      - Large models: large-models.md
  - Loading Parquet:
      - ParquetLoader: io-petastorm-adaptor.md
      - Files, buckets and filters: parquet-sources.md
      - Delta, Iceberg, data frames and datasets: parquet-tables.md
      - Columns and types: parquet-columns.md
      - Groups, windows and sampling: groups-and-sampling.md
      - Caching: caching.md
      - Encoding: encoding.md
      - Writing Parquet: writing-parquet.md
      - Petastorm datasets: petastorm.md
  - Training:
      - The runner: core-runner.md
      - Metrics and logs: metrics-and-logs.md
      - Resume: resume.md
      - Resuming an edited script: editing-a-run.md
      - Checkpoints: checkpoints.md
      - Compiling the step: compile.md
      - GPU: gpu.md
      - Periodic callbacks: callbacks-periodic.md
  - Other loaders:
      - Combining loaders: loaders-combined.md
      - Collation, packing and tensors: collation-facade.md
      - Protocols: protocols.md
  - Migration:
      - From Catalyst: migrating-from-catalyst.md
      - From Lightning: migrating-from-lightning.md
      - From Petastorm: migrating-from-petastorm.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
  - Architecture: architecture.md
  - Contributing: contributing.md
