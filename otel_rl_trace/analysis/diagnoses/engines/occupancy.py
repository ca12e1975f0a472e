"""An engine that has less to do than the job could give it, or more than the job still wants."""

from collections.abc import Iterator
from itertools import pairwise

from otel_rl_trace.analysis.diagnoses.engines.wording import and_others, culprits_of
from otel_rl_trace.analysis.diagnoses.hangs.wording import capitalised
from otel_rl_trace.analysis.results.finding import MOST_NAMED, Culprit, Finding
from otel_rl_trace.analysis.results.phrases import count_of, joined, percent, stage_name
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy, Stretch, wall_s
from otel_rl_trace.analysis.tables.engines import Engine, engines, has_moved
from otel_rl_trace.analysis.tables.trace_model import TraceModel


def idle_engines(model: TraceModel) -> Iterator[Finding]:
    """An engine with no request while rollouts are elsewhere."""
    sampled = [each for each in engines(model) if len(each.readings) >= thresholds.MIN_SAMPLES]
    if not sampled:
        return
    stretches = model.db.fetch(
        Stretch,
        "SELECT start_s, end_s FROM selected_spans WHERE rollout NOT NULL AND parent IS NULL AND end_s NOT "
        "NULL",
    )
    rollouts = Occupancy(stretches)
    found = []
    for engine in sampled:
        during = [each for each in engine.readings if rollouts.at(each.at_s)]
        idle = [at_s for at_s, sample in during if not (sample.running or sample.waiting or sample.asleep)]
        if len(idle) >= max(thresholds.MIN_SAMPLES, len(during) / 2):
            found.append((engine, idle, len(during)))
    if not found:
        return
    engine, idle, moments = max(found, key=lambda each: len(each[1]) / each[2])
    stage = model.db.value(
        """SELECT name FROM selected_spans, (SELECT unnest($moments) AS moment_s)
        WHERE rollout NOT NULL AND moment_s BETWEEN start_s AND end_s
            AND span NOT IN (SELECT parent FROM selected_spans WHERE parent NOT NULL)
        GROUP BY name ORDER BY count(*) DESC, name LIMIT 1""",
        moments=idle[:: max(len(idle) // thresholds.EXAMPLES, 1)],
    )
    if stage is None or any(call.stage == stage for each in engines(model) for call in each.calls):
        return
    its = [engine, *(other for other, *_ in found if other is not engine)]
    yield Finding(
        code="engine_idle",
        severity="info",
        text=joined(
            " ",
            f"{capitalised(engine.name)} had no request for {percent(len(idle) / moments)} of the time that "
            f"rollouts were under way, while they were in {stage_name(stage)}.",
            and_others(its),
        ),
        advice="Keep more rollouts in flight.",
        evidence={"idle_share": len(idle) / moments},
        culprits=[Culprit(engine=each.address) for each in its[:MOST_NAMED]],
    )


def abandoned_requests(model: TraceModel) -> Iterator[Finding]:
    """An engine that has more requests than the job has calls, since callers gave up."""
    for engine in engines(model):
        given_up = [call for call in engine.calls if call.outcome in ("error", "cancelled", "closed")]
        if len(given_up) < thresholds.MIN_ORPHANS or not engine.readings:
            continue
        excess = _beyond_its_callers(model, engine)
        first_s = min(call.end_s for call in given_up)
        if any(count > 0 for at_s, _, count in excess if at_s < first_s):
            continue  # it has other clients
        orphans = [
            (length_s, count)
            for at_s, length_s, count in excess
            if 0 < count <= sum(call.end_s < at_s for call in given_up)
        ]
        wasted_s = sum(length_s * count for length_s, count in orphans)
        wanted_s = sum(call.end_s - call.start_s for call in engine.calls)
        if len(orphans) >= thresholds.MIN_RUN_LENGTH and wasted_s >= thresholds.NOTABLE_SHARE * wanted_s:
            share = wasted_s / (wasted_s + wanted_s)
            yield Finding(
                code="orphaned_calls",
                severity="warning",
                text=f"{capitalised(engine.name)} goes on decoding for callers that have gone: after "
                f"{count_of(len(given_up), 'call')} failed or were cancelled, it had up to "
                f"{count_of(round(max(count for _, count in orphans)), 'request')} more than the job. "
                f"That is {percent(share)} of its load.",
                advice="Abort a request when its caller gives up: close the connection, through any proxy "
                "too.",
                seconds=share * wall_s(model),
                evidence={"calls": len(given_up), "share": share},
                culprits=culprits_of([engine]),
                since_s=first_s,
            )


def _beyond_its_callers(model: TraceModel, engine: Engine) -> list[tuple[float, float, float]]:
    """For each reading at which it was computing: its time, its length, and its requests less ours."""
    still_open = model.db.fetch(
        Stretch,
        "SELECT start_s, 9e9::DOUBLE AS end_s FROM selected_spans WHERE end_s IS NULL AND role_of(name, "
        "attrs) = 'generation'",
    )
    # It takes a moment to hear that a caller has gone.
    ended = [
        Stretch(call.start_s, call.end_s + thresholds.NOTICEABLE_S * (call.outcome != "ok"))
        for call in engine.calls
    ]
    ours = Occupancy([*ended, *still_open])
    each = max(call.sequences for call in engine.calls)
    found = []
    for old, new in pairwise(engine.readings):
        if has_moved(old.sample, new.sample):
            sent = max(ours.at(new.at_s - share * (new.at_s - old.at_s)) for share in (0, 0.1, 0.5))
            found.append(
                (
                    new.at_s,
                    new.at_s - old.at_s,
                    (new.sample.running or 0) + (new.sample.waiting or 0) - each * sent,
                )
            )
    return found
