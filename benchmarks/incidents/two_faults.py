"""Two of the other incidents at once, in processes of one run that share nothing. Both must be named."""

import json
import time

from . import crash_faults, process_faults, rank_faults, rollout_faults, wait_faults
from .incident import Scene, fault, names_the_culprit, warnings_in
from .jobs import forking


class Part(Scene):
    """One of the two jobs. Its rollouts have a task of their own, but its stages and steps may not."""

    def __init__(self, scene, incident, number):
        super().__init__(incident.name, scene.seed, scene.folder)
        self.truth_file = self.folder / f"truth-{number}.json"
        self.task_suffix = f"-{number}"

    def trace(self, **settings):
        """Tracing is on already."""


def names_both(answer, truths):
    found = warnings_in(answer)
    for truth in truths["parts"]:
        problems = [names_the_culprit({"diagnoses": [each]}, truth) for each in found]
        if all(problems):
            return " ".join(problems) or "no warning"
    if len(found) != 2:
        return f"{len(found)} warnings: {[each['text'] for each in found]}"
    return None


def both(first, second, **options):
    def job(scene):
        scene.trace()
        parts = [Part(scene, incident, number) for number, incident in enumerate((first, second))]
        for incident, part in zip((first, second), parts, strict=True):
            forking.Process(target=incident.job, args=(part,)).start()
        while not all(part.truth_file.exists() for part in parts):
            time.sleep(0.1)
        scene.planted(parts=[json.loads(part.truth_file.read_text()) for part in parts])
        scene.hold()

    job.__name__ = f"{first.job.__name__}+{second.job.__name__}"
    return fault(names_both, ripe_s=8, **options)(job)


hang_and_pool = both(rollout_faults.hung_tool, rollout_faults.pool_held, quick=True)
death_and_lock = both(process_faults.worker_grows_and_is_killed, rollout_faults.lock_held_inside_a_stage)
idle_death_and_hang = both(process_faults.idle_worker_killed, rollout_faults.hung_between_stages)
freeze_and_retries = both(process_faults.frozen_verifier, rollout_faults.retry_loop)
loop_and_hang = both(rollout_faults.loop_blocked_for_good, process_faults.hung_in_a_worker)
rank_and_agent = both(rank_faults.left_early, rollout_faults.endless_agent)
refit_and_hang = both(rank_faults.failed_receiver, rollout_faults.hung_reward_in_a_thread)
rank_and_leak = both(rank_faults.hung_in_its_loader, rollout_faults.slots_never_given_back)
group_and_slot = both(
    rollout_faults.group_waits_for_one_that_failed, rollout_faults.slot_held_in_untraced_code
)
producer_and_hang = both(process_faults.producer_thread_crashes, rollout_faults.hung_tool_with_no_steps)
batch_and_update = both(rollout_faults.hung_reward_in_a_batch, rollout_faults.hung_update_with_episodes_open)
upload_and_hang = both(rollout_faults.phase_retried_for_ever, rollout_faults.hung_tool)
crash_and_hang = both(crash_faults.engine_raises_outside_any_span, rollout_faults.hung_tool)
thread_and_server = both(crash_faults.feeder_thread_dies_outside_any_span, wait_faults.stopped_server)
locks_and_leak = both(wait_faults.locks_taken_in_opposite_orders, wait_faults.slots_lost_to_an_error)
child_and_rank = both(wait_faults.child_fills_its_pipe, rank_faults.left_early)
exit_and_retries = both(crash_faults.thread_holds_the_exit, rollout_faults.retry_loop)
