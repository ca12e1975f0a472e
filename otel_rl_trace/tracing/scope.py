"""A span as the parent of others: which span is current for each rollout, and where a new one belongs."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from opentelemetry import trace
from opentelemetry.context import Context, create_key, get_current

from otel_rl_exporters.format.attributes import ROLE
from otel_rl_exporters.format.roles import role_by_name
from otel_rl_exporters.format.schema import FORMAT_VERSION, Link, Otel, Rollout
from otel_rl_exporters.guard import Guard
from otel_rl_trace import samples
from otel_rl_trace.samples.fields import Fields
from otel_rl_trace.tracing.handle import NO_SPAN, REMOTE, MutableSpan, SpanHandle
from otel_rl_trace.tracing.ids import new_span_id
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.sampling import is_sampled

SCOPE_KEY = create_key("otel-rl-trace-scope")
# The API keeps this key private. Knowing it saves copying the context twice for each span.
(SPAN_KEY,) = trace.set_span_in_context(trace.INVALID_SPAN, Context())
# What a scope has until it has a span of its own. It is never changed.
NO_IDS = Otel(FORMAT_VERSION, "start")

_guard = Guard("finding the current span")


class Trial(Struct, array_like=True, frozen=True, gc=False):
    """The Tune trial that a span is in, with its span's ids if it has one."""

    id: str
    trace_id: int = 0
    span_id: int = 0


class Scope(MutableSpan, SpanHandle):
    """What the OpenTelemetry context holds for one call, in this process or another.

    It is a rollout's span; or an enclosing span, which belongs to a step, a refit, a trial or the like;
    or, for a list of samples, it has no span of its own and holds one member for each rollout.
    """

    __slots__ = ("anchor", "around", "members", "outer", "trial")

    outer: "Scope | None"  # what was current when it began
    around: "Scope | None"  # the enclosing span that it began in
    members: "dict[str, Scope] | None"
    anchor: Link | None  # of an enclosing span: its trace's root, to which rollouts inside it link
    trial: Trial | None

    def __init__(self, otel: Otel, rollout: Rollout | None = None, trial: Trial | None = None) -> None:
        """One that stands for a span elsewhere. `otel` has its trace, and its span and subject if any."""
        self.otel = otel
        self.rollout = rollout
        self.trial = trial
        self.state = REMOTE
        self.name = ""  # or else the role that it is in
        self.attrs = {}
        self.fields = {}
        self.outer = self.around = self.members = self.anchor = self.sample = None
        self.train_step = self.end_us = None

    @staticmethod
    def of(spans: "Sequence[Scope]") -> "Scope":
        """The scope of remote spans: those of some rollouts, and at most one that encloses them."""
        members = {span.rollout.id: span for span in spans if span.rollout is not None}
        enclosing = spans[-1] if spans and spans[-1].rollout is None else None
        if not members and enclosing is not None:
            return enclosing
        if len(members) == 1:
            scope = spans[0]
        else:
            scope = Scope(NO_IDS)
            scope.members = members
        scope.around = enclosing
        return scope

    @property
    def spans(self) -> "Sequence[Scope]":
        """What a target of None means here."""
        if self.members is not None:
            return list(self.members.values())
        return () if self.otel is NO_IDS else (self,)

    @property
    def has_rollouts(self) -> bool:
        return self.rollout is not None or bool(self.members)

    @property
    def enclosing_span(self) -> "Scope | None":
        return self if self.rollout is None and self.members is None else self.around

    def first(self) -> "Scope | None":
        return self if self.members is None else next(iter(self.members.values()), None)

    def find(self, rollout_id: str) -> "Scope | None":
        """The innermost span of that rollout."""
        scope: Scope | None = self
        while scope is not None:
            if scope.rollout is not None and scope.rollout.id == rollout_id:
                return scope
            if scope.members is not None and rollout_id in scope.members:
                return scope.members[rollout_id]
            scope = scope.outer
        return None

    def is_within(self, other: "Scope") -> bool:
        scope = self.outer
        while scope is not None and scope is not other:
            scope = scope.outer
        return scope is other

    def join_rollout(
        self, sample: Any, rollout: Rollout, fields: Fields, pipeline: Pipeline, context: Context
    ) -> None:
        """Become a span of `rollout`, below its innermost one if it has any here."""
        around = self.around
        step = None
        if around is not None:
            step = around.train_step
            if around.fields and "worker_rank" not in fields and rollout.worker_rank is None:
                fields = fields | around.fields  # the rank, inside a Train worker
                rollout.worker_rank = around.fields["worker_rank"]
        self.sample = sample
        self.fields = fields
        parent = None if self.outer is None else self.outer.find(rollout.id)
        if parent is not None:
            self.rollout = samples.complete(rollout, parent.rollout, step)
            self.become_child(parent, context)
            return
        self.rollout = samples.complete(rollout, None, step)
        key = rollout.id if around is None or around.trial is None else _within_trial(around, rollout.id)
        trace_id = pipeline.trace_ids.hex_of("rollout", key)
        otel = self.otel = Otel(FORMAT_VERSION, "start", None, None, trace_id, new_span_id())
        foreign = _current_in_trace(context, trace_id) if SPAN_KEY in context else None
        if foreign is not None:
            otel.parent, otel.unsampled = foreign
        if around is not None:
            self._set_trial(around.trial)
            if foreign is None:
                otel.unsampled = around.otel.unsampled
                otel.links = _links_to(around)
        if pipeline.sample_ratio < 1 and not is_sampled(rollout, pipeline.sample_ratio):
            otel.unsampled = True

    def become_child(self, parent: "Scope", context: Context) -> None:
        """Take ids in the trace of `parent`. Another library's span that has come between is the parent."""
        theirs = parent.otel
        otel = self.otel = Otel(FORMAT_VERSION, "start", None, None, theirs.trace, new_span_id(), theirs.span)
        otel.unsampled = theirs.unsampled
        if context.get(SPAN_KEY) is not parent and (foreign := _current_in_trace(context, theirs.trace)):
            otel.parent = foreign[0]
            otel.within = theirs.span
        if parent.trial is not None:
            self._set_trial(parent.trial)

    def become_root(self, subject: str, key: object, pipeline: Pipeline) -> bool:
        """Begin the trace of a step, a refit, a trial or other work. False if we are in it already."""
        around = self.around
        trace_id = pipeline.trace_ids.hex_of(subject, _within_trial(around, key))
        if around is not None and around.otel.trace == trace_id:
            return False
        span_id = new_span_id()
        self.otel = Otel(FORMAT_VERSION, "start", trace=trace_id, span=span_id, subject=subject)
        self.otel.unsampled = pipeline.sample_ratio <= 0
        self.anchor = Link(trace_id, span_id)
        if around is not None:
            self._set_trial(around.trial)
            self.otel.links = _links_to(around)
        if subject == "trial":
            self._set_trial(Trial(str(key), int(trace_id, 16), int(span_id, 16)))
        return True

    def _set_trial(self, trial: Trial | None) -> None:
        if trial is not None:
            self.trial = trial
            self.otel.trial = trial.id


