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
  - Tutorial: tutorial.md
  - How to:
      - Find out why a job hangs: hung.md
      - Find out why steps are slow: slow.md
      - Find out why a run has stopped learning: learning.md
      - See inside engines and GPUs: engines.md
      - Be told when something is wrong: watch.md
      - Keep a long run: archive.md
      - Trace your own code: api.md
      - Trace code that you do not edit: frameworks.md
      - Trace on Ray: ray.md
      - Trace a job on Slurm: slurm.md
      - Time weight refits: refit.md
      - Send spans to Jaeger or Tempo: backends.md
      - Ship or export the files: shipping.md
      - Keep secrets out of traces: redaction.md
      - Use the viewer: viewer.md
      - Install beside a pinned stack: installing.md
      - When tracing itself is at fault: troubleshooting.md
  - Frameworks:
      - TRL: trl.md
      - RLlib: rllib.md
      - verl: verl.md
      - slime: slime.md
      - XTuner: xtuner.md
      - OpenRLHF: openrlhf.md
      - SkyRL: skyrl.md
      - AReaL: areal.md
      - verifiers: verifiers.md
      - The openai client: openai.md
      - Tune, Train and Nsight: ray-libraries.md
  - How it judges:
      - The evidence: evidence.md
      - What is stuck: stuck.md
      - Reports: analysis.md
      - The time budget: budget.md
  - Reference:
      - Glossary: glossary.md
      - Commands: reference/commands.md
      - Python API: reference/python.md
      - JSON keys: reference/json.md
      - Diagnosis codes: reference/diagnoses.md
      - Metrics: reference/metrics.md
      - Settings: configuration.md
      - Attributes: attributes.md
      - File formats: file-format.md
  - The project:
      - What has and has not been run: testing.md
      - Performance: performance.md
      - Architecture: architecture.md
