"""Every command in the skill file runs, and the keys that it names are in the answers."""

import re
import shlex

import pytest

from support.learning import Learning


@pytest.mark.slow
def test_each_command_answers_and_each_key_is_there(cli, folder, monkeypatch):
    script = Learning(steps=4, groups=2).write(folder)
    script.processes[-1].refit(1, 9, 10, step=0)
    script.processes[0].span("tool", 1, 2, uid=1, task="math", step=0, error="OSError: full")
    monkeypatch.chdir(script.write().parent)
    text = cli("skill")
    commands = [shlex.split(line)[1:] for line in re.findall(r"^otel-rl-trace .*", text, re.MULTILINE)]
    answers = {tuple(command): cli(*command) for command in commands}
    assert len(answers) == 10 and all(answers.values())
    report = answers["report", "traces", "--json"]
    assert {"checked", "not_checked"} <= report.keys() and report["budget"]["parts"]
    assert {"code", "severity", "text", "advice", "culprits", "seconds"} <= report["diagnoses"][0].keys()
