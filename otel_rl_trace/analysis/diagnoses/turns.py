"""Work that could run side by side, and is started one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.budget import ended_stretches
from otel_rl_trace.analysis.graph.costs import sooner_s, unlimited_s
from otel_rl_trace.analysis.graph.limits import limits
from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.graph.pools import pools
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, seconds, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import grouped, stage_loads
from otel_rl_trace.analysis.tables.trace_model import TraceModel

SERIAL_ROLLOUTS = declare(
    "serial_rollouts",
    "slow",
    meaning="Steps take 4 or more rollouts one at a time, whole or through one stage such as the reward. It "
    "is given once it costs 25% of the run and 2 s.",
    example="Rollouts run one at a time, though a step has up to 8. The trainers are idle 98% of the time.",
    advice="Start a step's rollouts together, as with asyncio.gather, or raise a limit of 1 on them. "
    "The cost assumes that none gets slower.",
)
SLOW_DISPATCH = declare(
    "slow_dispatch",
    "slow",
    meaning="Calls to another process queue on their way there, behind code that has no span. It is given "
    "once it costs 25% of the run and 2 s.",
    example='Calls from the stage "episode" queue on their way to pid 1001 on node1: code with no span lets '
    "them in one at a time, every 5.00 s. 28 calls began 20.0 s late on average.",
    advice="Look for blocking work before the callee's first span, such as pickling large arguments or "
    "loading a tokenizer for each call. Do it once, or off the event loop.",
)


def serial_work(model: TraceModel) -> Iterator[Finding]:
    """Steps that take their rollouts one after another: whole, or else through one stage."""
    if not blockers(model) and not any(slow_dispatch(model)):
        yield from list(_serial_rollouts(model)) or _serial_stages(model)


def _least_cost_s(model: TraceModel) -> float:
    return max(thresholds.WASTEFUL_SHARE * ended_stretches(model)[1], thresholds.WASTEFUL_S)


def _serial_rollouts(model: TraceModel) -> Iterator[Finding]:
    ended, run_s = ended_stretches(model)
    working_s = sum(load.work_s for load in stage_loads(model) if not load.has_kids and load.role != "queue")
    if working_s > (1 + thresholds.SLACK_SHARE) * run_s or limits(model):
        return
    # Side by side, each would have begun to work with its step's first.
    rows = model.need("replayed").tuples(
        f"""WITH worked AS (
            SELECT hash(trace, train_step) AS unit, job, train_step,
                min(start_s) AS from_s, max(end_s) AS to_s
            FROM rollout_work
            WHERE first_start_s IS NULL AND coalesce(role IN ('generation', 'tool', 'reward'), true)
            GROUP BY ALL
        )
        SELECT unit, from_s - min(from_s) OVER its_step, count(*) OVER its_step AS rollouts
        FROM worked SEMI JOIN batched USING (unit) WHERE train_step NOT NULL
        WINDOW its_step AS (PARTITION BY job, train_step)
        QUALIFY rollouts >= {thresholds.MIN_SERIAL_ROLLOUTS} AND sum(to_s - from_s) OVER its_step
            <= {1 + thresholds.HANDOVER_SHARE} * (max(to_s) OVER its_step - min(from_s) OVER its_step)"""
    )
    cost_s = sooner_s(model, {unit: late_s for unit, late_s, _ in rows})
    if cost_s < _least_cost_s(model):
        return
    rollouts = max(count for _, _, count in rows)
    text = f"Rollouts run one at a time, though a step has up to {rollouts:,}."
    steps = [each.budget for each in ended if each.step is not None]
    idle = [step.trainer_idle_share for step in steps if step.trainer_idle_share is not None]
    if idle:
        text += f" The trainers are idle {percent(fmean(idle))} of the time."
    outermost = (
        "SELECT name FROM rollout_work WHERE parent IS NULL GROUP BY name ORDER BY sum(duration_s) DESC"
    )
    yield Finding(
        code=SERIAL_ROLLOUTS.name,
        # Where the trainers wait in a phase of another name, the steps still have one.
        severity="warning" if idle or any(step.stages.get("other") for step in steps) else "info",
        text=text,
        advice=SERIAL_ROLLOUTS.advice,
        seconds=cost_s,
        evidence={"rollouts": rollouts, "trainer_idle_share": fmean(idle) if idle else None},
        culprits=[Culprit(stage=model.db.value(outermost))],
    )


def _serial_stages(model: TraceModel) -> Iterator[Finding]:
    """A pool of one slot, for which calls wait in no span. A wait inside one is a `concurrency_limit`."""
    most_s = (1 + thresholds.SLACK_SHARE) * ended_stretches(model)[1]
    limited = {limit.stage for limit in limits(model)}
    for load in stage_loads(model):
        if load.role == "queue" or load.over_lists or load.stage in limited:
            continue
        pool = pools(model).get(load.stage) if _least_cost_s(model) <= load.total_s <= most_s else None
        if pool is None or (pool.slots, pool.scope) != (1, "all") or pool.waits_in:
            continue
        cost_s = unlimited_s(model, load.stage)
        if pool.most_wanted >= thresholds.MIN_SERIAL_ROLLOUTS and cost_s >= _least_cost_s(model):
            yield Finding(
                code=SERIAL_ROLLOUTS.name,
                severity="warning",
                text=f"{stage_name(load.stage, opens=True)} takes rollouts one at a time, "
                f"{seconds(pool.service_s)} each, though up to {pool.most_wanted:,} are ready for it.",
                advice="Run its calls side by side, as with asyncio.gather or a pool of processes, or as "
                "each rollout ends. The cost assumes that none gets slower.",
                seconds=cost_s,
                evidence={"rollouts": pool.most_wanted, "service_s": pool.service_s},
                culprits=[Culprit(stage=load.stage)],
            )


def slow_dispatch(model: TraceModel) -> Iterator[Finding]:
    """Calls to another process that queue on their way there, behind work that has no span."""
    rows = model.need("dispatch").tuples("SELECT name, unit, late_s, gap_s, callee FROM late_calls")
    for stage, calls in grouped(rows, lambda row: row[0]).items():
        _, units, lates_s, gaps_s, callees = zip(*calls, strict=True)
        by_unit: dict[int, float] = defaultdict(float)
        for unit, late_s in zip(units, lates_s, strict=True):
            by_unit[unit] += late_s
        cost_s = sooner_s(model, by_unit)
        if cost_s < _least_cost_s(model) or blockers(model):
            continue
        processes = model.db.tuples(
            "SELECT host, pid FROM writers WHERE list_contains($keys::UBIGINT[], hash(writer)) ORDER BY ALL",
            keys=[str(key) for key in set(callees)],
        )
        (host, pid), *others = processes
        where = count_of(len(processes), "process", "processes") if others else f"pid {pid} on {host}"
        yield Finding(
            code=SLOW_DISPATCH.name,
            severity="warning",
            text=f"Calls from {stage_name(stage)} queue on their way to {where}: code with no span lets "
            f"them in one at a time, every {seconds(fmean(gaps_s))}. {count_of(len(calls), 'call')} began "
            f"{seconds(fmean(lates_s))} late on average.",
            advice=SLOW_DISPATCH.advice,
            seconds=cost_s,
            evidence={
                "calls": len(calls),
                "late_s": fmean(lates_s),
                "gap_s": fmean(gaps_s),
                "victims": [stage],
            },
            culprits=[Culprit(host=host, pid=pid) for host, pid in processes[:MOST_NAMED]],
        )
