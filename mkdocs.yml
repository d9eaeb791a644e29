site_name: fastcollate
site_dir: target/site
strict: true
# So that links work from disk too.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  palette:
    primary: deep orange
  features: [content.code.copy, navigation.sections, navigation.tabs]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_section_style: list
            extensions: [scripts/doctest_blocks.py]
            filters: ["!^_"]
            inherited_members: [set_epoch, state_dict, load_state_dict]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Guides:
      - guides/switching.md
      - guides/faster-trainer.md
      - guides/chat-lora.md
      - guides/preferences.md
      - guides/grpo.md
      - guides/scoring.md
      - guides/retrieval.md
      - guides/masked-lm.md
      - guides/pretraining.md
      - guides/images-and-speech.md
      - guides/tensorflow-and-jax.md
      - guides/own-collator.md
  - Reference:
      - Overview:
          - reference/installing.md
          - reference/api.md
          - reference/features.md
          - reference/differences.md
          - reference/benchmarks.md
      - Batches:
          - reference/inspecting.md
          - reference/collators.md
          - reference/objectives.md
          - reference/packed-batches.md
          - reference/images.md
          - reference/speech.md
          - reference/frameworks.md
      - Training:
          - reference/trainer.md
          - reference/compact.md
          - reference/families.md
          - reference/profile.md
          - reference/trl.md
      - Data:
          - reference/loader.md
          - reference/streams.md
          - reference/token-files.md
          - reference/packing.md
          - reference/arrow.md
          - reference/caching.md
      - Guarantees:
          - reference/formats.md
          - reference/robustness.md
  - Internals:
      - internals/architecture.md
      - internals/compacting.md
      - internals/performance.md
      - internals/developing.md
