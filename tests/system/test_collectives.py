"""Real gloo ranks, one of which comes late."""

from support.common import ROOT, ends, python, records
from support.programs import environment_python, torchrun


def test_heartbeats_show_who_waits_in_which_collective_and_who_has_not_come(folder):
    launcher, *rest = torchrun(environment_python("torch"), 2)
    done = python(*rest, ROOT / "tests/jobs/gloo_job.py", folder, executable=launcher)
    assert "otel-rl-trace" not in done.stderr
    assert len(ends(folder)) == 2
    beats = [beat["collectives"] for beat in records(folder, "heartbeat") if "collectives" in beat]
    pairs = [group for beat in beats for group in beat if group["group"] == "1" and group["seq"] >= 10]
    assert {tuple(group["ranks"]) for group in pairs} == {(0, 1)}
    states = {
        (
            group["rank"],
            group["seq"],
            *((one["op"], one["seq"], one["end_s"] is None) for one in group["last"]),
        )
        for group in pairs
    }
    over = [("all_reduce", seq, False) for seq in (7, 8, 9, 10)]
    assert (0, 11, *over[1:], ("barrier", 11, True)) in states
    assert (1, 10, *over) in states
    assert {group["rank"] for beat in beats for group in beat if group["size"] == 1} == {0}
