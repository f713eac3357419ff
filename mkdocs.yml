site_name: torch_dfo
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Which optimizer: index.md
  - Using it:
      - training-loops.md
      - minimize.md
      - closures.md
      - gpu.md
      - no-gradient.md
      - fine-tuning.md
      - ask-tell.md
      - hybrid-and-audit.md
      - algorithms.md
  - Frameworks:
      - lightning.md
      - skorch.md
      - accelerate.md
      - distributed.md
  - Studies:
      - mnist.md
      - groundwater.md
      - groundwater-model.md
      - groundwater-benchmark.md
      - aquifer-files.md
      - aquifer.md
      - control.md
      - results.md
  - performance.md
  - reference.md
  - architecture.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
