"""Time that looks like work and is a wait: for a blocked event loop, or for a turn."""

from collections import Counter
from collections.abc import Iterator

from otel_rl_trace.analysis.diagnoses.aborts import orphans
from otel_rl_trace.analysis.diagnoses.codes import declare
from otel_rl_trace.analysis.graph.limits import limits
from otel_rl_trace.analysis.graph.loops import blockers
from otel_rl_trace.analysis.graph.replay.tasks import Pool
from otel_rl_trace.analysis.graph.workers import uneven_stages
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, percent, seconds, stage_name
from otel_rl_trace.analysis.results.stacks import Frame
from otel_rl_trace.analysis.results.whatif import SCOPE_WORDS
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import wall_s
from otel_rl_trace.analysis.tables.engine_load import engine_loads
from otel_rl_trace.analysis.tables.locations import place_of
from otel_rl_trace.analysis.tables.stacks import loop_blocks
from otel_rl_trace.analysis.tables.trace_model import TraceModel

STAGE_BLOCKS_LOOP = declare(
    "stage_blocks_loop",
    "slow",
    meaning="A stage makes synchronous calls on an event loop, so the rollouts on that loop take turns. It "
    "is a warning once it costs 10% of the run and 1 s.",
    example="judge blocks the event loop, so nothing else runs meanwhile: 6 calls held it for 18.0 s. "
    "generate only waits for the loop: it takes 19.0 s and needs about 10.0 s.",
    advice="Use an asynchronous client there, or move the call off the loop with asyncio.to_thread.",
)
CONCURRENCY_LIMIT = declare(
    "concurrency_limit",
    "slow",
    meaning="Only so many calls of a stage run at once, and the rest wait where no span shows it. It is "
    "given once it costs 10% of the run and 1 s. If `certain` is false in the evidence, the limit is an "
    "estimate.",
    example="run_rollout runs at most 2 at once, while up to 8 want to run. A call waits 10.1 s for its "
    "turn, which shows as time in its parent span, and then takes 6.29 s: 62% is waiting.",
    advice="Look for a setting of 2: a semaphore, a pool of threads or connections, an actor's "
    "max_concurrency, or the engine's batch size. Raise it if the hardware has room.",
)


def blocking_stage(model: TraceModel) -> Iterator[Finding]:
    """Stages that hold an event loop, so that its rollouts take turns."""
    for blocker in blockers(model):
        text = (
            f"{stage_name(blocker.stage, opens=True)} blocks the event loop, so nothing else runs meanwhile: "
            f"{count_of(blocker.calls, 'call')} held it for {seconds(blocker.held_s)}."
        )
        if at := _seen_blocking_at(model, blocker.stage):
            text += f" It was seen doing so at {at}."
        if blocker.victim_took_s is not None and blocker.victim_needs_s is not None:
            text += (
                f" {stage_name(blocker.victims[0], opens=True)} only waits for the loop: it takes "
                f"{seconds(blocker.victim_took_s)} and needs about {seconds(blocker.victim_needs_s)}."
            )
        processes = model.db.tuples(
            "SELECT host, pid FROM writers WHERE list_contains($writers, writer) ORDER BY ALL",
            writers=blocker.writers,
        )
        yield Finding(
            code=STAGE_BLOCKS_LOOP.name,
            severity="warning" if _is_notable(model, blocker.seconds) else "info",
            text=text,
            advice=STAGE_BLOCKS_LOOP.advice,
            seconds=blocker.seconds,
            evidence={
                "calls": blocker.calls,
                "held_s": blocker.held_s,
                "delayed_rollouts": blocker.delayed,
                "processes": [{"host": host, "pid": pid} for host, pid in processes[:MOST_NAMED]],
                "victims": blocker.victims[:MOST_NAMED],
            },
            culprits=[Culprit(stage=blocker.stage)],
        )


