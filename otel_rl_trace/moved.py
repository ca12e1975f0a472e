"""Where the modules of release 0.1.0 are now."""

HOMES = {
    "otel_rl_trace.analysis.export": ["otel_rl_trace.transfer.export"],
    "otel_rl_trace.analysis.selection": ["otel_rl_trace.analysis.ingest.selection"],
    "otel_rl_trace.analysis.ship": ["otel_rl_trace.transfer.ship"],
    "otel_rl_trace.cluster.collect": ["otel_rl_trace.transfer.collect"],
    "otel_rl_trace.importing": ["otel_rl_trace.transfer.importing"],
    "otel_rl_trace.importing.importer": ["otel_rl_trace.transfer.importing.importer"],
    "otel_rl_trace.importing.logs": ["otel_rl_trace.transfer.importing.logs"],
    "otel_rl_trace.importing.refit_logs": ["otel_rl_trace.transfer.importing.refit_logs"],
    "otel_rl_trace.importing.train_events": ["otel_rl_trace.transfer.importing.train_events"],
    "otel_rl_trace.integrations.attach": [
        "otel_rl_trace.integrations.functions",
        "otel_rl_trace.integrations.registry",
    ],
    "otel_rl_trace.integrations.attach.instrumentor": ["otel_rl_trace.integrations.instrumentor"],
    "otel_rl_trace.tracing.config": ["otel_rl_trace.config.settings"],
    "otel_rl_trace.tracing.environment": ["otel_rl_trace.config.environment"],
    "otel_rl_trace.tracing.fields": ["otel_rl_trace.samples.fields"],
    "otel_rl_trace.tracing.recorder": ["otel_rl_trace.xtuner.recorder"],
    "otel_rl_trace.tracing.store": ["otel_rl_trace.xtuner.store"],
    "otel_rl_trace.tracing.targets": ["otel_rl_trace.samples", "otel_rl_trace.samples.shapes"],
}
