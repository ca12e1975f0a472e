"""What release 0.1.0 answered, and its documented ways in, stay. Keys may be added, and nothing else."""

import importlib.util
import os
import pkgutil
import time
from importlib.metadata import entry_points

import pytest

import otel_rl_trace as rl
from support import released
from support.common import XTUNER_FILES, free_port

IMPORT_PATHS = [
    "otel_rl_exporters:JsonlSpanExporter",
    "otel_rl_exporters:JsonlSpanProcessor",
    "otel_rl_trace.analysis:Run",
    "otel_rl_trace.cli:main",
    "otel_rl_trace.cluster",
    "otel_rl_trace.demo",
    "otel_rl_trace.integrations.ray.train:TraceCallback",
    "otel_rl_trace.integrations.ray.tune:TraceCallback",
    "otel_rl_trace.refit",
    "otel_rl_trace.testing:capture",
    "otel_rl_trace.tracing",
    "otel_rl_trace.viewer:start_trace_viewer",
    "otel_rl_trace_startup",
]
ENTRY_POINTS = [
    ("console_scripts", "otel-rl-trace"),
    ("opentelemetry_traces_exporter", "rl_jsonl"),
    ("opentelemetry_instrumentor", "otel_rl_trace"),
    ("verl.plugins", "otel_rl_trace"),
]
# Each variable, its setting, and a value that is not the default.
VARIABLES = {
    "OTEL_RL_TRACE_ENABLED": ("enabled", "1"),
    "OTEL_RL_TRACE_OUTPUT_DIR": ("output_dir", "{folder}"),
    "OTEL_RL_TRACE_MAX_EVENTS": ("max_events", "7"),
    "OTEL_RL_TRACE_MAX_EVENTS_PER_TRACE": ("max_events_per_trace", "7"),
    "OTEL_RL_TRACE_VIEWER_ENABLED": ("viewer_enabled", "0"),
    "OTEL_RL_TRACE_VIEWER_HOST": ("viewer_host", "localhost"),
    "OTEL_RL_TRACE_VIEWER_PORT": ("viewer_port", "7"),
    "OTEL_RL_TRACE_VIEWER_REFRESH_INTERVAL_S": ("viewer_refresh_interval_s", "7"),
    "OTEL_RL_TRACE_VIEWER_SCOPE": ("viewer_scope", "all"),
    "OTEL_RL_TRACE_VIEWER_TRACE_URL": ("viewer_trace_url", "http://127.0.0.1:1"),
    "OTEL_RL_TRACE_RUN_ID": ("run_id", "r"),
    "OTEL_RL_TRACE_LAUNCH_ID": ("launch_id", "l"),
    "OTEL_RL_TRACE_SERVICE_NAME": ("service_name", "s"),
    "OTEL_RL_TRACE_WRITE_MODE": ("write_mode", "direct"),
    "OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S": ("heartbeat_interval_s", "7"),
    "OTEL_RL_TRACE_MIN_FREE_MB": ("min_free_mb", "7"),
    "OTEL_RL_TRACE_MAX_DISK_MB": ("max_disk_mb", "700"),
    "OTEL_RL_TRACE_OTLP_ENABLED": ("otlp_enabled", "0"),
    "OTEL_RL_TRACE_OTLP_ENDPOINT": ("otlp_endpoint", "{endpoint}"),
    "OTEL_RL_TRACE_OTLP_PROTOCOL": ("otlp_protocol", "grpc"),
    "OTEL_RL_TRACE_OTLP_HEADERS": ("otlp_headers", "a=b"),
    "OTEL_RL_TRACE_OTLP_SAMPLE_RATIO": ("otlp_sample_ratio", "0.5"),
    "OTEL_RL_TRACE_FORWARD_OTLP_HEADERS": ("forward_otlp_headers", "1"),
    "OTEL_RL_TRACE_FORWARD_TO_GLOBAL_PROVIDER": ("forward_to_global_provider", "1"),
    "OTEL_RL_TRACE_NVTX": ("nvtx", "1"),
    "OTEL_RL_TRACE_PROPAGATE_RAY": ("propagate_ray", "0"),
    "OTEL_RL_TRACE_PROPAGATE_THREADS": ("propagate_threads", "0"),
    "OTEL_RL_TRACE_FUNCTIONS": ("functions", "colorsys:rgb_to_hls=a"),
    "OTEL_RL_TRACE_FUNCTIONS_FILE": ("functions_file", "{folder}/functions.toml"),
    "OTEL_RL_TRACE_CONFIGURE_WORKERS": ("configure_workers", "1"),
    "XTUNER_TRACE_ENABLED": ("enabled", "1"),
    "XTUNER_TRACE_OUTPUT_DIR": ("output_dir", "{folder}"),
    "XTUNER_TRACE_MAX_EVENTS": ("max_events", "7"),
    "XTUNER_TRACE_MAX_EVENTS_PER_TRACE": ("max_events_per_trace", "7"),
}


