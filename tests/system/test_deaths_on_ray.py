"""What Ray knows of a failure reaches the files."""

import json

from otel_rl_trace.integrations.ray.deaths import deaths_in
from support.common import records


def test_a_deaths_reason_a_remote_errors_line_and_an_async_actors_stack_are_kept(cluster, folder):
    printed = cluster.run("dying_actor.py", folder).stdout.splitlines()
    known = json.loads(next(line for line in printed if line.startswith('{"lives"')))
    (dead,) = [life for life in known["lives"] if life["death_reason"]]
    assert (dead["life"], dead["certain"], len(records(folder, "death"))) == ("reported", True, 1)
    assert "Ray says: The actor is dead because its worker process has died" in dead["evidence"]
    assert "OOM killer" not in dead["evidence"]
    assert (known["raised"]["function"], known["raised"]["user"]) == ("refuse", True)
    assert known["waits"]["function"] == "act"


def test_only_the_worker_that_ray_killed_for_memory_is_dead():
    cause = "1 worker(s) were killed due to the node running low on memory. Memory on the node was 63GB used"
    message = (
        f"{cause}\nConsidered workers: [\n"
        "Selected to kill: (Task: task name=f, pid=7, actual memory used=61GB, worker ID=aa)\n"
        "(Task: task name=g, pid=8, actual memory used=1GB, worker ID=bb)\n]"
    )
    assert deaths_in(message) == [{"worker_id": "aa", "reason": cause}]
