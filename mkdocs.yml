site_name: otel-rl-trace
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start here: index.md
  - What is wrong:
      - It hangs: hung.md
      - It crashed: crashed.md
      - It is slow: slow.md
      - It stopped learning: learning.md
      - It ran out of memory: memory.md
  - Trace a job:
      - Tutorial: tutorial.md
      - Install: installing.md
      - A framework, or code that you do not edit: frameworks.md
      - Notes on each framework: framework-notes.md
      - verl: verl.md
      - XTuner: xtuner.md
      - Your own code: api.md
      - On Ray or Slurm: ray.md
      - Engines and GPUs: engines.md
      - Keep secrets out: redaction.md
  - Use the traces:
      - The viewer: viewer.md
      - Alerts and metrics: watch.md
      - JSON, SQL and Python: analysis.md
      - Keep a long run: archive.md
      - Send spans to a backend: backends.md
      - Ship or export the files: shipping.md
  - How it judges:
      - A hang: stuck.md
      - Time: budget.md
  - Reference:
      - Glossary: glossary.md
      - Diagnosis codes: reference/diagnoses.md
      - Commands: reference/commands.md
      - Python API: reference/python.md
      - JSON keys: reference/json.md
      - Metrics: reference/metrics.md
      - Settings: configuration.md
      - Attributes: attributes.md
      - File formats: file-format.md
  - The project:
      - Accuracy and cost: performance.md
      - What has and has not been run: testing.md
      - Architecture: architecture.md
