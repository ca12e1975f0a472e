"""XTuner's analysis functions, over our one engine."""

import os
from pathlib import Path

import msgspec

from otel_rl_exporters.guard import logger
from otel_rl_trace.analysis.source import Source
from otel_rl_trace.tracing.event import TraceEvent


def load_trace_jsonl(path: str | os.PathLike[str]) -> list[TraceEvent]:
    """The rollout events of a file or a folder, in file order. Damaged lines are skipped, with a warning."""
    source = Source(Path(path).expanduser())
    try:
        source.read_new(final=True)
        source.require_lines(allow_empty=True)
        count, problems = source.skipped()
        if count:
            first = problems[0]
            logger.warning("otel-rl-trace: skipped %d line(s), first %s:%s", count, first.file, first.line)
        lines = source.db.stream("SELECT text FROM clean_lines WHERE rollout IS NOT NULL ORDER BY row_id")
        return [TraceEvent.from_dict(msgspec.json.decode(text)) for (text,) in lines]
    finally:
        source.db.close()
