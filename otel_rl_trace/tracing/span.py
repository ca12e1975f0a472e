"""A span of this process, from its start to its end. It is its own `with` block, scope and handle."""

from collections.abc import Mapping
from operator import is_
from typing import Any, NamedTuple

from opentelemetry.context import Context, get_current

from otel_rl_exporters.format.attributes import GPU_PEAK
from otel_rl_exporters.format.values import MAX_NAME_BYTES, Attributes, clean_text
from otel_rl_exporters.guard import Guard, warn_once
from otel_rl_exporters.owners import current_owner
from otel_rl_trace import samples
from otel_rl_trace.samples.fields import Fields, as_attributes, split
from otel_rl_trace.samples.finding import Found, Guess, collect, holds_samples, is_one_sample
from otel_rl_trace.samples.reading import Values, rollout_of, values_of
from otel_rl_trace.tracing import clock, gpu_memory, guesses, ids, swallowed
from otel_rl_trace.tracing.activation import Activation
from otel_rl_trace.tracing.handle import NEW, NO_SPAN, SpanHandle, record_error
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.recording import RecordedSpan
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import NO_IDS, SCOPE_KEY, Scope, context_with, current_scope

_NOWHERE = Context()

_ending = Guard("ending a span")
_reading = Guard("reading a sample")


class NewTrace(NamedTuple):
    """As a target: the trace of this step, refit or trial. The span is its root, unless we are in it."""

    subject: str
    key: object


