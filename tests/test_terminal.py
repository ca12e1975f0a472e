"""What the commands print for people: wrapped prose, legends, and rollouts by names that `show` takes."""

import re

import pytest

from otel_rl_trace.cli.output import say
from otel_rl_trace.cli.wrapping import wrap
from support.runs import restarted_run
from support.scripted import Script, grpo_step

pytestmark = pytest.mark.slow


@pytest.fixture
def hung(folder):
    """Rollout 30005 hangs in a tool, and two of its group wait for it."""
    script = Script(folder)
    driver, worker = script.process(), script.process("Engine")
    for step in range(3):
        driver.step(step, 20 * step, 20 * step + 15)
        grpo_step(driver, worker, step, 20 * step)
    driver.step(3, 60)
    grpo_step(driver, worker, 3, 60, size=3, special=lambda _, around: driver.span("tool", 61, None, around))
    return script.write()


@pytest.mark.parametrize(
    ("columns", "width"), [(None, 100), ("60", 60), ("wide", 100), ("0", 100), ("3", 40)]
)
def test_piped_prose_is_wrapped_and_loses_no_word(cli, hung, monkeypatch, columns, width):
    def words(text):
        return re.sub(r"[\d.]+", "", text).split()

    whole = cli("stuck", hung)
    monkeypatch.delenv("COLUMNS") if columns is None else monkeypatch.setenv("COLUMNS", columns)
    wrapped = cli("stuck", hung)
    assert max(map(len, wrapped.splitlines())) <= width < max(map(len, whole.splitlines()))
    assert words(wrapped) == words(whole)


def test_tables_and_json_are_not_wrapped(cli, folder, monkeypatch):
    restarted_run(folder)
    monkeypatch.setenv("COLUMNS", "40")
    assert re.search(r"^step +took +rollouts .* straggler$", cli("steps", folder), re.MULTILINE)
    assert max(map(len, cli("steps", folder, "--json")["findings"])) > 40


@pytest.mark.parametrize(
    "piece",
    [
        "`py-spy dump --pid 41`",
        "https://example.org/a-long/address?with=a-query-that-is-longer-than-a-line",
        "/data/my runs/traces",
        "verify (reward.py:17)",
        "1.10 s",
        "node7, pid 41",
        "--max-live-traces 0",
        "--json --full",
    ],
)
def test_what_one_would_copy_stays_on_one_line(piece):
    for words_before in range(30):
        lines = wrap(f"* {'a ' * words_before}{piece} and so on", 40, keep=["/data/my runs/traces"])
        assert any(piece in line for line in lines)
        assert all(re.match(r"  \S", line) for line in lines[1:])


def test_each_line_in_a_jobs_log_has_our_prefix(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    say("word " * 30 + "end", prefix="otel-rl-trace: ")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 3 and all(line.startswith("otel-rl-trace: ") and len(line) <= 50 for line in lines)


@pytest.mark.parametrize(
    ("command", "terms"),
    [
        ("report", ["p95", "self", "open", "the tail", "untraced", ".:-=+*#"]),
        ("steps", ["most exposed", "exposed", "on the path", "slowest 5%", "straggler", "added"]),
        ("refit", ["start", "attributed", "GB/s"]),
    ],
)
def test_terms_and_symbols_have_a_legend(cli, folder, command, terms):
    printed = cli(command, restarted_run(folder))
    assert [term for term in terms if f"\n  {term}: " not in printed] == []


def test_a_rollout_with_no_task_is_shown_by_its_uid(cli, folder):
    script = Script(folder)
    driver = script.process()
    driver.step(0, 0, 10)
    driver.span("generate", 0, 9, uid="5-0", task="unknown", step=0)
    driver.span("generate", 0, 1, uid="5-1", task="unknown", step=0, error="OSError: full")
    script.write()
    for command, uid in ((["steps"], "5-0"), (["report"], "5-1"), (["show", "5-0"], "5-0")):
        printed = cli(*command, folder)
        assert uid in printed and "unknown:" not in printed
    assert cli("show", "5-0", folder, "--json")["rollout"] == "unknown:5-0"


@pytest.mark.parametrize("uid", [30005, 30003])
def test_show_gives_the_diagnosis_of_a_rollout_that_hangs_or_waits_for_one(cli, hung, uid):
    (finding,) = cli("stuck", hung, "--json")["diagnoses"]
    assert finding["advice"] in cli("show", uid, hung)
    assert finding["advice"] not in cli("show", 30000, hung)


def test_doctor_lists_each_framework_once(cli):
    names = [row["framework"] for row in cli("doctor", "--local", "--json", code=1)["frameworks"]]
    assert "xtuner" in names and len(names) == len(set(names))
