"""The `--json` keys that release 0.1.0 gave for the commands that need Ray."""

import json

from support import released
from support.common import python


def missing_keys(command, *arguments, env):
    printed = python("-m", "otel_rl_trace", command, *arguments, "--json", env=env).stdout
    answer = json.loads(printed[printed.index("{\n") :])
    return set(released.pinned("keys.json")[command]) - set(released.keys_of(answer))


def test_demo_keeps_its_keys(folder):
    assert not missing_keys(
        "demo", "--steps", 1, "--output-dir", folder, env={"OTEL_RL_TRACE_MIN_FREE_MB": 0}
    )


def test_collect_keeps_its_keys(cluster, folder):
    assert not missing_keys("collect", released.RELEASED / "shards", "-o", folder, env=cluster.env)