OF_THE_BUDGET = ("Weight syncs held the run up", "No span accounts for")
REWORDED = {
    "The commonest error": "The most common error",
    "group takes": 'The stage "group" takes',
    "529 ms exposed": "they waited 529 ms for it",
}


def only_released(now, before):
    """`now` without the keys that `before` lacks, ready to be compared with it."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: only_released(now[key], before[key]) for key in before if key in now}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(only_released, now, before))
    if isinstance(now, float) and now == pytest.approx(before, abs=1e-6, rel=0):
        return before  # sums are made in parallel, so their last digits vary
    return now


def correct_the_killed_job(question, answer):
    """The job was killed weeks before it is asked about. The release said that two processes lived."""
    unheard = (
        "No heartbeat for 481.1 h; the files cannot tell a dead process from one that is frozen "
        "holding the GIL or cannot write."
    )
    hung = f"It was overdue before the whole job stopped. {unheard}"
    if question in ("show a lost one", "show an open one"):
        for each in answer["attempts"] + answer["spans"]:
            each["outcome"] = each["outcome"].replace("open", "lost")
        answer["state"] = "lost"
    if question.startswith(("report", "stuck")):
        answer["run"]["description"] += " `otel-rl-trace stuck` on one of its hosts would tell which."
    if question in ("report", "stuck", "stuck, failing"):
        answer["findings"][:2] = [
            "The process (gpu-1, pid 10695) may be dead: no heartbeat for 3.92 s; the files cannot tell a "
            "dead process from one that is frozen holding the GIL or cannot write. "
            "Rollout math:201 was in engine.generate.",
            "Rollout math:202 was stuck in engine.generate: 3.84 s (usually 27 ms), on gpu-0, pid 10694. "
            + hung,
        ]
    if question == "report":
        answer["findings"][3] = answer["findings"][3].replace("1 lost", "3 lost")
        answer["totals"] |= {"running": 0, "lost": 3}
    if question.startswith("stuck"):
        answer["counts"]["lost"] = 3
        _, slow, waiting = answer["stuck"]
        for row in (slow, waiting):
            row |= {"lost": True, "life": "silent", "certain": False}
            row["unheard_s"] += answer["run"]["silence_s"]
        slow |= {"verdict": "process dead", "evidence": hung}
        # The release also took a group that failed early for a usual one.
        waiting |= {"usual_s": 0.24057, "times_usual": waiting["age_s"] / 0.24057}


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("released")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")  # a note gives the time of a pause
        time.tzset()
        answers = released.command_answers(scratch)
    time.tzset()
    return scratch, answers


def correct_the_statistics(question, before, now):
    """The release let spans that failed or were aborted into usual times, and judged workers by the call."""
    if question in ("report", "report of a step"):
        added = [
            text for text in now["findings"] if text.startswith(OF_THE_BUDGET) or "slower on rank 1" in text
        ]
        kept = [text for text in before["findings"] if "slower on rank 1" not in text]
        assert len(added) == 3 and added[0].endswith("than on the others, per token.")
        before["findings"] = kept + added
    if question == "report":
        before["stages"][0]["p50_s"] = 0.24057
        before["stages"][1]["p95_s"] = 0.07897
        before["stages"][4] |= {"p50_s": 0.004494, "p95_s": 0.004645}
    if question == "report of a step":
        before["stages"][1] |= {"p50_s": 0.032695, "p95_s": 0.077644}
    if question == "compare":  # it now opens with the step time, and a step's own time lacks its rollouts
        assert now["findings"][0].startswith("A step went from 517 ms to 612 ms")
        before["findings"].insert(0, now["findings"][0])
        step = before["stages"].pop(5)
        own = {"self_a_s": 0.254465, "self_b_s": 0.248412, "ratio": 0.976213, "difference_s": -0.006053}
        before["stages"].insert(6, step | own)
        before["stages"][3] |= {
            "ratio": 0.918756,
            "difference_s": -4.81e-05,
            "p50_a_s": 0.078088,
            "p95_a_s": 0.0791908,
            "self_a_s": 0.000592,
            "p50_b_s": 0.032695,
            "p95_b_s": 0.0776438,
            "self_b_s": 0.0005439,
        }
        before["stages"][4] |= {
            "ratio": 1.0011348,
            "difference_s": 4.9e-06,
            "p50_a_s": 0.004624,
            "p95_a_s": 0.0046552,
            "self_a_s": 0.0043474,
        }


@pytest.mark.parametrize("question", released.QUESTIONS)
@pytest.mark.slow
def test_the_releases_traces_get_the_releases_answers_and_exit_codes(asked, question):
    before = released.pinned("answers.json")[question]
    correct_the_killed_job(question, before["json"])
    if question.startswith(("report", "steps")):
        for old, new in REWORDED.items():
            before["json"]["findings"] = [text.replace(old, new) for text in before["json"]["findings"]]
    if question == "steps":  # the release left the open step out, and found no slowest 5% in few rollouts
        findings = asked[1][question]["json"]["findings"]
        (slowest,) = [text for text in findings if "The slowest step, 2, has been open for 3.88 s" in text]
        before["json"]["findings"][1] = slowest
        before["json"]["findings"] += [text for text in findings if text.startswith(OF_THE_BUDGET)]
        for step, tail_s in zip(before["json"]["steps"], (0.07824, 0.078026, 3.845792), strict=True):
            step["tail_s"] = tail_s
    correct_the_statistics(question, before["json"], asked[1][question]["json"])
    if question.startswith(("report", "steps")):  # they are now in order of importance
        before["json"]["findings"].sort(key=asked[1][question]["json"]["findings"].index)
    assert only_released(asked[1][question], before) == before


@pytest.mark.slow
def test_every_route_and_doctor_keep_their_keys(asked):
    before = released.pinned("keys.json")
    for name, keys in released.other_keys(asked[0]).items():
        assert set(before[name]) - set(keys) == set(), name


@pytest.mark.parametrize("path", IMPORT_PATHS)
@pytest.mark.slow
def test_documented_paths_can_be_imported(path):
    found = pkgutil.resolve_name(path)
    assert path.endswith(found.__name__)


@pytest.mark.parametrize(("group", "name"), ENTRY_POINTS)
def test_entry_points_load(group, name):
    (entry,) = entry_points(group=group, name=name)
    if entry.attr is None:  # importing verl's plug-in would patch this process
        assert importlib.util.find_spec(entry.module) is not None
    else:
        assert entry.load().__name__ == entry.attr


@pytest.mark.parametrize("variable", VARIABLES)
def test_each_variable_still_gives_its_setting(variable, tmp_path):
    setting, value = VARIABLES[variable]
    (tmp_path / "functions.toml").touch()
    os.environ[variable] = value.format(folder=tmp_path, endpoint=f"http://127.0.0.1:{free_port()}")
    enabled = {} if setting == "enabled" else {"enabled": True}
    config = rl.configure_trace(rl.TraceConfig(**enabled)).store.config
    given = {"otlp_headers": {"a": "b"}, "output_dir": tmp_path}.get(setting, os.environ[variable])
    assert getattr(config, setting) == getattr(rl.TraceConfig(**{setting: given}), setting)
    assert getattr(config, setting) != getattr(rl.TraceConfig(), setting)


@pytest.mark.slow
def test_exit_codes_are_0_for_an_answer_1_for_a_failure_and_2_for_bad_input(cli, tmp_path, monkeypatch):
    for command in ("report", "stuck", "steps", "refit"):
        cli(command, XTUNER_FILES, code=0)
        cli(command, tmp_path / "missing", code=2)
        cli(command, "--no-such-flag", code=2)
    cli("doctor", "--local", code=1)  # tracing is off
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.2")
    nobody = f"http://127.0.0.1:{free_port()}"
    cli("ship", XTUNER_FILES, "--endpoint", nobody, "--state", tmp_path / "sent", code=1)
