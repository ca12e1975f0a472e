"""Send a rollout to Jaeger, Tempo or a collector. docs/backends.md says how to start one.

OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 python examples/otlp.py
"""

import sys
import time

from otel_rl_trace import TraceConfig, configure_trace, flush_trace, trace_event, trace_span, trace_stats

configure_trace(TraceConfig(enabled=True, service_name="otlp-example"))
if trace_stats()["otlp_destination"] is None:
    sys.exit("Set OTEL_EXPORTER_OTLP_ENDPOINT to your collector's address.")

with trace_span({"task_name": "gsm8k", "uid": 1}, "rollout") as rollout:
    trace_event(None, "queued")
    with trace_span(None, "generate", input_tokens=12, output_tokens=80):
        time.sleep(0.05)
    rollout.set(reward=1.0)

if not flush_trace(timeout_s=10):
    sys.exit("The collector did not take the spans.")
print(f"Sent trace {rollout.get_span_context().trace_id:032x} to {trace_stats()['otlp_destination']}")
