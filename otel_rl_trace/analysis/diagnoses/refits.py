"""Refits that are slow or fail."""

import math
from collections.abc import Iterator
from statistics import median, median_low
from typing import NamedTuple

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import (
    brief,
    joined,
    labelled,
    listed,
    percent,
    process_name,
    seconds,
    times,
)
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.stats.peers import laggards, log_time, outliers
from otel_rl_trace.analysis.tables.calls import grouped
from otel_rl_trace.analysis.tables.moments import over_since_s
from otel_rl_trace.analysis.tables.refits import versions
from otel_rl_trace.analysis.tables.stages import Worker
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once, subjects
from otel_rl_trace.refit.stages import REFIT_TIMING_STAGES

SLOW_REFIT_RANK = declare(
    "slow_refit_rank",
    "refit",
    meaning="One rank is slower than the others in a stage of the refit: in most versions, or far slower in "
    "one.",
    example="Refit 2 waited for rank 1 (gpu-1, pid 10695): 343 ms, 8.0x the others, with 330 ms in "
    "wire_transfer. It was the slow one in 2 versions.",
    advice="For wire_transfer, check its host's network link. For other stages, its CPUs and memory.",
)
SLOW_REFIT = declare(
    "slow_refit",
    "refit",
    meaning="One version took far longer than the others on most of its ranks. A process's first refit does "
    "not count.",
    example="Refit 7 took 60.8 s, where 3.46 s is usual: its ranks spent 58.7 s in wire_transfer, not 3.01 "
    "s.",
    advice="Look at what the ranks shared then: the sender, the network, or a checkpoint being written.",
)
COLD_REFIT = declare(
    "cold_refit",
    "refit",
    meaning="A rank was slow in its first refit only. It is always info.",
    example="Refit 0 waited for rank 1 (gpu1, pid 1001): 2.6 min, 44.3x the others, with 2.5 min in "
    "setup_registration. It was a cold start.",
    advice="A process pays this once. It matters only if processes often restart.",
)
LONG_DRAIN = declare(
    "long_drain",
    "refit",
    meaning="Refits wait longer for running requests to finish than for the weights to arrive. It is always "
    "info.",
    example="Draining requests takes 86% of the time of a refit, more than the transfer.",
    advice="Abort the requests in flight and resume them after the refit, instead of waiting for them.",
)
REFIT_FAILED = declare(
    "refit_failed",
    "crash",
    meaning="A rank's part in a refit ended with an error. The first rank to fail is blamed, since one "
    "failure fails the rest.",
    example="Refit 3 failed on rank 2 (gpu2, pid 1004): OSError: disk full. In all, 2 refit cycles failed.",
    advice="Read the log of the rank that failed first. Until a retry succeeds it serves old weights.",
)

_UNATTRIBUTED = ""  # stands for a cycle's time outside its stages


class Cycle(NamedTuple):
    """One rank's part in one version, which ended well."""

    worker: Worker
    trace: str
    version: str | None
    cold: bool  # it says so, or is its process's first
    start_s: float
    duration_s: float
    stages: dict[str, float]
    span: int
    waited_s: float = 0  # for other ranks, which its duration and its stages leave out

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s + self.waited_s


class Delay(NamedTuple):
    """One stage of one cycle that took longer than its like."""

    cycle: Cycle
    stage: str
    usual_s: float
    peers: list[Cycle]
    recurs: bool = False

    @property
    def excess_s(self) -> float:
        return self.cycle.stages[self.stage] - self.usual_s


@once
def _backends(model: TraceModel) -> dict[str | None, list[list[Cycle]]]:
    """Each backend's cycles by version, in the order in which they began."""
    if "refit" not in subjects(model):
        return {}
    rows = model.need("refits").tuples(
        """SELECT backend, rank, host, pid, span, stages, hex_trace(trace), version,
            cold_warm = 'cold' OR cold_warm <> 'warm'
                AND row_number() OVER (PARTITION BY backend, rank, host, pid ORDER BY start_s) = 1,
            start_s, duration_s, waits, waited_s, min(waited_s) OVER (PARTITION BY trace, backend)
        FROM cycles WHERE outcome = 'ok' AND duration_s >= 0 ORDER BY start_s, rank"""
    )
    found: dict[str | None, list[Cycle]] = {}
    for backend, rank, host, pid, span, measured, trace, version, cold, start_s, took_s, *waited in rows:
        waits, all_s, least_s = waited
        # The last to come spends in a collective only what that takes, and so does the rest of it for all.
        share = 1 - least_s / all_s if all_s else 0
        stages = {
            name: max((its_s or 0) - share * waits[name], 0) for name, its_s in (measured or {}).items()
        }
        took_s = max(took_s - share * all_s, 0)
        stages[_UNATTRIBUTED] = max(took_s - sum(stages.values()), 0)
        cycle = Cycle(
            Worker(rank, None, host, pid), trace, version, cold, start_s, took_s, stages, span, share * all_s
        )
        found.setdefault(backend, []).append(cycle)
    return {name: list(grouped(its, lambda cycle: cycle.trace).values()) for name, its in found.items()}


