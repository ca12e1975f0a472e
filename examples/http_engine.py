"""An HTTP engine joins each rollout's trace by `traceparent`, as vLLM and SGLang can.

OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 python examples/http_engine.py ENGINE_URL MODEL

Give the engine the same collector, and its spans show under `generate`.
"""

import json
import sys
import urllib.request

from otel_rl_trace import TraceConfig, configure_trace, inject_context, trace_span


def generate(url, model, prompt):
    with trace_span(None, "generate") as span:
        request = urllib.request.Request(
            f"{url}/v1/completions",
            json.dumps({"model": model, "prompt": prompt, "max_tokens": 16}).encode(),
            inject_context({"Content-Type": "application/json"}),
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            reply = json.load(response)
        usage = reply["usage"]
        span.set(input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])
        return reply["choices"][0]["text"]


def main(url, model):
    configure_trace(TraceConfig(enabled=True))
    for uid, prompt in enumerate(["Two and two make", "The capital of France is"]):
        with trace_span({"uid": uid, "task_name": "trivia"}, "rollout"):
            print(prompt, generate(url, model, prompt))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