class Span(Activation[SpanHandle], RecordedSpan):  # in this order, so that `with` is `Block`'s
    """One `with` block, function call or event. Without `with`, call `start` and then `close`.

    With `always`, a span that has no rollout belongs to what is current, or else to a trace of its own.
    """

    __slots__ = (
        "_always",
        "_call_attrs",
        "_forks",
        "_inside",
        "_is_open",
        "_keywords",
        "_offset",
        "_others",
        "_outside",
        "_peak_bytes",
        "_reentries",
        "_target",
        "_values",
        "_watch",
        "is_deferred",
        "result",
    )
    fallback = NO_SPAN

    _call_attrs: Attributes
    _forks: int
    _offset: int  # of the clock
    _peak_bytes: int | None  # on the GPU, as a phase begins

    def __init__(self, target: Any, name: Any, keywords: Mapping[str, Any], always: bool = False) -> None:
        self._target = target
        self.name = name
        self._keywords = keywords  # from the start on, only those that are a rollout's fields
        self._always = always
        self.kind = "span"
        self.state = NEW
        self.otel = NO_IDS
        self._is_open = self.is_deferred = False
        self.rollout = self.members = self.trial = self.anchor = self.sample = self.train_step = None
        self.end_us = self.outcome = self.error_msg = self.raised = self.status = None
        self.result = self._watch = self._inside = self._outside = None
        self._forks = -1  # until it starts
        self._reentries = 0
        self._values: Values | None = None  # of a target that is one sample
        self._others: list[Span] | None = None  # its members, and spans of rollouts that were known late
        self._pending = self._sdk_span = None

    def open(self) -> SpanHandle:
        if self._forks >= 0:  # as in `with current_span():`, which must not end it
            self._reentries += 1
            if self.end_us is not None:
                warn_once("a span that has ended cannot be entered again. Call trace_span for each `with`.")
            return self
        pipeline = active()
        if pipeline is not None and self.start(pipeline, context := get_current()):
            self.activate(self, context)
        return self  # also if it records nothing: another type would make `torch.compile` compile again

    def start(self, pipeline: Pipeline, context: Context) -> bool:
        """Start a span for each rollout of the target. False if there is nothing to record yet."""
        target = self._target
        self._target = None  # so that an interrupted start is not followed by an end line alone
        self.pipeline = pipeline
        self._context = context
        self.mode = pipeline.error_messages
        name = self.name
        if not (type(name) is str and len(name) <= MAX_NAME_BYTES and name.isascii()):
            self.name = clean_text(name, MAX_NAME_BYTES)
        fields, given, attrs = split(self._keywords, self.mode)
        self.attrs = self._call_attrs = attrs
        self._keywords = fields
        self.given = given
        outer: Any = context.get(SCOPE_KEY)
        self.outer = outer
        self.around = None if outer is None else outer.enclosing_span
        self.start_us, self._offset = clock.start()
        self._forks = ids.forks
        if given:
            self._take_given(given)

        kind = type(target)
        values = values_of(target, fields) if is_one_sample(kind) else None
        if values is not None and (rollout := rollout_of(kind, values, fields)) is not None:
            self.join_rollout(target, rollout, fields, pipeline, context)
            self._values = values
        else:
            target = self._place(target, fields)

        owner = current_owner()
        if self.otel is not NO_IDS:
            self._write_start(owner)
        elif self._others:
            for span in self._others:
                span._write_start(owner)
        if pipeline.writer is not None:
            pipeline.writer.write_pending()
        self._target = target  # it may have another uid, or its first, by the end
        if swallowed.wanted:
            swallowed.begin(self, current_scope)
        return self.otel is not NO_IDS or self.members is not None

    def close(self, error: BaseException | None = None) -> None:
        """End what was started. Samples in `result` say how their rollouts stand now.

        Call it again if it is interrupted.
        """
        if self._reentries:
            self._reentries -= 1
            return
        if swallowed.probes:
            swallowed.end(self, error)
        Activation.close(self, error)
        if self._forks != ids.forks:
            return  # it never started, or the parent process will end it
        if self.end_us is None:
            self.end_us = self.start_us if self.kind == "point" else clock.now(self._offset)
            try:
                before = self._values
                result = self.result
                has_others = result is not None and result is not self.sample and holds_samples(result)
                if before is None or has_others:
                    self._read_again(result)
                elif (now := values_of(self.sample, self.fields)) is None:
                    self._read_again(None)
                elif not all(map(is_, now, before)):
                    self._update(now)
            except Exception as fault:
                _reading.caught(fault)
        if error is not None:
            with _ending:
                record_error([self, *(self._others or ())], error)
        self._write_end()
        if self._others:
            for span in self._others:
                span.end_us = span.end_us or self.end_us
                span._write_end()
                span._context = _NOWHERE
                span.outer = span.around = None
        if self.pipeline.writer is not None:
            self.pipeline.writer.write_pending()
        # A task that it started keeps it, and must keep neither the job's data nor a chain without end.
        self._target = self.result = self._values = None
        self._context = _NOWHERE
        if self.rollout is None and self.members is None:
            self.around = None
        while self.outer is not None and self.outer.end_us is not None:
            self.outer = self.outer.outer

    def start_inside(self, parent: "Span") -> None:
        """Start it as a child of `parent`, whatever is current."""
        self.start(parent.pipeline, context_with(parent, _NOWHERE))

    def record_point(self, pipeline: Pipeline, context: Context) -> None:
        """Record it as an event: a span of no length."""
        self.kind = "point"
        try:
            self.start(pipeline, context)
            self.close()
        except BaseException:
            self.close()
            raise

    def _take_given(self, given: Fields) -> None:
        self.error_msg = given.get("error_msg")
        if "timestamp_s" in given:
            shift_us = round(given["timestamp_s"] * 1e6) - self.start_us
            self.start_us += shift_us
            self._offset += shift_us * 1000

    def _place(self, target: Any, fields: Fields) -> Any:
        """For any target but a plain sample. Returns what is to be read again at the end."""
        if type(target) is NewTrace:
            self._enclose(target)
            return None
        if target is None and "uid" not in fields:
            self._inherit()
        elif not (found := collect(target, fields)):
            samples.explain_no_rollout(target)
            if self._always:
                self._inherit()
        elif type(target) is Guess and not (found := guesses.among_arguments(found, self.outer, fields)):
            self._inherit()
            return None
        elif len(found) == 1:
            ((sample, rollout, values),) = found.values()
            self.join_rollout(sample, rollout, fields, self.pipeline, self._context)
            self._values = values
        else:
            self.members = dict(zip(found, self._add_others(found, self.kind), strict=True))
        return target

    def _inherit(self) -> None:
        """Belong to the current rollouts, or else to the enclosing span."""
        outer = self.outer
        if outer is not None and outer.rollout is not None:
            self._continue(outer)
        elif outer is not None and outer.members:
            call = ids.new_span_id()
            others = self._others = []
            for parent in outer.members.values():
                span = self._new_other(self.kind)
                span._continue(parent)
                span.otel.call = call
                others.append(span)
            self.members = dict(zip(outer.members, others, strict=True))
        elif self.around is not None:
            self._enclose(None)
        elif self._always:
            self._enclose(NewTrace("other", ids.new_span_id()))

    def _continue(self, parent: Scope) -> None:
        """Become a child of a rollout's span, with its sample and fields."""
        known = parent.rollout
        assert known is not None
        sample = known if parent.sample is None else parent.sample
        fields = {**parent.fields, **self._keywords, "uid": known.uid, "task_name": known.task_name}
        values = values_of(sample, fields)
        rollout = None if values is None else rollout_of(type(sample), values, fields)
        assert rollout is not None
        self.join_rollout(sample, rollout, fields, self.pipeline, self._context)
        self._values = values

    def _enclose(self, new: NewTrace | None) -> None:
        """Become the root of a new trace, or a phase of the enclosing span."""
        around = self.around
        self._peak_bytes = gpu_memory.reading().get(GPU_PEAK)
        self.fields = {} if around is None else around.fields  # the rank, inside a Train worker
        self.attrs = as_attributes({**self.fields, **self._keywords}) | self.attrs
        self.train_step = self._keywords.get("train_step", None if around is None else around.train_step)
        if (new is None or not self.become_root(*new, self.pipeline)) and around is not None:
            self.become_child(around, self._context)
            self.otel.subject = around.otel.subject
            self.anchor = around.anchor

    def _new_other(self, kind: str) -> "Span":
        """Another span of this call, which has no ids yet."""
        span = Span(None, self.name, self._keywords)
        span.kind = kind
        span._forks = self._forks
        span.pipeline = self.pipeline
        span._context = self._context
        span.mode = self.mode
        span.attrs = self._call_attrs  # not what was set on one rollout since
        span.given = self.given
        span.error_msg = self.given.get("error_msg")
        span.outer = self.outer
        span.around = self.around
        span.start_us = self.start_us
        return span

    def _add_others(self, found: Found, kind: str) -> "list[Span]":
        earlier = self._others or []
        own = [] if self.otel is NO_IDS else [self]
        call = earlier[0].otel.call if earlier else None
        if call is None and len(own) + len(found) > 1:
            call = ids.new_span_id()
        added = []
        for sample, rollout, _ in found.values():
            span = self._new_other(kind)
            span.join_rollout(sample, rollout, dict(self._keywords), self.pipeline, self._context)
            span.otel.call = call
            added.append(span)
        if own and self.rollout is None:
            self.otel.call = call  # a sampler inside a step: the phase and these are one call, counted once
            for span in added:
                span.add_attributes(self.attrs)
        self._others = earlier + added
        return added

    def _update(self, values: Values) -> None:
        """Take what its one sample holds now, which may be another rollout."""
        rollout = rollout_of(type(self.sample), values, self.fields)
        if rollout is None or self.rollout is None or rollout.id != self.rollout.id:
            self._read_again(None)
        else:
            self.rollout = samples.complete(rollout, self.rollout)

    def _read_again(self, result: Any) -> None:
        """Bring each span's rollout up to date, and add spans for rollouts that are only now known."""
        if self.rollout is None and self.otel is not NO_IDS:
            self.add_attributes(gpu_memory.since(self._peak_bytes))
        fields = dict(self._keywords)
        spans = self.spans
        latest: Found = {}
        if result is not None and holds_samples(result):
            latest = guesses.in_result(result, spans, fields)
        if not latest and self._target is not None:
            latest = collect(self._target, fields)
            if type(self._target) is Guess:
                latest = guesses.among_arguments(latest, self.outer, fields)
        for span in spans:
            if (known := span.rollout) is None:
                continue
            sample, rollout, _ = latest.pop(known.id, None) or (span.sample, None, None)
            if rollout is None or span.fields != fields:
                rollout = samples.read(sample, span.fields | {"uid": known.uid, "task_name": known.task_name})
                assert rollout is not None
            span.rollout = samples.complete(rollout, known)
        if latest:
            owner = current_owner()
            for span in self._add_others(latest, "end"):
                span._write_start(owner)