@once
def _delays(model: TraceModel) -> dict[str | None, list[Delay]]:
    backends = _backends(model)
    return {name: rank_delays(refits, thresholds.RISK / len(backends)) for name, refits in backends.items()}


def rank_delays(refits: list[list[Cycle]], risk: float) -> list[Delay]:
    """Given the cycles of each version, the stages in which a rank was slower than its peers."""
    cycles = [cycle for members in refits for cycle in members]
    all_s = sum(sum(cycle.stages.values()) for cycle in cycles)
    min_spike_s = _min_spike_s(refits)
    delays = []
    for stage in sorted({stage for cycle in cycles for stage, took_s in cycle.stages.items() if took_s}):
        rounds = [{each.worker: each.stages[stage] for each in its if stage in each.stages} for its in refits]
        # The stages share the risk by their time, since a delay in a long one matters most.
        share = sum(sum(each.values()) for each in rounds) / all_s
        for (index, worker), lag in laggards(rounds, risk * share).items():
            cycle = [each for each in refits[index] if each.worker == worker and stage in each.stages][-1]
            peers = [each for each in refits[index] if each.worker != worker]
            delays.append(Delay(cycle, stage, lag.usual_s, peers, lag.recurs))
    found = []
    for its in grouped(delays, lambda each: (each.cycle.worker, each.stage)).values():
        min_lag_s = max(thresholds.MIN_LAG_S, thresholds.NEGLIGIBLE_SHARE * its[-1].cycle.duration_s)
        if not its[0].recurs:
            found += [each for each in its if each.excess_s >= max(min_spike_s, min_lag_s)]
        elif median(each.excess_s for each in its) >= min_lag_s:
            found += [each for each in its if each.excess_s > 0]
    return [delay for delay in found if not _is_made_up(delay)]


def _min_spike_s(refits: list[list[Cycle]]) -> float:
    run_s = max(cycle.start_s + cycle.duration_s for cycle in refits[-1]) - refits[0][0].start_s
    return min(thresholds.MIN_SPIKE_S, max(thresholds.NOTABLE_RUN_SHARE * run_s, thresholds.MIN_WAIT_S))


def _is_made_up(delay: Delay) -> bool:
    """Whether its peers spent that time too: in stages that it did not measure, or as it waited for them."""
    stages = REFIT_TIMING_STAGES
    earlier = stages[: stages.index(delay.stage)] if delay.stage in stages else ()
    others = [stage for stage in stages if stage in earlier or stage not in delay.cycle.stages]
    own_s = sum(delay.cycle.stages.get(stage, 0) for stage in others)
    peers_s = median(sum(peer.stages.get(stage, 0) for stage in others) for peer in delay.peers)
    return peers_s - own_s > delay.excess_s / 2


def _cost_s(model: TraceModel, delays: list[Delay]) -> float:
    """In a broadcast the others wait for a slow rank, inside a later stage that would be shorter too."""
    shorter_s: dict[int, float] = {}
    for of_version in grouped(delays, lambda delay: delay.cycle.trace).values():
        worst = max(of_version, key=lambda delay: delay.excess_s)
        for peer in worst.peers:
            waited_s = max(took_s - worst.cycle.stages.get(name, 0) for name, took_s in peer.stages.items())
            waited_s = max(waited_s, peer.waited_s)
            if waited_s >= worst.excess_s / 2:
                shorter_s[peer.span] = min(waited_s, worst.excess_s)
    for span, its in grouped(delays, lambda delay: delay.cycle.span).items():
        shorter_s[span] = sum(delay.excess_s for delay in its)
    return saved_s(model, shorter_s)


def slow_rank(model: TraceModel) -> Iterator[Finding]:
    """Ranks that are slower than their peers: in most versions, or far slower in one."""
    for backend, delays in _delays(model).items():
        has_warm = len(_backends(model)[backend]) > 1
        cold = [each for each in delays if has_warm and each.cycle.cold and not each.recurs]
        once_slow = [each for each in delays if not each.recurs and each not in cold]
        for alike in ([each for each in delays if each.recurs], once_slow):
            if alike:
                yield _rank_finding(model, backend, alike)
        if cold:
            finding = _rank_finding(model, backend, cold)
            finding.code = COLD_REFIT.name
            finding.severity = "info"
            finding.impact = "none"
            finding.text += " It was a cold start."
            finding.advice = COLD_REFIT.advice
            finding.culprits = [Culprit(version=finding.culprits[-1].version)]
            yield finding


