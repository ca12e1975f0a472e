"""Forwarding to a global provider that wraps the SDK's."""

import pytest

from support.common import ROOT, script, tracing_on


def test_spans_reach_logfires_exporters(folder, tmp_path):
    python = ROOT / ".tools/logfire/bin/python"
    if not python.exists():
        pytest.skip("needs Logfire: make tools")
    code = """
        import logfire
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        import otel_rl_trace as rl
        exporter = InMemorySpanExporter()
        logfire.configure(
            inspect_arguments=False,
            send_to_logfire=False, console=False, additional_span_processors=[SimpleSpanProcessor(exporter)]
        )
        with rl.trace_span({"uid": 1}, "rollout", reward=0.5), logfire.span("theirs"):
            pass
        *_, theirs, ours = exporter.get_finished_spans()
        print(ours.name, ours.attributes["rl.reward"], theirs.parent == ours.context)
        print(rl.trace_stats()["faults"])
    """
    done = script(code, executable=python, cwd=tmp_path, env=tracing_on(folder, forward_to_global_provider=1))
    assert done.stdout.split() == ["rollout", "0.5", "True", "0"]
