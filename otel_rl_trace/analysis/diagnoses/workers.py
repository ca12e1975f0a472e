"""Workers that are slower than their peers, and workers that only have more to do."""

from collections import Counter
from collections.abc import Iterator
from statistics import geometric_mean

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.costs import saved_s
from otel_rl_trace.analysis.graph.workers import StageWorkers, uneven_stages
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, listed, percent, stage_name, times
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import (
    WorkerKey,
    grouped,
    wall_s,
)
from otel_rl_trace.analysis.tables.stages import slowest_workers
from otel_rl_trace.analysis.tables.trace_model import TraceModel

SLOW_WORKER = declare(
    "slow_worker",
    "slow",
    meaning="A worker takes at least 1.25 times as long as the others for similar calls, and its load does "
    "not explain it. It is a warning once it costs 2% of the run.",
    example="generate is 3.0x slower on rank 1, Engine (node1, pid 1002) than on the others, per token.",
    advice="Load does not explain it. Check its GPU's clocks and heat, and what else runs there.",
)
SLOW_HOST = declare(
    "slow_host",
    "slow",
    meaning="The workers of one host are slower than those of the other hosts. It is a warning once it costs "
    "2% of the run.",
    example="generate is 2.0x slower on node1 than on the other hosts, in 4 workers there.",
    advice="Check what its workers share: CPUs, memory, power and network. Or take it out of the job.",
)
OVERLOADED_WORKER = declare(
    "overloaded_worker",
    "slow",
    meaning="A worker gets at least 1.5 times the requests or tokens of the others, so calls wait there. It "
    "is given once it costs 2% of the run.",
    example="generate is overloaded on rank 2, Engine (node2, pid 1003): one of 4 workers, it got 288 of 384 "
    "requests and 75% of the tokens. Requests wait there. Apart from this load, it is no slower "
    "than the others.",
    advice="Send each request to the worker that has the fewest, "
    "or spread the long sessions that are pinned to it.",
)


def slow_workers(model: TraceModel) -> Iterator[Finding]:
    """For each stage, the hosts whose workers are all slower than their peers, and the other slow workers."""
    for stage in uneven_stages(model):
        on_hosts = _on_slow_hosts(stage)
        singles = [key for key in stage.slow if key not in on_hosts]
        for keys, others, describe in ((on_hosts, singles, _slow_host), (singles, on_hosts, _slow_worker)):
            if not keys:
                continue
            finding = describe(stage, keys)
            # Slow workers hide each other, so each finding costs what it would if it were the only one.
            finding.seconds = saved_s(model, stage.without_slowness(keys + others))
            if others:
                finding.seconds = max(finding.seconds - saved_s(model, stage.without_slowness(others)), 0)
            finding.evidence = {
                "worker": next((row for row in slowest_workers(model) if row.stage == stage.stage), None),
                "workers": [
                    stage.workers[key]._asdict() | {"ratio": stage.slow[key].ratio}
                    for key in keys[:MOST_NAMED]
                ],
                "of_workers": len(stage.by_worker),
                "per_token": stage.per_token,
                "chance": max(stage.slow[key].p_value for key in keys),
            }
            # One that the steps' tails hide still wastes its device, if it is far slower.
            if _is_felt(model, finding.seconds) or stage.slow[keys[0]].ratio >= thresholds.WASTEFUL_RATIO:
                yield finding


def _is_felt(model: TraceModel, cost_s: float) -> bool:
    return cost_s >= thresholds.NEGLIGIBLE_SHARE * wall_s(model)


def _on_slow_hosts(stage: StageWorkers) -> list[WorkerKey]:
    counts = Counter(stage.workers[key].host for key in stage.by_worker)
    return [
        key
        for host, keys in grouped(stage.slow, lambda key: stage.workers[key].host).items()
        if host and len(counts) > 1 and len(keys) >= max(2, thresholds.HOST_SHARE * counts[host])
        for key in keys
    ]


def _slow_worker(stage: StageWorkers, keys: list[WorkerKey]) -> Finding:
    (name, ratio), *others = [(stage.workers[key].name, times(stage.slow[key].ratio)) for key in keys]
    text = f"{stage_name(stage.stage, opens=True)} is {ratio} slower on {name} than on the others"
    text += ", per token." if stage.per_token else "."
    if others:
        text += f" Also slow: {listed([f'{name} at {ratio}' for name, ratio in others])}."
    return Finding(
        code=SLOW_WORKER.name,
        severity="warning",
        text=text,
        advice=SLOW_WORKER.advice,
        culprits=[stage.workers[key].culprit(stage.stage) for key in keys[:MOST_NAMED]],
    )


def _slow_host(stage: StageWorkers, keys: list[WorkerKey]) -> Finding:
    hosts = list(dict.fromkeys(str(stage.workers[key].host) for key in keys))
    ratio = geometric_mean(stage.slow[key].ratio for key in keys)
    return Finding(
        code=SLOW_HOST.name,
        severity="warning",
        text=f"{stage_name(stage.stage, opens=True)} is {times(ratio)} slower on {listed(hosts)} than on "
        f"the other hosts, in {count_of(len(keys), 'worker')} there.",
        advice=SLOW_HOST.advice,
        culprits=[Culprit(stage=stage.stage, host=host) for host in hosts[:MOST_NAMED]],
    )


def overloaded_worker(model: TraceModel) -> Iterator[Finding]:
    """Workers that get so much more than their share that calls wait there."""
    for stage in uneven_stages(model):
        if not stage.overloaded:
            continue
        first, *others = stage.overloaded
        calls = len(stage.by_worker[first])
        all_calls = sum(map(len, stage.by_worker.values()))
        token_share = stage.amounts[first] / sum(stage.amounts.values()) if stage.per_token else None
        text = f"{stage_name(stage.stage, opens=True)} is overloaded on {stage.workers[first].name}: "
        text += f"one of {len(stage.by_worker)} workers, it got {calls:,} of {all_calls:,} requests"
        if token_share is not None:
            text += f" and {percent(token_share)} of the tokens"
        text += ". Requests wait there. Apart from this load, it is no slower than the others."
        if others:
            text += f" Also overloaded: {listed([stage.workers[key].name for key in others])}."
        shorter_s = {
            call.span: share * call.work_s
            for key, share in stage.overloaded.items()
            for call in stage.by_worker[key]
        }
        cost_s = saved_s(model, shorter_s)
        if not _is_felt(model, cost_s):
            continue
        yield Finding(
            code=OVERLOADED_WORKER.name,
            severity="warning",
            text=text,
            advice=OVERLOADED_WORKER.advice,
            seconds=cost_s,
            evidence={
                "worker": stage.workers[first]._asdict(),
                "of_workers": len(stage.by_worker),
                "calls": calls,
                "all_calls": all_calls,
                "token_share": token_share,
            },
            culprits=[stage.workers[key].culprit(stage.stage) for key in stage.overloaded][:MOST_NAMED],
        )