def _rank_finding(model: TraceModel, backend: str | None, delays: list[Delay]) -> Finding:
    by_rank = grouped(sorted(delays, key=lambda each: -each.excess_s), lambda each: each.cycle.worker)
    worst_of_each = [its[0] for its in by_rank.values()]
    worst = worst_of_each[0]
    cycle = worst.cycle
    count = len({each.cycle.trace for each in by_rank[cycle.worker]})
    everyone = {each.worker for members in _backends(model)[backend] for each in members}
    hosts = sorted(
        host
        for host, its in grouped(everyone, lambda worker: worker.host).items()
        if host and len(its) > 1 and by_rank.keys() >= set(its)
    )
    text = _describe(worst)
    if count > 1:
        text += f" It was the slow one in {count} versions."
    if hosts:
        text += f" Every rank on {listed(hosts)} is slow."
    if names := [worker.name for worker in list(by_rank)[1:] if worker.host not in hosts]:
        text += f" Also slow: {listed(names)}."
    culprits = [Culprit(stage=worst.stage or None, host=host) for host in hosts]
    for each in worst_of_each:
        culprits.append(each.cycle.worker.culprit(each.stage or None, version=each.cycle.version))
    key = cycle.trace, backend
    slow = [each.cycle for each in delays]
    return Finding(
        code=SLOW_REFIT_RANK.name,
        severity="warning",
        text=text,
        advice=SLOW_REFIT_RANK.advice,
        seconds=_cost_s(model, delays),
        evidence={
            "backend": backend,
            "worst": next(each for each in versions(model) if (each.trace_id, each.backend) == key),
            "versions": count,
            "of_versions": len(_backends(model)[backend]),
            "stage_s": cycle.stages[worst.stage],
            "others_stage_s": worst.usual_s,
        },
        culprits=culprits[:MOST_NAMED],
        since_s=min(each.start_s for each in slow),
        until_s=None if worst.recurs else _back_to_usual_s(model, slow, _backends(model)[backend][-1]),
    )


def _back_to_usual_s(model: TraceModel, slow: list[Cycle], latest: list[Cycle]) -> float | None:
    """When the slow cycles ended, if the latest version was none of them."""
    if any(each.trace == latest[0].trace for each in slow):
        return None
    return over_since_s(model, [(each.start_s, each.end_s) for each in slow])


def _describe(delay: Delay) -> str:
    cycle = delay.cycle
    text = f"Refit {cycle.version} waited for {cycle.worker.name}: {seconds(cycle.duration_s)}"
    others_s = median(peer.duration_s for peer in delay.peers)
    if 0 < thresholds.COMPARE_RATIO * others_s <= cycle.duration_s:
        text += f", {times(cycle.duration_s / others_s)} the others"
    text += f", with {seconds(cycle.stages[delay.stage])} in {delay.stage or 'no measured stage'}"
    # Unless that stage is all of the story, its peers' time in it is what shows the fault.
    if cycle.duration_s < thresholds.SPIKE_RATIO * others_s:
        text += f" against their {seconds(delay.usual_s)}"
    return f"{text}."


def slow_version(model: TraceModel) -> Iterator[Finding]:
    """Warm versions that took far longer than the others, by their median rank."""
    for backend, refits in _backends(model).items():
        blamed = {delay.cycle.trace for delay in _delays(model)[backend] if not delay.recurs}
        warm = [its for its in refits if its[0].trace not in blamed and not any(each.cold for each in its)]
        if len(warm) < thresholds.MIN_RUN_LENGTH:
            continue
        took = [median_low(cycle.duration_s for cycle in members) for members in warm]
        samples = {index: [log_time(took_s)] for index, took_s in enumerate(took)}
        found = outliers(samples, math.log(thresholds.SPIKE_RATIO), noise=thresholds.TIME_NOISE)
        usual = [cycle for index, members in enumerate(warm) if index not in found for cycle in members]
        usual_s = median(cycle.duration_s for cycle in usual)
        slow = sorted(found, key=lambda index: -took[index])
        slow = [index for index in slow if took[index] - usual_s >= _min_spike_s(refits)]
        if slow:
            finding = _version_finding(model, [warm[index] for index in slow], usual, refits[-1])
            finding.evidence["backend"] = backend
            yield finding


