"""The latest events of this process, in bounded memory."""

import itertools
import threading
from collections import OrderedDict, deque

import msgspec

from otel_rl_exporters import process
from otel_rl_exporters.guard import Guard
from otel_rl_trace.tracing.config import TraceConfig
from otel_rl_trace.tracing.event import TraceEvent, line_of
from otel_rl_trace.tracing.pipeline import Pipeline

FLUSH_TIMEOUT_S = 0.2
_LARGE = 10_000

_guard = Guard("storing an event")


class InMemoryTraceStore:
    """Keeps rollout events for queries, and writes them to the config's folder if it has one.

    The two limits of the config bound memory, oldest event first. They never thin the files.
    """

    def __init__(self, config: TraceConfig | None = None) -> None:
        self.config = config or TraceConfig()
        self.pipeline = Pipeline(self.config)
        self.pipeline.lines.on_rollout_line = self._take
        self._most = max(self.config.max_events, 1)
        self._most_per_trace = max(self.config.max_events_per_trace, 1)
        # Encoded lines: they are already at hand, small, and invisible to the garbage collector.
        self._arrived: deque[bytes] = deque(maxlen=self._most)
        self._lines: OrderedDict[int, tuple[str, bytes]] = OrderedDict()
        self._timelines: dict[str, list[int]] = {}
        self._numbers = itertools.count()
        # Sorting lines by rollout is a tenth of a span's cost, and most jobs never ask the store anything.
        # So a large store only keeps the latest lines until its first query.
        self._sorting = self._most < _LARGE
        self.after_fork()
        process.adopt(self)

    def append(self, event: TraceEvent) -> None:
        if self.config.enabled:
            with _guard:
                self.pipeline.lines.emit(line_of(event))

    def get_timeline(self, trace_id: str) -> list[TraceEvent]:
        with self._lock:
            lines = [self._lines[number][1] for number in self._sorted().get(trace_id, ())]
        return [_decode(line) for line in lines]

    def get_all_timelines(self) -> dict[str, list[TraceEvent]]:
        timelines = {trace_id: self.get_timeline(trace_id) for trace_id in list(self._sorted())}
        return {trace_id: events for trace_id, events in timelines.items() if events}

    def get_latest(self, trace_id: str) -> TraceEvent | None:
        with self._lock:
            numbers = self._sorted().get(trace_id)
            return _decode(self._lines[numbers[-1]][1]) if numbers else None

    def query_latest(self) -> dict[str, TraceEvent]:
        latest = {trace_id: self.get_latest(trace_id) for trace_id in list(self._sorted())}
        return {trace_id: event for trace_id, event in latest.items() if event is not None}

    def has_stage(self, trace_id: str, stage: str) -> bool:
        return any(event.stage == stage for event in self.get_timeline(trace_id))

    def events(self) -> list[TraceEvent]:
        """All that are kept, oldest first."""
        with self._lock:
            self._sorted()
            lines = list(self._lines.values())
        return [_decode(line) for _, line in lines]

    def flush_jsonl(self) -> bool:
        writer = self.pipeline.writer
        return writer is None or writer.flush(FLUSH_TIMEOUT_S)

    def close(self) -> bool:
        """Close the files and OTLP. Queries go on working."""
        return self.pipeline.close()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def _take(self, line: bytes) -> None:
        self._arrived.append(line)
        if self._sorting:
            self._sorted()

    def _sorted(self) -> dict[str, list[int]]:
        with self._lock:
            self._sorting = True
            while self._arrived:
                self._file(self._arrived.popleft())
        return self._timelines

    def _file(self, line: bytes) -> None:
        trace_id, number = _decode_name(line).trace_id, next(self._numbers)
        self._lines[number] = (trace_id, line)
        timeline = self._timelines.setdefault(trace_id, [])
        timeline.append(number)
        if len(timeline) > self._most_per_trace:
            del self._lines[timeline.pop(0)]
        if len(self._lines) > self._most:
            _, (oldest, _) = self._lines.popitem(last=False)
            del self._timelines[oldest][0]
            if not self._timelines[oldest]:
                del self._timelines[oldest]


class _Name(msgspec.Struct):
    trace_id: str


_decode_name = msgspec.json.Decoder(_Name).decode


def _decode(line: bytes) -> TraceEvent:
    return TraceEvent.from_dict(msgspec.json.decode(line))
