"""The five changes. Each says what it is, and gives each recorded step's time under it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_rl_trace.analysis.errors import InputError
from otel_rl_trace.analysis.graph.pools import most_at_once
from otel_rl_trace.analysis.graph.replay import support
from otel_rl_trace.analysis.graph.replay.recording import RecordedStep, Recording, Stint, Unsupported
from otel_rl_trace.analysis.graph.replay.simulation import Outcome, Rules, simulate
from otel_rl_trace.analysis.graph.replay.tasks import Pool, body_name, by_stage
from otel_rl_trace.analysis.results.phrases import percent, seconds
from otel_rl_trace.analysis.results.whatif import SCOPE_WORDS
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.calls import Occupancy
from otel_rl_trace.analysis.tables.trace_model import TraceModel

_MOST_NAMED = 12


class Replayed(NamedTuple):
    steps: list[Outcome]
    notes: list[str]


@dataclass
class Faster:
    """One stage takes 1/k of its time, with all that is inside it."""

    stage: str
    times: float

    def __post_init__(self) -> None:
        _require_positive("the factor", self.times)

    def __str__(self) -> str:
        if self.times < 1:
            return f"{self.stage} {1 / self.times:.3g} times slower"
        return f"{self.stage} {self.times:g} times faster"

    def replay(self, model: TraceModel, found: Recording) -> Replayed:
        of_rollouts = by_stage(found.graphs)
        of_steps = {stage for step in found.steps for stint in step.stints for stage in stint.stages}
        if self.stage not in of_rollouts and self.stage not in of_steps:
            _explain_absence(model, self.stage, [*of_rollouts, *sorted(of_steps)])
        support.require_turns(found)
        if self.stage in of_rollouts:
            support.require_rollouts(model, found)
            support.require_whole_rollouts(found)
            paces = dict.fromkeys(of_rollouts[self.stage], 1 / self.times)
            return Replayed(_replay(found, Rules(found.pools, paces)), [])
        stints = [[stint for stint in step.stints if self.stage in stint.stages] for step in found.steps]
        own_s = [_alone_s(step, its) for step, its in zip(found.steps, stints, strict=True)]
        if sum(own_s) < (1 - thresholds.NOTABLE_SHARE) * sum(
            stint.end_s - stint.start_s for its in stints for stint in its
        ):
            raise Unsupported(f"{self.stage} runs while rollouts do, and may only be waiting for them")
        saved = 1 - 1 / self.times
        outcomes = [
            Outcome(step.took_s - saved * its_s, 0) for step, its_s in zip(found.steps, own_s, strict=True)
        ]
        return Replayed(outcomes, [])


@dataclass
class TimeLimit:
    """Each rollout is cut off so long after it began."""

    limit_s: float

    def __post_init__(self) -> None:
        _require_positive("the time limit", self.limit_s)

    def __str__(self) -> str:
        return f"rollouts cut off at {seconds(self.limit_s)}"

    def replay(self, model: TraceModel, found: Recording) -> Replayed:
        support.require_turns(found)
        support.require_rollouts(model, found)
        support.require_own_ends(found)
        support.require_whole_rollouts(found, self.limit_s)
        support.require_known_slots(found)
        note = "The limit counts from a rollout's first span, and the stages that it has left do not run."
        return Replayed(_replay(found, Rules(found.pools, time_limit_s=self.limit_s)), [note])


@dataclass
class DropSlowest:
    """A step goes on once all but this share of its rollouts are done."""

    share: float

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise InputError(
                f"the share to drop must be between 0 and 1, such as 0.05 or 5%, not {self.share:g}"
            )

    def __str__(self) -> str:
        return f"the slowest {100 * self.share:g}% of each step's rollouts dropped"

    def replay(self, model: TraceModel, found: Recording) -> Replayed:
        support.require_turns(found)
        support.require_rollouts(model, found)
        support.require_own_ends(found)
        note = "Training is taken to last as long on fewer rollouts. Dropping long ones biases the policy."
        return Replayed(_replay(found, Rules(found.pools, dropped_share=self.share)), [note])


@dataclass
class Concurrency:
    """So many calls of a stage run at once. By default it is the one with a limit, or else the rollout."""

    slots: int
    stage: str | None = None
    scope: str = field(default="all", init=False)

    def __post_init__(self) -> None:
        _require_positive("the limit", self.slots)

    def __str__(self) -> str:
        return f"{self.stage or 'rollouts'} limited to {self.slots:,} at once{SCOPE_WORDS[self.scope]}"

    def replay(self, model: TraceModel, found: Recording) -> Replayed:
        support.require_turns(found)
        support.require_rollouts(model, found)
        support.require_own_ends(found)
        support.require_whole_rollouts(found)
        support.require_steady_speed(found)
        support.require_known_slots(found)
        stage = self._stage(model, found)
        tasks = by_stage(found.graphs)[stage]
        # A new limit on a stage that workers serve is each one's, as an engine's slots are.
        is_served = self.stage is not None and len({task.rank for task in tasks}) > 1
        pool = found.pools.get(stage, Pool(stage, self.slots, "worker" if is_served else "all"))
        self.stage = stage
        self.scope = pool.scope
        most = most_at_once(tasks, pool.scope)
        notes = []
        if pool.is_measured:
            notes.append(
                "The recorded limit is the engine's own. Each call is taken to be as fast as before."
            )
        elif pool.inside:
            notes.append("The recorded limit is an estimate. Each call is taken to be as fast as before.")
        elif stage in found.pools and self.slots > most:
            notes.append(
                f"The trace has at most {most:,} at once. Each call is taken to be as fast with more."
            )
        elif self.slots >= most and any(len(graph.barriers) > 1 for graph in found.graphs):
            raise Unsupported(
                "its rollouts go on in batches, and no limit on them is seen that could be raised"
            )
        elif self.slots >= most:
            notes.append(f"No more than {most:,} ever ran at once, and none waited for a slot.")
        pools = found.pools | {stage: pool._replace(slots=self.slots)}
        return Replayed(_replay(found, Rules(pools)), notes)

    def _stage(self, model: TraceModel, found: Recording) -> str:
        stages = by_stage(found.graphs)
        if self.stage is not None:
            if self.stage not in stages:
                _explain_absence(model, self.stage, list(stages))
            return body_name(self.stage) if body_name(self.stage) in found.pools else self.stage
        if len(found.pools) > 1:
            seen = ", ".join(f"{pool.stage}={pool.slots}" for pool in found.pools.values())
            raise InputError(
                f"the trace has several limits ({seen}); say which to change, as STAGE={self.slots}"
            )
        if found.pools:
            return next(iter(found.pools))
        outermost: Counter[str] = Counter()
        for stage, tasks in stages.items():
            own = [task for task in tasks if not task.is_shared and all(up.is_shared for up in task.parents)]
            outermost[stage] += round(1e6 * sum(task.end_s - task.start_s for task in own))
        return outermost.most_common(1)[0][0]


@dataclass
class Overlap:
    """A step trains while the next one's rollouts run. All else still takes its turn."""

    def __str__(self) -> str:
        return "training overlapped with the next step's rollouts"

    def replay(self, model: TraceModel, found: Recording) -> Replayed:
        support.require_turns(found)
        if not found.graphs:
            raise Unsupported("its steps have no rollouts")
        training = [
            [each for each in step.stints if each.part in ("training", "other_ranks")] for step in found.steps
        ]
        training_s = [_alone_s(step, stints) for step, stints in zip(found.steps, training, strict=True)]
        if not any(training_s):
            raise Unsupported('no span in its steps is known to be training; give one role="training"')
        if any(_between_rounds(step, stints) for step, stints in zip(found.steps, training, strict=True)):
            raise Unsupported("its steps train and generate several times each")
        # In a long run every step has a next, so the last is given the first.
        following = found.steps[1:] + found.steps[:1]
        outcomes = [
            Outcome(step.took_s - step.rollouts_s - its_s + max(its_s, next_step.rollouts_s), 0)
            for step, its_s, next_step in zip(found.steps, training_s, following, strict=True)
        ]
        return Replayed(
            outcomes, ["This needs separate GPUs for training, and makes rollouts one step staler."]
        )


