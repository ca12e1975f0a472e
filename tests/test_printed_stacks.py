"""A stack in the terminal."""

from otel_rl_exporters.format.frames import Frame
from otel_rl_trace.cli.stuck import _print_frames


def test_the_users_frames_are_shown_however_deep_the_libraries_go(capsys):
    library = [Frame("httpx.py", line, "send", user=False) for line in range(20)]
    _print_frames((*library, Frame("job.py", 7, "rollout", user=True), *library[:4]))
    printed = [line.strip() for line in capsys.readouterr().out.splitlines()]
    assert printed[0] == "send (httpx.py:0)"
    assert printed[11:] == [
        "9 library frames, in --json",
        "rollout (job.py:7)",
        "4 library frames, in --json",
    ]
