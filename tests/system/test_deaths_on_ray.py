"""What Ray knows of a failure reaches the files."""

import json

from support.common import records


def test_rays_reason_for_a_death_and_a_remote_errors_line_are_kept(cluster, folder):
    printed = cluster.run("dying_actor.py", folder).stdout.splitlines()
    known = json.loads(next(line for line in printed if line.startswith('{"lives"')))
    (dead,) = [life for life in known["lives"] if life["death_reason"]]
    assert (dead["life"], dead["certain"], len(records(folder, "death"))) == ("reported", True, 1)
    assert "Ray says: The actor is dead because its worker process has died" in dead["evidence"]
    assert "OOM killer" not in dead["evidence"]
    assert (known["raised"]["function"], known["raised"]["user"]) == ("refuse", True)