Change = Faster | TimeLimit | DropSlowest | Concurrency | Overlap


def _replay(found: Recording, rules: Rules) -> list[Outcome]:
    """Each step's time. A replay with nothing changed must come out as the recording did."""
    outcomes = []
    error_s = 0.0
    for step in found.steps:
        if step.graph is None:
            outcomes.append(Outcome(step.took_s, 0))
            continue
        unchanged_s = simulate(step.graph, Rules(found.pools)).took_s
        changed = simulate(step.graph, rules)
        if math.isinf(changed.took_s + unchanged_s):
            raise Unsupported("its rollouts wait for one another while they hold their slots")
        error_s += unchanged_s - step.rollouts_s
        outcomes.append(Outcome(step.took_s - step.rollouts_s + changed.took_s, changed.cut_off))
    error = abs(error_s) / sum(step.took_s for step in found.steps)
    if error > thresholds.SLACK_SHARE:
        raise Unsupported(f"a replay with nothing changed is already {percent(error)} off the recorded time")
    # What is left of the error is taken out in proportion.
    rollouts_s = sum(step.rollouts_s for step in found.steps)
    correction = rollouts_s / (rollouts_s + error_s) if rollouts_s else 1
    return [
        outcome._replace(took_s=rest_s + correction * (outcome.took_s - rest_s))
        for outcome, rest_s in zip(
            outcomes, (step.took_s - step.rollouts_s for step in found.steps), strict=True
        )
    ]


def _alone_s(step: RecordedStep, stints: list[Stint]) -> float:
    """Their time, less that during which a rollout ran."""
    load = Occupancy(step.graph.leaves) if step.graph else None
    lengths = [(stint, stint.end_s - stint.start_s) for stint in stints]
    if load is None:
        return sum(length_s for _, length_s in lengths)
    return sum(max(length_s - load.call_s(stint.start_s, stint.end_s), 0) for stint, length_s in lengths)


def _between_rounds(step: RecordedStep, stints: list[Stint]) -> bool:
    graph = step.graph
    stints = [stint for stint in stints if stint.part == "training"]
    return graph is not None and any(
        graph.start_s < stint.start_s and stint.end_s < graph.end_s for stint in stints
    )


def _require_positive(what: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{what} must be a number above 0, not {value:g}")


def _explain_absence(model: TraceModel, stage: str, stages: list[str]) -> None:
    if model.db.value("SELECT 1 FROM selected_events WHERE name = $stage LIMIT 1", stage=stage):
        raise Unsupported(f"{stage} is only a wait, or is not among what the replayed steps waited for")
    known = [name for name in stages if not name.startswith(("(", body_name("")))]
    raise InputError(f"there is no stage {stage!r}; the steps have {', '.join(known[:_MOST_NAMED])}")