def _is_notable(model: TraceModel, cost_s: float) -> bool:
    """Within a second, any busy host makes calls take turns."""
    return cost_s >= max(thresholds.NOTABLE_SHARE * wall_s(model), thresholds.NOTICEABLE_S)


def _seen_blocking_at(model: TraceModel, stage: str) -> Frame | None:
    """The line at which heartbeats most often found this stage holding its loop."""
    blocks = loop_blocks(model)[-MOST_NAMED:]
    places = Counter(
        each.stack.place
        for each in blocks
        if each.stack and (place := place_of(model, each.span)) is not None and place.stage == stage
    )
    return max(places, key=places.__getitem__, default=None)


def concurrency_limit(model: TraceModel) -> Iterator[Finding]:
    """Stages that let only so many calls run at once, with no span for the wait."""
    # A blocked loop is a limit of one, and orphans fill any pool. Each has its own finding.
    explained = {stage for blocker in blockers(model) for stage in (blocker.stage, *blocker.victims)}
    explained |= {found.stage for found in orphans(model)}
    # The queue at a worker that is slow or overloaded comes of that.
    uneven = {stage.stage for stage in uneven_stages(model)}
    for stage, pool, cost_s in limits(model):
        if pool.is_measured or stage in explained or not _is_notable(model, cost_s):
            continue
        is_certain = pool.pinned and not pool.inside
        setting = f"a setting of {pool.slots:,}" if is_certain else "a setting that limits it"
        is_cause = uneven.isdisjoint([stage, *pool.waits_in])
        yield Finding(
            code=CONCURRENCY_LIMIT.name,
            severity="warning" if is_cause else "info",
            impact="time" if is_cause else "none",
            text=_describe(pool) + _of_its_engine(model, pool),
            advice=f"Look for {setting}: a semaphore, a pool of threads or connections, an actor's "
            "max_concurrency, or the engine's batch size. Raise it if the hardware has room.",
            seconds=cost_s,
            evidence={
                "limit": None if pool.too_many else pool.slots,
                "certain": is_certain,
                "scope": pool.scope,
                "most_wanted": pool.most_wanted,
                "wait_s": pool.wait_s,
                "service_s": pool.service_s,
                "victims": list(pool.waits_in[:MOST_NAMED]),
            },
            culprits=[Culprit(stage=stage)],
        )


def _of_its_engine(model: TraceModel, pool: Pool) -> str:
    for engine, load in engine_loads(model).items():
        if (
            load.queue_s is not None
            and not load.limit
            and any(call.stage == pool.stage for call in engine.calls)
        ):
            return f" The limit is the client's: {engine.name} has no queue."
    return ""


def _describe(pool: Pool) -> str:
    stage = stage_name(pool.stage)
    wanted = f"while up to {pool.most_wanted:,} want to run"
    limit = f"at most {pool.slots:,} at once{SCOPE_WORDS[pool.scope]}, {wanted}"
    if pool.too_many:
        return (
            f"Calls seem to queue inside {stage}, {wanted}. Their times "
            f"do not show how many it serves at once. By an estimate, {percent(pool.wait_share)} or more "
            "is waiting."
        )
    if pool.inside:
        return (
            f"Calls seem to queue inside {stage}. By an estimate from their times, it serves {limit}; "
            f"the real number may differ. A call waits about {seconds(pool.wait_s)} for its turn, and then "
            f"takes {seconds(pool.service_s)}: about {percent(pool.wait_share)} is waiting."
        )
    text = (
        f"{stage_name(pool.stage, opens=True)} {'runs' if pool.pinned else 'seems to run'} {limit}. "
        f"A call waits {seconds(pool.wait_s)} for its turn, which shows as time in its parent span, and "
        f"then takes {seconds(pool.service_s)}: {percent(pool.wait_share)} is waiting."
    )
    if not pool.pinned:
        text += " Its calls are slower the more there are, so it may serve fewer than that."
    return text
