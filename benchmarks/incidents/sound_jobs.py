"""Jobs with nothing to fix, that look as if they had. `report` must warn of nothing and blame no worker."""

import random

from .incident import healthy, raises_no_alarm
from .training_job import new_plan, play


def blames_nobody(answer, truth):
    for found in answer["diagnoses"]:
        if any(culprit.keys() & {"rank", "host", "pid"} for culprit in found["culprits"]):
            return f"{found['code']} blames {found['culprits']}: {found['text']}"
    return raises_no_alarm(answer, truth)


def sound(quick=False):
    return healthy(blames_nobody, command="report", live=False, quick=quick)


@sound(quick=True)
def prompts_of_unlike_lengths(scene):
    """Each engine gets whole groups, so a few long prompts make it look slow."""
    play(
        scene,
        new_plan(scene, engines=6, groups=6, group_size=8, tokens=40, prompt_spread=0.9, counts_tokens=False),
    )


@sound()
def heavy_tailed_turns(scene):
    play(scene, new_plan(scene, engines=scene.random.choice([0, 4]), turns=3, tokens=40, spread=1.0))


@sound()
def long_task_on_its_own_engine(scene):
    plan = new_plan(scene, engines=3, groups=9, tokens=30, counts_tokens=scene.random.random() < 0.5)
    plan.task_lengths = {plan.tasks[0]: 10}
    play(scene, plan)


@sound()
def lengths_all_alike(scene):
    """Calls end together and in order, as they would in a queue."""
    play(scene, new_plan(scene, engines=0, turns=4, tokens=50, spread=0, tool_s=0.05, counts_tokens=False))


@sound()
def slow_first_step_and_validation(scene):
    plan = new_plan(scene, steps=12, groups=4, tokens=40, validates_every=4, task_lengths={"held_out": 4})
    plan.update_time_at = lambda step: 10 if step == 0 else 1
    plan.lengths_at = lambda step: 3 if step == 0 else 1
    play(scene, plan)


@sound()
def uneven_requests_with_room_to_spare(scene):
    plan = new_plan(scene, tokens=60)
    plan.turns_of = lambda number: 5 if number // plan.group_size % plan.engines == 0 else 1
    play(scene, plan)


@sound()
def some_errors_and_some_waste(scene):
    plan = new_plan(scene, engines=0, steps=10, tokens=40, error_rate_at=lambda step: 0.05)
    plan.statuses = {plan.tasks[0]: ("truncated", 0.1), plan.tasks[1]: ("aborted", 0.1)}
    play(scene, plan)


@sound()
def refits_jitter_after_a_cold_start(scene):
    def took_s(version, engine, stage):
        chance = random.Random(f"{scene.seed} {version} {engine} {stage}")
        return (0.5 if version == 1 else 0.03) * chance.lognormvariate(0, 0.25)

    play(scene, new_plan(scene, engines=6, steps=10, groups=6, group_size=2, tokens=100, refit_s=took_s))
