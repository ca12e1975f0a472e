import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
XTUNER_FILES = DATA / "xtuner" / "producer_trace"
BIG_UID = 2**127 + 12345


class Status(Enum):
    INIT = "init"
    COMPLETED = "completed"
    ABORTED = "aborted"


@dataclass
class State:
    """Shaped like XTuner's RolloutState."""

    uid: object = 1
    task_name: str | None = "gsm8k"
    status: Status = Status.INIT
    session_uid: object = None
    message_uid: object = None
    extra_fields: dict = field(default_factory=dict)


def lines(folder, prefix="producer_trace_"):
    files = sorted(Path(folder).glob(prefix + "*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def records(folder, kind):
    return [line["otel"]["data"] for line in lines(folder, "rl_trace_") if line["otel"]["kind"] == kind]


def ends(folder):
    """The end line of every span."""
    every = lines(folder) + lines(folder, "rl_trace_")
    return [line for line in every if line["otel"]["kind"] in ("end", "point")]


def name_of(line):
    return line["stage"] if line["otel"]["kind"] == "point" else line["stage"].rpartition(".")[0]


def ancestry(folder, name, uid=None):
    """For each span of this name, the names from its root down to it."""
    by_id = {line["otel"]["span"]: line for line in ends(folder)}

    def path(line):
        parent = line["otel"].get("parent")
        return [*(path(by_id[parent]) if parent else []), name_of(line)]

    return [path(line) for line in by_id.values() if name_of(line) == name and uid in (None, line.get("uid"))]


def python(*arguments, env=None, check=True, executable=sys.executable, **options):
    done = subprocess.run(
        [executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def script(code, *arguments, **options):
    return python("-c", textwrap.dedent(code), *arguments, **options)


def tracing_on(folder, **settings):
    settings = {"enabled": 1, "output_dir": folder, "min_free_mb": 0} | settings
    return {f"OTEL_RL_TRACE_{name.upper()}": str(value) for name, value in settings.items()}


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
