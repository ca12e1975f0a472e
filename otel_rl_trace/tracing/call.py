"""One traced call: a span for each of its rollouts, started and ended together."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context

from otel_rl_exporters import attributes as names
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.lines import Details
from otel_rl_exporters.schema import Rollout
from otel_rl_exporters.values import MAX_NAME_BYTES, clean_error, clean_text, describe_error
from otel_rl_trace.tracing import clock, ids, lineage, targets
from otel_rl_trace.tracing.fields import Fields, as_attributes, split
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.scope import SCOPE_KEY, Scope, context_with
from otel_rl_trace.tracing.span import AnySpan, RlSpan

# By name, since concurrent.futures, asyncio and Ray each have their own.
_CANCELLATIONS = {"CancelledError", "TaskCancelledError", "KeyboardInterrupt", "SystemExit"}

_starting, _ending, _reading = Guard("starting a span"), Guard("ending a span"), Guard("reading a sample")


class Call:
    __slots__ = (
        "_attrs",
        "_context",
        "_fields",
        "_forks",
        "_frame",
        "_given",
        "_id",
        "_name",
        "_offset",
        "_outer",
        "_pipeline",
        "_start_ns",
        "_target",
        "scope",
        "spans",
    )

    def __init__(
        self, pipeline: Pipeline, name: object, keywords: Mapping[str, Any], context: Context
    ) -> None:
        self._pipeline, self._context = pipeline, context
        self._name = clean_text(name, MAX_NAME_BYTES)
        self._fields, self._given, self._attrs = split(keywords)
        self._outer: Scope | None = context.get(SCOPE_KEY)  # type: ignore[assignment]
        self._frame = None if self._outer is None else self._outer.frame
        self._start_ns, self._offset = clock.start()
        if self._given and "timestamp_s" in self._given:
            shift = round(self._given["timestamp_s"] * 1e6) * 1000 - self._start_ns
            self._start_ns, self._offset = self._start_ns + shift, self._offset + shift
        self._forks = ids.forks
        self._id: int | None = None
        self._target: Any = None
        self.spans: list[RlSpan] = []
        self.scope: Scope | None = None

    def start(self, target: Any, kind: str = "span") -> None:
        """Start a span for each rollout of `target`. None stands for what is current."""
        outer, fields = self._outer, self._fields
        if target is not None or "uid" in fields:
            self._target = target
            found = targets.collect(target, fields)
            if not found:
                targets.explain_no_rollout(target)
                return
            self._name_call(len(found))
            rollouts: dict[str, AnySpan] = {}
            for key, (sample, rollout) in found.items():
                rollouts[key] = span = self._rollout_span(sample, rollout, fields, kind)
                self.spans.append(span)
        elif outer is not None and outer.rollouts:
            rollouts = self._inherit(outer, kind)
        else:
            if self._frame is not None:
                self._phase_of(self._frame, kind)
            return
        self.scope = Scope(rollouts, self._frame, outer)
        self._start(self.spans)

    def start_trace(self, subject: str, key: object) -> None:
        """Start a span in the trace of a step, a refit or a trial: a root, unless we are already in it."""
        root = lineage.first_of_frame(self._frame, self._frame_details(subject, "span"), self._pipeline, key)
        if root is not None:
            self._start_frame(root)
        elif self._frame is not None:
            self._phase_of(self._frame, "span")

    def context(self) -> Context:
        """A context in which this call's spans are current."""
        assert self.scope is not None
        return context_with(self.scope, Context())

    def child(self, name: str, keywords: Mapping[str, Any]) -> "Call":
        """A call inside this one, wherever it is made from. It is not yet started."""
        return Call(self._pipeline, name, keywords, self.context())

    def note(self, keywords: Mapping[str, Any], *, failure: str | None = None) -> None:
        """Add attributes or a given length before the end. `failure` fails spans that have not yet failed."""
        _, given, attrs = split(keywords)
        self._given = self._given | given
        for span in self.spans:
            span.add_attributes(attrs)
            if failure is not None and span.details.outcome is None:
                span.fail("error", clean_error(failure))

    def mark(self, error: BaseException, spans: list[RlSpan] | None = None) -> None:
        """Have the spans end as `error` says."""
        cancelled = any(kind.__name__ in _CANCELLATIONS for kind in type(error).__mro__)
        message, kind = describe_error(error), clean_text(type(error).__name__, MAX_NAME_BYTES)
        for span in spans or self.spans:
            if isinstance(error, GeneratorExit):
                span.details.outcome = "closed"
            else:
                span.details.attrs = span.details.attrs | {names.ERROR_TYPE: kind}
                span.fail("cancelled" if cancelled else "error", message)

    def end(self, error: BaseException | None = None, result: Any = None) -> None:
        """End every span that was started. Samples in `result` say how their rollouts stand now."""
        if self._forks != ids.forks:
            return  # the parent process will end them
        end_ns = clock.now(self._offset)
        if self._given and "elapsed_s" in self._given:
            end_ns = self._start_ns + round(self._given["elapsed_s"] * 1e6) * 1000
        spans = self.spans
        try:
            spans = self._read_again(result)
        except Exception as fault:
            _reading.caught(fault)
        if error is not None:
            with _ending:
                self.mark(error, spans)
        self._end(spans, end_ns)

    def point(self, target: Any) -> None:
        """Record an event: a span of no length."""
        self.start(target, "point")
        self._end(self.spans, self._start_ns)

    def _inherit(self, outer: Scope, kind: str) -> dict[str, AnySpan]:
        self._name_call(len(outer.rollouts))
        for parent in outer.rollouts.values():
            known = parent.details.rollout
            assert known is not None
            sample = known if parent.sample is None else parent.sample
            fields = {**parent.fields, **self._fields, "uid": known.uid, "task_name": known.task_name}
            rollout = targets.read(sample, fields)
            assert rollout is not None
            self.spans.append(self._rollout_span(sample, rollout, fields, kind))
        return dict(zip(outer.rollouts, self.spans, strict=True))

    def _rollout_span(self, sample: Any, rollout: Rollout, fields: Fields, kind: str) -> RlSpan:
        frame, step = self._frame, None
        details = self._details(rollout, kind)
        if frame is not None:
            step, details.trial = frame.details.train_step, frame.details.trial
            if frame.fields and "worker_rank" not in fields and rollout.worker_rank is None:
                fields, rollout.worker_rank = fields | frame.fields, frame.fields["worker_rank"]
        ours = None if self._outer is None else self._outer.find(rollout.id)
        if ours is None:
            targets.complete(rollout, step)
            span = lineage.first_of_rollout(frame, details, self._pipeline, self._context)
        else:
            known = ours.details.rollout
            assert known is not None
            targets.complete(rollout, step if known.train_step is None else known.train_step, known.group_id)
            details.trial = ours.details.trial
            span = lineage.child_of(ours, details, self._pipeline, self._context)
        span.sample, span.fields = sample, fields
        return span

    def _phase_of(self, frame: AnySpan, kind: str) -> None:
        details = self._frame_details(frame.details.subject, kind)
        span = lineage.child_of(frame, details, self._pipeline, self._context)
        span.anchor = frame.anchor
        self._start_frame(span)

    def _start_frame(self, span: RlSpan) -> None:
        span.fields = {} if self._frame is None else self._frame.fields  # the rank, inside a Train worker
        self.spans.append(span)
        self.scope = Scope({}, span, self._outer)
        self._start(self.spans)

    def _details(self, rollout: Rollout | None, kind: str) -> Details:
        details = Details(self._name, rollout, self._attrs, kind, self._id)
        if given := self._given:
            details.error_msg, details.elapsed_s = given.get("error_msg"), given.get("elapsed_s")
            details.timestamp_s = given.get("timestamp_s")
        return details

    def _frame_details(self, subject: str | None, kind: str) -> Details:
        details, fields = self._details(None, kind), self._fields
        if (frame := self._frame) is not None:
            details.trial, details.train_step = frame.details.trial, frame.details.train_step
            fields = frame.fields | fields
        details.subject, details.attrs = subject, as_attributes(fields) | self._attrs
        details.train_step = self._fields.get("train_step", details.train_step)
        return details

    def _name_call(self, rollouts: int) -> None:
        if rollouts > 1 and self._id is None:
            self._id = ids.new_span_id()

    def _read_again(self, result: Any) -> list[RlSpan]:
        """Bring each span's rollout up to date. Returns the spans, with any for rollouts only now known."""
        latest: targets.Found = {}
        if result is not None and targets.holds_samples(result):
            latest = targets.collect(result, self._fields)
        elif self._target is not None:
            latest = targets.collect(self._target, self._fields)
        for span in self.spans:
            known = span.details.rollout
            if known is None:
                continue
            sample, rollout = latest.pop(known.id, None) or (span.sample, None)
            if rollout is None or span.fields is not self._fields:
                rollout = targets.read(sample, span.fields | {"uid": known.uid, "task_name": known.task_name})
                assert rollout is not None
            span.details.rollout = targets.complete(rollout, known.train_step, known.group_id)
        return self.spans + self._start_late(latest) if latest else self.spans

    def _start_late(self, found: targets.Found) -> list[RlSpan]:
        self._name_call(len(found) + len(self.spans))
        late = [
            self._rollout_span(sample, rollout, self._fields, "end") for sample, rollout in found.values()
        ]
        if self.spans and self.spans[0].details.rollout is None:
            # A sampler inside a step: tell readers that the phase and these are one call, to count it once.
            self.spans[0].details.call = self._id
            for span in late:
                span.add_attributes(self.spans[0].details.attrs)
        self._start(late)
        return late

    def _start(self, spans: list[RlSpan]) -> None:
        last = spans[-1]
        for span in spans:
            span.details.more = span is not last
            try:
                span.start(self._start_ns, self._context)
            except Exception as fault:
                _starting.caught(fault)

    def _end(self, spans: list[RlSpan], end_ns: int) -> None:
        for span in spans:
            span.details.more = span is not spans[-1]
            span.sample = None
            try:
                span.end(end_ns)
            except Exception as fault:
                _ending.caught(fault)
        if self.scope is not None:
            self.scope.end()
