"""CPU per span, as a ratio to a bare OpenTelemetry SDK span measured in the same run.

python benchmarks/spans.py
"""

import statistics
import tempfile
import time
import uuid
from dataclasses import dataclass, field

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import otel_rl_trace as rl

SPANS, ROUNDS, CALLS = 10_000, 15, 300_000
SCRATCH = tempfile.TemporaryDirectory()


@dataclass
class Sample:
    uid: int
    task_name: str = "gsm8k"
    status: str = "init"
    session_uid: int = 7
    extra_fields: dict = field(default_factory=lambda: {"_trace_train_step": 3, "_trace_model_step": 2})


class Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def cpu_us(work, count):
    """CPU of all threads, for each of `count` things that `work` does."""
    began = time.process_time()
    work()
    return (time.process_time() - began) / count * 1e6


def bare_sdk(samples):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Discard(), max_queue_size=len(samples)))
    tracer = provider.get_tracer("benchmark")
    for sample in samples:
        attributes = {
            "rl.rollout.uid": str(sample.uid),
            "rl.task.name": sample.task_name,
            "rl.rollout.status": sample.status,
            "rl.rollout.session_uid": str(sample.session_uid),
            "rl.train_step": 3,
            "rl.model_step": 2,
            "rl.worker.rank": 1,
            "engine": "vllm",
        }
        with tracer.start_as_current_span("generate", attributes=attributes):
            pass
    provider.shutdown()


def ours(samples, mode):
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=folder, write_mode=mode, min_free_mb=0))
    for sample in samples:
        with rl.trace_span(sample, "generate", worker_rank=1, engine="vllm"):
            pass
    rl.flush_trace(60)
    assert rl.trace_stats()["events_written"] == 2 * len(samples)
    rl.close_trace()


def calls(function, sample):
    for _ in range(CALLS):
        function(sample)


def main():
    samples = [Sample(uuid.uuid4().int) for _ in range(SPANS)]
    cases = {
        "bare SDK span": lambda: bare_sdk(samples),
        "span with JSONL (auto)": lambda: ours(samples, "auto"),
        "span with JSONL (buffered)": lambda: ours(samples, "buffered"),
    }
    rounds = [{name: cpu_us(work, SPANS) for name, work in cases.items()} for _ in range(ROUNDS)]
    for name in cases:
        ratio = statistics.median(one[name] / one["bare SDK span"] for one in rounds)
        print(f"{name:32} {statistics.median(one[name] for one in rounds):6.1f} us  {ratio:.2f}x")

    def plain(sample):
        return None

    traced = rl.trace_function("generate")(plain)
    added = statistics.median(
        cpu_us(lambda: calls(traced, samples[0]), CALLS) - cpu_us(lambda: calls(plain, samples[0]), CALLS)
        for _ in range(ROUNDS)
    )
    print(f"{'decorator with tracing off':32} {added:6.2f} us added")


if __name__ == "__main__":
    main()
