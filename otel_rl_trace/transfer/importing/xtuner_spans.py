"""Works out which rollout each span of XTuner's OpenTelemetry tracer belongs to."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from otel_rl_exporters.format import attributes as names
from otel_rl_trace.transfer.importing.otlp_json import Span

_ROLLOUT_ID = "xtuner.rollout_id"
_STATUS = "xtuner.status"
_STEP = "xtuner.producer_future_step"
_PATH = "xtuner.span_name_path"
_ENGINE_CALL = "rollout.worker.generate"

_OF_THE_ROLLOUT = {
    "xtuner.group_id": names.GROUP_ID,
    "xtuner.session_id": names.SESSION_UID,
    "xtuner.task_name": names.TASK_NAME,
    _STEP: names.TRAIN_STEP,
}
# Every span has the counts, and they must be added up once.
_OF_THE_ENGINE_CALL = {"prompt.tokens": names.INPUT_TOKENS, "completion.tokens": names.OUTPUT_TOKENS}
_ROLES = {_ENGINE_CALL: "generation", "judger.run": "reward"}
# An agent loop with no span of its own leaves a trace for each of these calls.
_TURNS = ("rollout.controller.generate", *_ROLES)


@dataclass
class _Rollout:
    uid: str
    sample: tuple[Any, ...]  # what else is the same each time that it is seen
    step: Any
    status: Any


class Rollouts:
    """The rollouts of one run.

    XTuner numbers the samples of each task, and of validation, from 0, and seldom says which it means. So a
    number that comes again is another rollout, `7#2`, unless it resumes an aborted one or is a further turn.
    """

    def __init__(self, spans: Iterable[Span]) -> None:
        self._by_number: dict[tuple[Any, Any], list[_Rollout]] = defaultdict(list)
        self._named: dict[tuple[str, Any], dict[str, Any]] = {}  # by trace and number
        self._spans: dict[tuple[str, str], Span] = {}
        outermost: dict[tuple[str, Any], Span] = {}
        for span in sorted(spans, key=lambda span: span.end_time_unix_nano):
            self._spans[span.trace_id, span.span_id] = span
            if (number := span.attrs().get(_ROLLOUT_ID)) is not None:
                outermost[span.trace_id, str(number)] = span
        for key, span in outermost.items():
            self._named[key] = self._name(span.attrs(), span.name)

    def attributes(self, span: Span) -> dict[str, Any] | None:
        """The span's attributes, with ours in place of XTuner's. None if it is in no rollout."""
        number = self._number_of(span)
        if number is None:
            return None
        attrs = span.attrs()
        for key in (_ROLLOUT_ID, _PATH, "xtuner.stage", *_OF_THE_ROLLOUT):
            attrs.pop(key, None)
        ours = {
            names.STATUS: attrs.pop(_STATUS, None),
            names.REWARD: attrs.pop("reward.score", None),
            names.ROLE: _ROLES.get(span.name),
            "xtuner.trace_id": span.trace_id,
        }
        if ours[names.STATUS] == "completed" and attrs.get("finish_reason") == "length":
            ours[names.STATUS] = "truncated"
        for theirs, name in _OF_THE_ENGINE_CALL.items():
            count = attrs.pop(theirs, None)
            if span.name == _ENGINE_CALL:
                ours[name] = count
        merged = attrs | ours | self._named[span.trace_id, number]
        return {key: value for key, value in merged.items() if value is not None}

    def _number_of(self, span: Span | None) -> str | None:
        """That of the span, or else of the nearest above it that has one."""
        seen = set()
        while span is not None and span.span_id not in seen:
            if (number := span.attrs().get(_ROLLOUT_ID)) is not None:
                return str(number)
            seen.add(span.span_id)
            span = self._spans.get((span.trace_id, span.parent_span_id))
        return None

    def _name(self, attrs: dict[str, Any], name: str) -> dict[str, Any]:
        number = str(attrs[_ROLLOUT_ID])
        earlier = self._by_number[str(attrs.get("xtuner.task_name")), number]
        sample = (attrs.get("xtuner.group_id"), attrs.get("prompt.tokens"))
        step = attrs.get(_STEP)
        path = attrs.get(_PATH)
        is_turn = (path[0] if isinstance(path, list) and path else name) in _TURNS
        for rollout in reversed(earlier):
            if rollout.sample == sample and (
                rollout.status == "aborted" or (is_turn and rollout.step == step)
            ):
                break
        else:
            rollout = _Rollout(f"{number}#{len(earlier) + 1}" if earlier else number, sample, step, None)
            earlier.append(rollout)
        rollout.step = step
        rollout.status = attrs.get(_STATUS)
        named = {ours: attrs.get(theirs) for theirs, ours in _OF_THE_ROLLOUT.items()}
        return named | {names.ROLLOUT_UID: rollout.uid, names.PRODUCER_FUTURE_STEP: step}
