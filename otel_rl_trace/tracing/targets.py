"""Reads users' samples, whatever their type. It never changes one."""

from collections import UserString
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from functools import lru_cache, partial
from typing import Any

from otel_rl_exporters.guard import warn_once
from otel_rl_exporters.schema import Rollout, build_produce_batch_id
from otel_rl_exporters.values import clean_id, clean_integer, clean_text
from otel_rl_trace.tracing.fields import CLEANERS, Fields

TRACE_EXTRA_TRAIN_STEP = "_trace_train_step"
TRACE_EXTRA_MODEL_STEP = "_trace_model_step"
TRACE_EXTRA_PRODUCER_FUTURE_STEP = "_trace_producer_future_step"
TRACE_EXTRA_PRODUCE_BATCH_ID = "_trace_produce_batch_id"

Source = str | Callable[[Any], Any]
Found = dict[str, tuple[Any, Rollout]]  # by rollout id: the sample, and what it says
_Get = Callable[[Any, str, Any], Any]

_SCALARS = (type(None), str, bytes, bytearray, memoryview, UserString, int, float, complex, range, type)
_DEPTH = 3  # a batch of groups of samples
_ON_CLASS = "_otel_rl_trace_sources"
_registered: dict[type, Mapping[str, Source]] = {}


def register_sample_type(cls: type, /, **sources: Source) -> None:
    """Say where instances of `cls` keep their fields: `uid="index", group_id=lambda s: s.prompt.id`.

    A source is an attribute or key (dots go deeper) or a function of the sample. Fields that are not
    named are looked for under their usual names. Call it in the module that defines `cls`, so that
    every process that has the class has this too.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_sample_type needs a class, not {type(cls).__name__}")
    for field, source in sources.items():
        if field not in CLEANERS:
            raise ValueError(f"{field!r} is not a sample field; choose from {', '.join(CLEANERS)}")
        if not (isinstance(source, str) or callable(source)):
            raise TypeError(f"{field} must be an attribute's name or a function, not {type(source).__name__}")
    _registered[cls] = sources
    if cls.__module__ == "__main__":
        # Ray sends such a class by value and never runs its module, so only the class can carry this.
        setattr(cls, _ON_CLASS, sources)
    for cache in (_getter, _is_collection):
        cache.cache_clear()  # type: ignore[union-attr]


def read(sample: Any, fields: Fields) -> Rollout | None:
    """What `sample` says now, with `fields` over it. None without a uid."""
    get = _getter(type(sample)) or _get_nothing
    uid = fields["uid"] if "uid" in fields else _uid(sample, get)
    if uid is None:
        return None
    rollout = Rollout("", uid)
    if (value := get(sample, "task_name", None)) is not None:
        rollout.task_name = clean_text(value)
    if (value := get(sample, "status", None)) is not None:
        rollout.status = clean_text(value)
    if (value := get(sample, "session_uid", None)) is not None:
        rollout.session_uid = clean_id(value)
    if (value := get(sample, "group_id", None)) is not None or (
        value := get(sample, "message_uid", None)
    ) is not None:
        rollout.group_id = clean_id(value)
    elif get(sample, "group_index", ...) is not ...:
        _read_slime(sample, get, rollout)
    if (value := get(sample, "model_step", None)) is not None:
        rollout.model_step = clean_integer(value)
    if isinstance(extra := get(sample, "extra_fields", None), dict) and extra:
        _read_extra(extra, rollout)
    if type(get) is partial or type(sample) is Rollout:
        _read_the_rest(sample, get, rollout)
    for field in fields:
        setattr(rollout, field, fields[field])
    rollout.id = f"{rollout.task_name or 'unknown'}:{uid}"
    return rollout


def complete(rollout: Rollout, train_step: int | None, group_id: int | str | None = None) -> Rollout:
    """Fill in what the rollout inherits, and name its batch."""
    if rollout.train_step is None:
        rollout.train_step = train_step
    if rollout.group_id is None:
        rollout.group_id = group_id
    if rollout.produce_batch_id is None:
        rollout.produce_batch_id = _batch_id(
            rollout.train_step, rollout.model_step, rollout.producer_future_step
        )
    return rollout


def collect(target: Any, fields: Fields) -> Found:
    """The rollouts in a sample, a list of samples or a list of groups, each once."""
    if not _is_collection(type(target)):
        rollout = read(target, fields)
        return {} if rollout is None else {rollout.id: (target, rollout)}
    found: Found = {}
    for sample in _flatten(target, _DEPTH):
        if (rollout := read(sample, fields)) is not None:
            found[rollout.id] = (sample, rollout)
    return found or collect(None, fields)


def holds_samples(value: Any) -> bool:
    """Whether `value` is a sample or a list of them. It is asked of any argument, so it never raises."""
    try:
        items = _flatten(value, _DEPTH) if _is_collection(type(value)) else (value,)
        for item in items:
            get = _getter(type(item))
            if get is not None and _uid(item, get) is not None:
                return True
    except Exception:
        pass
    return False


def each(target: Any) -> list[Any]:
    """The samples in a sample, a list of samples or a list of groups, whether or not they have a uid."""
    return list(_flatten(target, _DEPTH)) if _is_collection(type(target)) else [target]


def field_of(sample: Any, name: str, default: Any) -> Any:
    return (_getter(type(sample)) or _get_nothing)(sample, name, default)


def explain_no_rollout(target: Any) -> None:
    """A sample may lack a uid for a while, but a type that has no place for one is a mistake."""
    get = _getter(type(target))
    if _is_collection(type(target)) or type(get) is partial:
        return
    if get is None or all(get(target, name, ...) is ... for name in ("uid", "rollout_id", "group_index")):
        warn_once(
            f"nothing is recorded for a target of type {type(target).__name__}: it has no uid or rollout_id. "
            "Pass uid=..., or call register_sample_type."
        )


_batch_id = lru_cache(maxsize=256)(build_produce_batch_id)


def _uid(sample: Any, get: _Get) -> int | str | None:
    uid = get(sample, "uid", None)
    if uid is None:
        # slime's `rollout_id` is an episode, which several samples can share.
        is_slimes = get(sample, "group_index", ...) is not ... and get(sample, "index", ...) is not ...
        uid = get(sample, "index" if is_slimes else "rollout_id", None)
    return clean_id(uid)


def _read_extra(extra: dict[str, Any], rollout: Rollout) -> None:
    get = extra.get
    if (value := get(TRACE_EXTRA_TRAIN_STEP)) is not None:
        rollout.train_step = clean_integer(value)
    if (value := get(TRACE_EXTRA_MODEL_STEP)) is not None:
        rollout.model_step = clean_integer(value)
    if (value := get(TRACE_EXTRA_PRODUCER_FUTURE_STEP)) is not None or (
        value := get("producer_future_step")
    ) is not None:
        rollout.producer_future_step = clean_integer(value)
    if (value := get(TRACE_EXTRA_PRODUCE_BATCH_ID)) is not None:
        rollout.produce_batch_id = clean_text(value)


def _read_slime(sample: Any, get: _Get, rollout: Rollout) -> None:
    rollout.group_id = clean_id(get(sample, "group_index", None))
    if rollout.session_uid is None and get(sample, "index", None) is not None:
        rollout.session_uid = clean_id(get(sample, "rollout_id", None))
    if isinstance(versions := get(sample, "weight_versions", None), (list, tuple)) and versions:
        oldest = versions[0]  # SGLang gives them as text
        rollout.model_step = clean_integer(int(oldest) if str(oldest).isdecimal() else oldest)


def _read_the_rest(sample: Any, get: _Get, rollout: Rollout) -> None:
    """Only registered types, and what we read before, have these as plain fields."""
    for field in ("train_step", "producer_future_step", "produce_batch_id", "worker_rank"):
        if (value := get(sample, field, None)) is not None:
            setattr(rollout, field, CLEANERS[field](value))
    steps = rollout.train_step, rollout.model_step, rollout.producer_future_step
    if rollout.produce_batch_id == _batch_id(*steps):
        rollout.produce_batch_id = None  # derived, so it must follow a step that is overridden


def _flatten(items: Iterable[Any], depth: int) -> Iterable[Any]:
    for position, item in enumerate(items):
        if _is_collection(type(item)):
            if depth > 1:
                yield from _flatten(item, depth - 1)
        elif _getter(type(item)) is not None:
            yield item
        elif item is not None and position >= 8:
            return  # token ids or text: do not walk a million of them


def _holds_items(kind: type) -> bool:
    # Never an iterator, which reading would use up.
    if not issubclass(kind, (Sequence, Set, ValuesView)) or issubclass(kind, _SCALARS):
        return False
    return _sources(kind) is None and not hasattr(kind, "uid") and not hasattr(kind, "rollout_id")


def _choose_getter(kind: type) -> _Get | None:
    plain: _Get = _get_key if issubclass(kind, Mapping) else getattr
    if (sources := _sources(kind)) is not None:
        return partial(_get_registered, sources, plain)
    if kind is dict:
        return dict.get
    return None if issubclass(kind, _SCALARS) else plain


def _sources(kind: type) -> Mapping[str, Source] | None:
    for base in kind.__mro__:
        if (sources := _registered.get(base, vars(base).get(_ON_CLASS))) is not None:
            return sources
    return None


def _get_nothing(sample: Any, name: str, default: Any) -> Any:
    return default


def _get_key(sample: Any, name: str, default: Any) -> Any:
    # `in` first: on some mappings a lookup creates the key.
    return sample[name] if name in sample else getattr(sample, name, default)


def _get_registered(sources: Mapping[str, Source], plain: _Get, sample: Any, name: str, default: Any) -> Any:
    source = sources.get(name)
    if source is None:
        return plain(sample, name, default)
    if callable(source):
        return source(sample)
    for part in source.split("."):
        sample = (_get_key if isinstance(sample, Mapping) else getattr)(sample, part, None)
    return sample


_is_collection: Callable[[type], bool] = lru_cache(maxsize=1024)(_holds_items)
_getter: Callable[[type], _Get | None] = lru_cache(maxsize=1024)(_choose_getter)
