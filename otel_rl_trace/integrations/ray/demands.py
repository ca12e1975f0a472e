"""Sets what Ray has not scheduled beside what its cluster has."""

from collections.abc import Mapping
from typing import NamedTuple

from otel_rl_exporters.format.evidence import Demand

Resources = Mapping[str, float]

_MAX_BUNDLES = 1024


class PendingActor(NamedTuple):
    name: str
    asks: Resources
    group: str | None


class Cluster(NamedTuple):
    totals: list[Resources]  # of each live node
    free: list[Resources]
    requests: list[Resources]  # of the tasks and actors that have no place
    groups: dict[str, tuple[str, list[Resources]]]  # the strategy and the bundles of each that has none
    actors: dict[str, PendingActor]
    may_grow: bool


def of_group(cluster: Cluster, group: str | None) -> Demand | None:
    if group not in cluster.groups:
        return None
    strategy, bundles = cluster.groups[str(group)]
    return _demand(cluster, bundles, strategy)


def of_request(cluster: Cluster, asks: Resources) -> Demand | None:
    """None unless such a request is pending. One inside a placement group asks under other names."""
    plain = {name: amount for name, amount in asks.items() if amount}
    for request in cluster.requests:
        if plain and all(request.get(name) == amount for name, amount in plain.items()):
            return _demand(cluster, [request], None)
    return None


def _demand(cluster: Cluster, bundles: list[Resources], strategy: str | None) -> Demand:
    names = sorted({name for bundle in bundles for name in bundle})
    return Demand(
        bundles=[dict(bundle) for bundle in bundles[:_MAX_BUNDLES]],
        total={name: sum(node.get(name, 0) for node in cluster.totals) for name in names},
        largest={name: max((node.get(name, 0) for node in cluster.totals), default=0) for name in names},
        free={name: sum(node.get(name, 0) for node in cluster.free) for name in names},
        nodes=len(cluster.totals),
        fits=_may_fit(cluster.totals, bundles, strategy, names),
        strategy=strategy,
        may_grow=cluster.may_grow,
    )


def _may_fit(
    nodes: list[Resources], bundles: list[Resources], strategy: str | None, names: list[str]
) -> bool:
    """False only where no arrangement could."""
    whole = {name: sum(bundle.get(name, 0) for bundle in bundles) for name in names}
    if strategy == "STRICT_PACK":
        bundles = [whole]
    if any(whole[name] > sum(node.get(name, 0) for node in nodes) + 1e-6 for name in names):
        return False
    for bundle in {tuple(sorted(bundle.items())) for bundle in bundles}:
        room = [
            min(int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle if amount) for node in nodes
        ]
        places = sum(map(bool, room) if strategy == "STRICT_SPREAD" else room)
        if places < bundles.count(dict(bundle)):
            return False
    return strategy != "STRICT_SPREAD" or len(bundles) <= len(nodes)
