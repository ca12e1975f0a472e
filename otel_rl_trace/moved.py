"""Where the modules of release 0.1.0 are now."""

HOMES = {
    "otel_rl_trace.tracing.config": ["otel_rl_trace.config.settings"],
    "otel_rl_trace.tracing.environment": ["otel_rl_trace.config.environment"],
    "otel_rl_trace.tracing.fields": ["otel_rl_trace.samples.fields"],
    "otel_rl_trace.tracing.recorder": ["otel_rl_trace.xtuner.recorder"],
    "otel_rl_trace.tracing.store": ["otel_rl_trace.xtuner.store"],
    "otel_rl_trace.tracing.targets": ["otel_rl_trace.samples", "otel_rl_trace.samples.shapes"],
}
