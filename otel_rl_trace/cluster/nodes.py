"""Runs a function on each node. Those of `probes` go by value, so a node needs nothing of ours for them."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.results.phrases import brief
from otel_rl_trace.cluster import probes
from otel_rl_trace.config import environment

_PATIENCE_S = 30.0


class Unreachable(Exception):
    """A node did not run a task. The message says why."""


@dataclass(frozen=True)
class Node:
    """A machine of the cluster, as Ray lists it."""

    id: str
    host: str
    address: str
    alive: bool

    def __str__(self) -> str:
        return f"{self.host} ({self.address}, node {self.id[:8]})"

    def call(self, function: Callable[..., Any], *args: Any, patience_s: float = _PATIENCE_S) -> Any:
        """Run a function there, and return its result."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if not self.alive:
            raise Unreachable("Ray says that it is dead")
        here = NodeAffinitySchedulingStrategy(self.id, soft=False)
        task = _remote(function).options(scheduling_strategy=here).remote(*args)
        try:
            return ray.get(task, timeout=patience_s)
        except ray.exceptions.RayError as error:
            ray.cancel(task)
            raise Unreachable(brief(str(getattr(error, "cause", error)))) from None


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To a cluster that is already running. These tasks are not themselves traced."""
    off = environment.Exported(environment.OFF)
    try:
        import ray

        from otel_rl_trace.tracing.runtime import close_trace

        close_trace()
        try:
            ray.init(
                address or os.getenv("RAY_ADDRESS") or "auto",
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"cannot connect to a Ray cluster; give --address ({brief(str(error))})"
            ) from None
        sys.modules["ray.cloudpickle"].register_pickle_by_value(probes)
        try:
            yield
        finally:
            ray.shutdown()
            _tasks.clear()
    finally:
        off.undo()


def nodes() -> list[Node]:
    """Those that are dead too."""
    import ray

    return [
        Node(n["NodeID"], n["NodeManagerHostname"], n["NodeManagerAddress"], n["Alive"]) for n in ray.nodes()
    ]


_tasks: dict[Callable[..., Any], Any] = {}


def _remote(function: Callable[..., Any]) -> Any:
    import ray

    if function not in _tasks:
        _tasks[function] = ray.remote(num_cpus=0, max_retries=0)(function)
    return _tasks[function]
