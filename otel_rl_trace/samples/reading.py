"""From one sample to what it says of its rollout."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from otel_rl_exporters.format.schema import Rollout, build_produce_batch_id
from otel_rl_exporters.format.values import clean_id
from otel_rl_trace.samples import shapes
from otel_rl_trace.samples.fields import CLEANERS, Fields
from otel_rl_trace.samples.shapes import Getter, Source, by_type, follow, getter_of, sources_of

_MISSING = object()
_FIRST_MARKS = {shape.marks[0] for shape in shapes.SHAPES}
_batch_id = lru_cache(maxsize=256)(build_produce_batch_id)

# A name that a sample may have, the field that it gives, and how that is cleaned.
_Copies = tuple[tuple[str, str, Callable[[Any], Any]], ...]


def _copies(names: Mapping[str, str]) -> _Copies:
    return tuple((name, field, CLEANERS[field]) for name, field in names.items())


_USUAL = _copies(shapes.USUAL_NAMES)
_EXTRA = _copies(shapes.EXTRA_NAMES)
_REGISTERED = _copies(shapes.REGISTERED_NAMES)


class Alias(NamedTuple):
    """Samples of this type with this uid of their own are the rollout that `uid` and `task_name` name."""

    kind: type
    own_uid: int | str | None
    uid: int | str | None
    task_name: str | None


# A framework's sample may not know its task, or may share its number with one for validation. Its
# integration sets this, so that a span that the user starts for the sample is part of the same rollout.
alias: ContextVar[Alias | None] = ContextVar("otel_rl_trace_alias", default=None)


def read(sample: Any, fields: Fields) -> Rollout | None:
    """What `sample` says now, with `fields` over it. None without a uid."""
    kind = type(sample)
    get, copies, is_pydantic = _way_to_read(kind)
    if is_pydantic:
        extras = sample.__pydantic_extra__
        sample = extras | sample.__dict__ if extras else sample.__dict__
    sources = _sources_by_shape(sample, get)
    uid = fields["uid"] if "uid" in fields else _uid(sample, get, sources)
    if uid is None:
        return None
    rollout = Rollout("", uid)
    if sources:
        _copy_sources(sample, sources, rollout)
    _copy(sample, get, _USUAL, rollout)
    extra = get(sample, "extra_fields", None)
    if extra is not None and isinstance(extra, dict):
        _copy(extra, dict.get, _EXTRA, rollout)
    if copies:
        _copy(sample, get, copies, rollout)
        if not _names_its_batch(rollout):
            rollout.produce_batch_id = None  # so that it follows a step that is overridden
    known_as = alias.get()
    if known_as is not None and kind is known_as.kind and uid == known_as.own_uid and "uid" not in fields:
        uid = known_as.uid
        rollout.task_name = known_as.task_name
    for field in fields:
        setattr(rollout, field, fields[field])
    rollout.uid = uid
    rollout.id = f"{rollout.task_name or 'unknown'}:{uid}"
    return rollout


def complete(rollout: Rollout, known: Rollout | None = None, train_step: int | None = None) -> Rollout:
    """Fill in what the rollout does not say from what was `known` of it, and name its batch.

    `train_step` is that of the step around it.
    """
    if known is not None:
        if rollout.train_step is None:
            rollout.train_step = known.train_step
        if rollout.model_step is None:
            rollout.model_step = known.model_step
        if rollout.producer_future_step is None:
            rollout.producer_future_step = known.producer_future_step
        if rollout.group_id is None:
            rollout.group_id = known.group_id
        if rollout.produce_batch_id is None and _names_its_batch(known):
            rollout.produce_batch_id = known.produce_batch_id
    if rollout.train_step is None:
        rollout.train_step = train_step
    if rollout.produce_batch_id is None:
        rollout.produce_batch_id = _batch_id(
            rollout.train_step, rollout.model_step, rollout.producer_future_step
        )
    return rollout


def uid_of(sample: Any) -> int | str | None:
    """The sample's own uid, if it has one yet."""
    get = getter_of(type(sample))
    uid = get(sample, "uid", None)
    if uid is not None:
        return clean_id(uid)
    return _uid(sample, get, _sources_by_shape(sample, get))


def field_of(sample: Any, name: str, default: Any) -> Any:
    """An attribute, key or registered field of a sample."""
    return getter_of(type(sample))(sample, name, default)


def is_related(value: Any, sample: Any, rollout: Rollout) -> bool:
    """Whether `value`, which has a uid and turned up inside the rollout of `sample`, is a sample too.

    A uid alone does not say so: what a tool takes or returns may be a user's record.
    """
    kind = type(value)
    if sources_of(kind) is not None:
        return True
    task_name = field_of(value, "task_name", None)
    if not issubclass(kind, Mapping):
        return kind is type(sample) or task_name is not None
    if task_name is not None and CLEANERS["task_name"](task_name) == rollout.task_name:
        return True
    return isinstance(sample, Mapping) and len(sample) > 1 and all(key in value for key in sample)


@by_type
def _way_to_read(kind: type) -> tuple[Getter, _Copies, bool]:
    """The getter, what to copy beyond the usual, and whether to read a pydantic model's own dict."""
    if kind is Rollout or sources_of(kind) is not None:
        return getter_of(kind), _REGISTERED, False
    if shapes.is_plain_pydantic(kind):
        return dict.get, (), True
    return getter_of(kind), (), False


def _sources_by_shape(sample: Any, get: Getter) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    # Few samples have any mark, and a missing attribute is slow to look up.
    for mark in _FIRST_MARKS:
        if get(sample, mark, _MISSING) is not _MISSING:
            break
    else:
        return sources
    for shape in shapes.SHAPES:
        for mark in shape.marks:
            if get(sample, mark, _MISSING) is _MISSING:
                break
        else:
            sources.update(shape.sources)
    return sources


def _uid(sample: Any, get: Getter, sources: Mapping[str, Source]) -> int | str | None:
    uid = get(sample, "uid", None)
    if uid is None and "uid" in sources:
        uid = follow(sample, sources["uid"])
    elif uid is None:
        uid = get(sample, "rollout_id", None)
    return clean_id(uid)


def _copy_sources(sample: Any, sources: Mapping[str, Source], rollout: Rollout) -> None:
    for field, source in sources.items():
        value = follow(sample, source)
        if value is not None:
            setattr(rollout, field, CLEANERS[field](value))


def _copy(sample: Any, get: Getter, copies: _Copies, rollout: Rollout) -> None:
    for name, field, clean in copies:
        value = get(sample, name, None)
        if value is not None:
            setattr(rollout, field, clean(value))


def _names_its_batch(rollout: Rollout) -> bool:
    """Whether the batch id was given, and not derived from the steps."""
    derived = _batch_id(rollout.train_step, rollout.model_step, rollout.producer_future_step)
    return rollout.produce_batch_id != derived
