"""What a `ray.get`, a `ray.wait` or an awaited call waits for. Ray is asked only once that is overdue."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from otel_rl_exporters.format.evidence import Demand, Wait
from otel_rl_exporters.format.values import MAX_NAME_BYTES, clean_text
from otel_rl_exporters.guard import Guard
from otel_rl_exporters.interruptions import ignoring
from otel_rl_exporters.waits import snapshot, targets
from otel_rl_exporters.waits.targets import Target
from otel_rl_exporters.walking import Position, source_of
from otel_rl_trace.integrations.ray import demands, private

WITHOUT = "`stuck` cannot name the task or the placement group that a call waits for"

_MAX_CALLS = 16384
_MAX_REFS = 1024
_MAX_ACTORS = 16
_KEPT_S = 3.0
_KEPT_AFTER_FAILURE_S = 60.0

_guard = Guard("noting a Ray call")


class _Call(NamedTuple):
    name: str
    asks: Mapping[str, float] | None = None  # if it is a task
    group: str | None = None


_calls: "OrderedDict[bytes, _Call]" = OrderedDict()  # the latest, by the id of a result
_asking = threading.Lock()  # Ray must not shut down while we ask it
_is_leaving = False
_cluster: tuple[float, demands.Cluster | None] = (0.0, None)


def install() -> None:
    if _target not in targets.finders:
        targets.finders.append(_target)
        snapshot.outside_callers.append(lambda: private.connected_worker() is not None)


def joined() -> None:
    global _is_leaving
    _is_leaving = False


def leaving() -> None:
    """Wait for a question that is under way, and ask no more."""
    global _is_leaving
    _is_leaving = True
    if not private.is_forked() and _asking.acquire(timeout=2 * private.TIMEOUT_S):
        _asking.release()


def submitted(original: Callable[..., Any], owner: Any, /, *args: Any, **options: Any) -> Any:
    """Wraps a task's or a method's `.remote()`, and a placement group's `ready`."""
    result = original(owner, *args, **options)
    with _guard:
        name, group = private.called(owner)
        for reference in result if type(result) is list else [result]:
            if hasattr(reference, "binary"):
                _calls[reference.binary()] = _Call(
                    name, private.asked(options) if name.startswith("the task") else None, group
                )
                if len(_calls) > _MAX_CALLS:
                    _calls.popitem(last=False)
    return result


def _target(position: Position) -> Target | None:
    worker = private.connected_worker()
    if worker is None or not position.frames:
        return None
    group, references = private.awaited_in(position.frames[:3], source_of(position.awaited))
    if group is None and not references:
        return None
    with _asking:
        if _is_leaving:
            return None
        pending = [each for each in references[:_MAX_REFS] if not private.is_ready(worker, each)]
        if group is None and not pending:
            return None
        call = _calls.get(pending[0].binary()) if pending else _Call(private.GROUP, group=group)
        actors = list(dict.fromkeys(filter(None, map(private.actor_of, pending))))[:_MAX_ACTORS]
        wait = Wait("ray", call and clean_text(call.name, MAX_NAME_BYTES), actors=actors)
        wait.demand = _demand(worker, call, wait)
    return Target(wait, mark=(group, *(each.binary() for each in pending)))


def _demand(worker: Any, call: _Call | None, wait: Wait) -> Demand | None:
    global _cluster
    if time.monotonic() > _cluster[0]:
        _cluster = time.monotonic() + _KEPT_AFTER_FAILURE_S, None
        with ignoring(Exception):  # the head node may be what is down
            _cluster = time.monotonic() + _KEPT_S, private.cluster_state(worker.gcs_client)
    cluster = _cluster[1]
    if cluster is None:
        return None
    if call is not None and call.group is not None:
        return demands.of_group(cluster, call.group)
    for actor in filter(None, map(cluster.actors.get, wait.actors)):
        if demand := demands.of_group(cluster, actor.group) or demands.of_request(cluster, actor.asks):
            wait.name = f"the actor {clean_text(actor.name, MAX_NAME_BYTES)}"
            return demand
    if call is not None and call.asks is not None and not wait.actors:
        return demands.of_request(cluster, call.asks)
    return None
