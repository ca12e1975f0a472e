"""`--json` stays small on a large run, says what it left out, and `--full` gives all."""

import json

import pytest

from otel_rl_exporters.format.transcripts import Message, Transcript
from otel_rl_trace.analysis import Run
from otel_rl_trace.analysis.results.finding import Diagnosed, Finding
from otel_rl_trace.cli import main
from otel_rl_trace.cli.shortening import MAX_SHORTENED_BYTES, MAX_WHOLE_BYTES, shortened
from support.runs import restarted_run
from support.scripted import Script


def many_stages(folder, count):
    """One rollout, with a name for each span. Span 700 is the longest, and span 900 fails."""
    script = Script(folder, length_s=count + 1000)
    driver = script.process(until=count + 100, closes=True)
    driver.step(0, 0, count + 100)
    rollout = driver.span("rollout", 0, count + 100, uid=1, step=0)
    for number in range(count):
        start = number + 50 * (number > 700)
        error = {"error": "OSError: full"} if number == 900 else {}
        driver.span(f"call.{number}", start, start + (50 if number == 700 else 0.5), rollout, **error)
    return script.write()


def many_open(folder, count):
    script = Script(folder)
    driver = script.process()
    for uid in range(count):
        driver.span("generate", 1, uid=uid, step=0)
    return script.write()


def many_steps(folder, count):
    """Step 7 and its refit are the slowest."""
    script = Script(folder, length_s=10 * count + 1000)
    driver = script.process(until=10 * count, closes=True)
    for step in range(count):
        at, slow = 10 * step, 2 * (step == 7)
        driver.step(step, at, at + 5 + 2 * slow)
        driver.span("generate", at, at + 3 + slow, uid=step, step=step)
        driver.refit(step, at + 4 + slow, at + 4.5 + 2 * slow, step=step)
    return script.write()


def asked(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    printed = capsys.readouterr()
    return json.loads(printed.out), len(printed.out.encode()), printed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "count", "command", "key", "field", "wanted"),
    [
        (many_stages, 1000, "report {}", "stages", "stage", {"call.700", "call.900"}),
        (many_stages, 1000, "show 1 {}", "spans", "name", {"rollout", "call.700", "call.900", "call.999"}),
        (many_stages, 1000, "compare {} {}", "stages", "stage", set()),
        (many_open, 1000, "stuck {}", "stuck", "rollout", set()),
        (many_steps, 400, "steps {}", "steps", "step", {7, 399}),
        (many_steps, 400, "refit {}", "versions", "version", {"7", "399"}),
        (many_steps, 1500, "whatif {} --faster generate=2", "steps", "step", {1499}),
    ],
)
def test_a_long_answer_keeps_what_matters(capsys, folder, make, count, command, key, field, wanted):
    make(folder, count)
    arguments = [word.format(folder) for word in command.split()]
    short, short_bytes, warning = asked(capsys, *arguments, "--json")
    full, full_bytes, no_warning = asked(capsys, *arguments, "--json", "--full")
    assert short_bytes <= MAX_SHORTENED_BYTES < MAX_WHOLE_BYTES < full_bytes
    assert "--full" in warning and not no_warning
    assert list(short) == ["omitted", *full] and len(full[key]) >= count

    (omitted,) = [each for each in short["omitted"] if each["key"] == key]
    assert len(short[key]) + omitted["count"] == omitted["total"] == len(full[key])
    kept = [row[field] for row in short[key]]
    assert len(kept) >= 10 and wanted <= set(kept)
    assert kept == [row[field] for row in full[key] if row[field] in kept]
    for total in {"counts", "totals", "rollouts", "events", "predicted_s", "step_a_s"} & full.keys():
        assert short[total] == pytest.approx(full[total])
    if "budget" in full:
        assert short["budget"]["parts"] == pytest.approx(full["budget"]["parts"])


@pytest.mark.slow
def test_maps_inside_a_row_are_shortened_and_python_gets_all(capsys, folder):
    short, size, _ = asked(capsys, "steps", many_stages(folder, 2000), "--json")
    (step,) = short["steps"]
    assert size <= MAX_SHORTENED_BYTES and "call.700" in step["path_totals"]
    assert "steps[].path_totals" in {each["key"] for each in short["omitted"]}
    with Run.open(folder) as run:
        assert len(run.report()["stages"]) > 2000


@pytest.mark.slow
def test_the_terminal_lists_the_main_stages_and_says_so(cli, folder):
    printed = cli("report", many_stages(folder, 1000))
    assert "Stages (60 of 1,002; --json --full has all)" in printed
    assert "\ncall.700 " in printed and "\ncall.900 " in printed and len(printed.splitlines()) < 150


def test_a_small_answer_is_whole(capsys, folder):
    answer, size, warning = asked(capsys, "refit", restarted_run(folder), "--json")
    assert (answer, size, warning) == asked(capsys, "refit", folder, "--full")
    assert "omitted" not in answer and not warning


def test_findings_and_their_evidence_are_shortened():
    evidence = {"ranks": list(range(5000)), "stack": list(range(40)), "mixed": [1.0, None] * 100}
    findings = [
        Finding(code="slow", severity="warning", text=str(number), advice="", evidence=evidence)
        for number in range(200)
    ]
    short = shortened(Diagnosed([each.text for each in findings], findings))
    assert len(json.dumps(short, indent=2)) <= MAX_SHORTENED_BYTES
    assert short["findings"] == [each["text"] for each in short["diagnoses"]]
    assert short["findings"][:3] == ["0", "1", "2"]
    assert short["diagnoses"][0]["evidence"]["stack"] == evidence["stack"]
    assert "diagnoses[].evidence.ranks" in {each["key"] for each in short["omitted"]}
    assert len(findings[0].evidence["ranks"]) == 5000


def test_a_long_text_keeps_its_start_and_its_end():
    text = f"Question {'é' * 200_000} Answer"
    short = shortened(Transcript("t:1", "run", None, 0, "worst", [Message("assistant", text)]))
    kept, (omitted,) = short["messages"][0]["text"], short["omitted"]
    assert len(json.dumps(short, indent=2)) <= MAX_SHORTENED_BYTES
    assert kept.startswith("Question") and kept.endswith("Answer")
    assert len(kept.replace(" [...] ", "")) + omitted["count"] == omitted["total"] == len(text)