def current_scope() -> Scope | None:
    return get_current().get(SCOPE_KEY)  # type: ignore[return-value]


def current_enclosing_span() -> Scope | None:
    """The innermost span here that belongs to a step, a refit, a trial or the like."""
    scope = current_scope()
    return None if scope is None else scope.enclosing_span


def current_role(scope: Scope | None = None) -> tuple[str | None, Scope | None]:
    """The role of the innermost span that has one, given or by its name, and that span."""
    scope = scope or current_scope()
    while scope is not None:
        if (span := scope.first()) is not None and (role := span.attrs.get(ROLE) or role_by_name(span.name)):
            return str(role), scope
        scope = scope.outer
    return None, None


def context_with(scope: Scope, context: Context) -> Context:
    return Context({**context, SCOPE_KEY: scope, SPAN_KEY: scope.first()})


def current_span(target: Any = None) -> SpanHandle:
    """The innermost span here. Inside a span over a list, `target` picks out some of its samples."""
    scope = current_scope()
    if scope is None:
        return NO_SPAN
    if target is None:
        return scope
    with _guard:
        return SpanHandle(spans_of(target, scope))
    return NO_SPAN


def spans_of(target: Any, scope: Scope) -> list[Scope]:
    """The innermost span of each sample in `target` that has one."""
    first = scope.first()
    # The span may have been told its task by keyword, in which case the sample alone does not say.
    task = first.fields.get("task_name") if first else None
    found = [scope.find(rollout_id) for rollout_id in samples.collect(target, {})]
    if task is not None and not any(found):
        found = [scope.find(rollout_id) for rollout_id in samples.collect(target, {"task_name": task})]
    return [span for span in found if span is not None]


def _current_in_trace(context: Context, trace_id: str | None) -> tuple[str | None, bool] | None:
    """The current span's id and whether it is unsampled, if it is in that trace and will be exported."""
    span: Any = context.get(SPAN_KEY)
    if span is None:
        return None
    ours = getattr(span, "otel", None)
    if type(ours) is Otel and ours.trace != trace_id:  # the usual case, which needs no `SpanContext`
        return None
    theirs = span.get_span_context()
    if f"{theirs.trace_id:032x}" != trace_id or not (theirs.is_remote or span.is_recording()):
        return None
    return f"{theirs.span_id:016x}", not theirs.trace_flags.sampled


def _within_trial(enclosing: Scope | None, key: object) -> object:
    """Each trial counts its rollouts and steps from the start, so their keys are its own."""
    if enclosing is None or enclosing.trial is None:
        return key
    return f"{enclosing.trial.id}\0{key}"


def _links_to(enclosing: Scope) -> list[Link] | None:
    """A root links to the step, refit or attempt that it began in, and to its trial."""
    links = [] if enclosing.anchor is None else [enclosing.anchor]
    trial = enclosing.trial
    if trial is not None and trial.span_id:
        to_trial = Link(f"{trial.trace_id:032x}", f"{trial.span_id:016x}")
        if to_trial not in links:
            links.append(to_trial)
    return links or None
