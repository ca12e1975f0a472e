"""XTuner's store: queries over the latest events of this process."""

from collections.abc import Iterator

import msgspec

from otel_rl_exporters.format.redaction import redact_message
from otel_rl_exporters.format.shard_names import ROLLOUT_PREFIX, shard_name
from otel_rl_exporters.format.values import clean_text
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.jsonl.writer import JsonlWriter
from otel_rl_trace.config.settings import TraceConfig
from otel_rl_trace.tracing.event import TraceEvent, line_of
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.runtime import FLUSH_TIMEOUT_S
from otel_rl_trace.xtuner.timelines import LARGE, Timelines

_CATCH_UP_S = 10.0

_guard = Guard("storing an event")


class InMemoryTraceStore:
    """Keeps rollout events for queries, and writes them to the config's folder if it has one.

    The two limits of the config bound memory, oldest event first. They never thin the files.
    """

    _writer: JsonlWriter | None

    def __init__(self, config: TraceConfig | None = None) -> None:
        self._stand_on(Pipeline(config or TraceConfig()))

    def append(self, event: TraceEvent) -> None:
        """Record an event that you built yourself."""
        if self.config.enabled:
            with _guard:
                line = line_of(event)
                if line.error_msg:
                    line.error_msg = clean_text(redact_message(line.error_msg, self.config.error_messages))
                self.pipeline.emit(line)

    def get_timeline(self, trace_id: str) -> list[TraceEvent]:
        """The events of one rollout, named `task:uid`, oldest first."""
        return [_decode(line) for line in self.timelines.lines_of(trace_id)]

    def get_all_timelines(self) -> dict[str, list[TraceEvent]]:
        """The events of each rollout."""
        timelines = {trace_id: self.get_timeline(trace_id) for trace_id in self.timelines.rollouts()}
        return {trace_id: events for trace_id, events in timelines.items() if events}

    def get_latest(self, trace_id: str) -> TraceEvent | None:
        """The last event of one rollout."""
        lines = self.timelines.lines_of(trace_id)
        return _decode(lines[-1]) if lines else None

    def query_latest(self) -> dict[str, TraceEvent]:
        """The last event of each rollout."""
        latest = {trace_id: self.get_latest(trace_id) for trace_id in self.timelines.rollouts()}
        return {trace_id: event for trace_id, event in latest.items() if event is not None}

    def has_stage(self, trace_id: str, stage: str) -> bool:
        """Whether the rollout has an event of this name, such as `judge.end`."""
        return any(event.stage == stage for event in self.get_timeline(trace_id))

    def events(self) -> list[TraceEvent]:
        """All that are kept, oldest first."""
        return [_decode(line) for line in self.timelines.all_lines()]

    def flush_jsonl(self) -> bool:
        """Wait briefly for the files. False if they are late."""
        writer = self.pipeline.writer
        return writer is None or writer.flush(FLUSH_TIMEOUT_S)

    def close(self) -> bool:
        """Close the files and OTLP. Queries go on working."""
        return self.pipeline.close()

    def after_fork(self) -> None:
        """Forget the parent's lock. A fork does this by itself."""
        self._timelines.after_fork()

    @property
    def timelines(self) -> Timelines:
        """What the queries read. Its first use loads the events that were written before."""
        if self._writer is not None:
            with self._timelines.lock:
                if (writer := self._writer) is not None:
                    if self._timelines not in self.pipeline.sinks:
                        self.pipeline.sinks.append(self._timelines)
                    writer.flush(_CATCH_UP_S)
                    self._timelines.put_first(_rollout_lines(writer))
                    self._writer = None
        return self._timelines

    def _stand_on(self, pipeline: Pipeline, writer: JsonlWriter | None = None) -> None:
        """With a `writer`, nothing is kept until the first query, which reads that writer's files."""
        self.config = pipeline.config
        self.pipeline = pipeline
        self._timelines = Timelines(self.config.max_events, self.config.max_events_per_trace)
        self._writer = writer
        if writer is None:
            pipeline.sinks.append(self._timelines)


def store_for(pipeline: Pipeline) -> InMemoryTraceStore:
    """A store over a pipeline of the runtime's. Few jobs ask it anything, so the files stand in for it."""
    store = object.__new__(InMemoryTraceStore)
    store._stand_on(pipeline, pipeline.writer if pipeline.config.max_events >= LARGE else None)
    return store


def _rollout_lines(writer: JsonlWriter) -> Iterator[bytes]:
    for number in range(writer.series[0].number + 1):
        path = writer.folder / shard_name(ROLLOUT_PREFIX, writer.id, number)
        with ignoring(OSError), path.open("rb") as shard:  # the disk budget may have removed it
            yield from (line for line in shard if line.endswith(b"\n"))


def _decode(line: bytes) -> TraceEvent:
    return TraceEvent.from_dict(msgspec.json.decode(line))