def _version_finding(
    model: TraceModel, slow: list[list[Cycle]], usual: list[Cycle], latest: list[Cycle]
) -> Finding:
    def typical_s(cycles: list[Cycle], stage: str) -> float:
        return median(cycle.stages.get(stage, 0) for cycle in cycles)

    cycles = [cycle for members in slow for cycle in members]
    usual_s = {stage: typical_s(usual, stage) for stage in {name for each in cycles for name in each.stages}}
    stages = [max(its[0].stages, key=lambda stage: typical_s(its, stage) - usual_s[stage]) for its in slow]
    took_s = max(cycle.duration_s for cycle in slow[0])
    whole_s = median(cycle.duration_s for cycle in usual)
    text = f"Refit {slow[0][0].version} took {seconds(took_s)}, where {seconds(whole_s)} is usual"
    if stage := stages[0]:
        text += f": its ranks spent {seconds(typical_s(slow[0], stage))} in {stage}, "
        text += f"not {seconds(usual_s[stage])}"
    text += "."
    if len(slow) > 1:
        text += f" Also slow: {listed([str(members[0].version) for members in slow[1:]])}."
    culprits = [
        Culprit(stage=stage or None, version=members[0].version)
        for members, stage in zip(slow, stages, strict=True)
    ]
    return Finding(
        code=SLOW_REFIT.name,
        severity="warning",
        text=text,
        advice=SLOW_REFIT.advice,
        seconds=saved_s(model, {cycle.span: max(cycle.duration_s - whole_s, 0) for cycle in cycles}),
        evidence={"took_s": took_s, "usual_s": whole_s, "versions": len(slow)},
        culprits=culprits[:MOST_NAMED],
        since_s=min(cycle.start_s for cycle in cycles),
        until_s=_back_to_usual_s(model, cycles, latest),
    )


def long_drain(model: TraceModel) -> Iterator[Finding]:
    """Refits that wait longer for the requests in flight than for the weights."""
    drained = [version for version in versions(model) if version.slowest_s and "drain" in version.phases]
    drain_s = sum(version.phases["drain"] for version in drained)
    transfer_s = sum(version.slowest_s or 0 for version in drained)
    if drain_s <= max(transfer_s, thresholds.MIN_WAIT_S / 2 * len(drained)):
        return
    spans = model.db.tuples(
        """SELECT span, duration_s FROM selected_spans
        WHERE subject = 'refit' AND attr(attrs, 'rl.refit.phase') = 'drain' AND end_s IS NOT NULL"""
    )
    share = drain_s / (drain_s + transfer_s)
    yield Finding(
        code=LONG_DRAIN.name,
        severity="info",
        text=f"Draining requests takes {percent(share)} of the time of a refit, more than the transfer.",
        advice=LONG_DRAIN.advice,
        seconds=saved_s(model, dict(spans)),
        evidence={"share": share, "transfer_s": transfer_s, "versions": len(drained)},
        culprits=[Culprit(stage="refit.drain")],
    )


def failed_cycles(model: TraceModel) -> Iterator[Finding]:
    """Cycles that ended in an error. The first is the culprit, since one rank's failure fails the rest."""
    failed = sum(version.failed for version in versions(model))
    if not failed:
        return
    ((rank, host, pid, step, version, error),) = model.need("refits").tuples(
        """SELECT rank, host, pid, train_step, version, error
        FROM cycles LEFT JOIN (SELECT span, error FROM selected_spans) USING (span)
        WHERE outcome IN ('error', 'cancelled') ORDER BY outcome = 'cancelled', end_s LIMIT 1"""
    )
    text = joined(
        " on ", f"{labelled('Refit', version) or 'A refit'} failed", process_name(None, host, pid, rank)
    )
    text = joined(": ", text, error and brief(error).rstrip(".")) + "."
    if failed > 1:
        text += f" In all, {failed:,} refit cycles failed."
    # It is over once every rank that failed has since had a cycle that ended well.
    ((since_s, until_s),) = model.db.tuples(
        """SELECT min(first_s), CASE WHEN bool_and(coalesce(well_s > last_s, false)) THEN max(last_s) END
        FROM (
            SELECT min(end_s) FILTER (has_failed) AS first_s, max(end_s) FILTER (has_failed) AS last_s,
                max(end_s) FILTER (outcome = 'ok') AS well_s
            FROM (SELECT *, outcome IN ('error', 'cancelled') AS has_failed FROM cycles)
            GROUP BY backend, rank
        ) WHERE first_s NOT NULL"""
    )
    yield Finding(
        code=REFIT_FAILED.name,
        severity="warning",
        impact="run",
        text=text,
        advice=REFIT_FAILED.advice,
        evidence={"failed": failed},
        culprits=[Culprit(rank=rank, host=host, pid=pid, step=step, version=version)],
        since_s=since_s,
        until_s=until_s,
    )
