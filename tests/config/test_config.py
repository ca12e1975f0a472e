import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

import otel_rl_trace as rl
from support.common import ROOT, State, lines, records, script, tracing_on


def test_code_beats_our_variables_which_beat_xtuners():
    os.environ.update(XTUNER_TRACE_ENABLED="true", XTUNER_TRACE_MAX_EVENTS="1", OTEL_RL_TRACE_MAX_EVENTS="2")
    os.environ.update(XTUNER_TRACE_MAX_EVENTS_PER_TRACE="3", OTEL_RL_TRACE_WRITE_MODE="direct")
    config = rl.configure_trace(rl.TraceConfig(write_mode="auto")).store.config
    assert (config.max_events, config.max_events_per_trace, config.write_mode) == (2, 3, "auto")


def test_every_setting_reaches_another_process_by_variable(folder):
    settings = {
        "enabled": True,
        "output_dir": folder / "a $HOME b",
        "max_events": 5,
        "max_events_per_trace": 6,
        "viewer_enabled": False,
        "viewer_host": "::1",
        "viewer_port": 7,
        "viewer_refresh_interval_s": 0.5,
        "viewer_scope": "all",
        "viewer_trace_url": "http://127.0.0.1:1/trace/{trace_id}",
        "run_id": "run 数",
        "launch_id": "l",
        "service_name": "s",
        "error_messages": "type",
        "write_mode": "buffered",
        "heartbeat_interval_s": 9.0,
        "min_free_mb": 0,
        "max_disk_mb": 8,
        "archive_url": str(folder / "archive"),
        "archive_interval_s": 3.0,
        "otlp_enabled": False,
        "otlp_endpoint": "http://127.0.0.1:1",
        "otlp_protocol": "grpc",
        "otlp_headers": {"a": "b=c, d$"},
        "otlp_sample_ratio": 0.25,
        "otlp_exit_wait_s": 0.5,
        "forward_otlp_headers": True,
        "forward_to_global_provider": True,
        "nvtx": False,
        "propagate_ray": False,
        "propagate_threads": False,
        "collectives": False,
        "track_exits": False,
        "track_locks": False,
        "sample_engines": False,
        "engine_urls": "http://127.0.0.1:1",
        "sample_gpus": False,
        "transcripts": True,
        "transcripts_max_mb": 3,
        "functions": "colorsys:rgb_to_hls=convert",
        "functions_file": ROOT / "examples" / "functions.toml",
        "configure_workers": False,
    }
    assert set(settings) == set(rl.TraceConfig.model_fields)
    sent = rl.configure_trace(rl.TraceConfig(**settings)).store.config
    variables = rl.trace_runtime_env()["env_vars"]
    rl.reset_trace_for_test()
    os.environ.update(variables)
    assert rl.get_tracer().store.config.model_dump() == sent.model_dump()


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [field for field in rl.TraceConfig.model_fields if f"`{field}`" not in page] == []


def test_a_process_with_the_variables_starts_on_first_use(folder):
    rl.trace_event(State(), "off")
    os.environ.update(
        XTUNER_TRACE_ENABLED="1", XTUNER_TRACE_OUTPUT_DIR=str(folder), OTEL_RL_TRACE_MIN_FREE_MB="0"
    )
    rl.trace_event(State(), "on")
    rl.close_trace()
    rl.trace_event(State(), "closed")
    assert [line["stage"] for line in lines(folder)] == ["on"] and rl.get_trace_env_vars() == {}


def test_a_second_config_inherits_nothing_from_the_first(configure):
    first = configure(max_events=5).store.config
    second = rl.configure_trace(rl.TraceConfig(enabled=True)).store.config
    assert (second.output_dir, second.max_events) == (None, 100_000)
    assert first.run_id != second.run_id and first.launch_id != second.launch_id


def test_other_threads_lose_no_span_while_a_new_config_waits_for_the_old_collector(
    configure, folder, receiver
):
    receiver.delay_s = 0.5
    configure(otlp_endpoint=receiver.url)
    rl.trace_event(State(), "before")
    with ThreadPoolExecutor() as pool:
        reconfiguring, made = pool.submit(configure, max_events=5), 0
        while not reconfiguring.done():
            made += 1
            rl.trace_event(State(), "during")
            time.sleep(0.01)
    rl.close_trace()
    assert made > 3 and [line["stage"] for line in lines(folder)].count("during") == made


def test_off_in_code_is_off_in_children_too(folder):
    os.environ.update(tracing_on(folder))
    assert isinstance(rl.configure_trace(rl.TraceConfig(enabled=False)), rl.NoopTraceRecorder)
    script("import otel_rl_trace as rl; rl.trace_event({'uid': 1}, 'x')")
    assert not folder.exists()


def test_a_child_process_shares_the_run_and_the_trace(configure, folder):
    configure()
    rl.trace_event({"uid": 1}, "parent")
    script("import otel_rl_trace as rl; rl.trace_event({'uid': 1}, 'child')")
    rl.close_trace()
    assert len(lines(folder)) == 2 and len({line["otel"]["trace"] for line in lines(folder)}) == 1


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_RL_TRACE_MAX_EVENTS", "lots"),
        ("OTEL_RL_TRACE_WRITE_MODE", "fast"),
        ("OTEL_RL_TRACE_OTLP_SAMPLE_RATIO", "nan"),
        ("OTEL_RL_TRACE_HEARTBEAT_INTERVAL_S", "0"),
        ("OTEL_RL_TRACE_OUTPUTDIR", "/x"),
        ("XTUNER_TRACE_MAX_EVENTS_PER_TRACE", "1.5"),
        ("OTEL_TRACES_SAMPLER", "xray"),
    ],
)
def test_a_bad_variable_is_one_warning_that_names_it(folder, warnings_given, variable, value):
    os.environ.update(tracing_on(folder) | {variable: value})
    rl.trace_event(State(), "a"), rl.trace_event(State(), "b")
    rl.close_trace()
    (warning,) = warnings_given()
    assert variable in warning and len(lines(folder)) == 2


@pytest.mark.parametrize(
    "settings", [{"write_mode": "fast"}, {"otlp_sample_ratio": 2}, {"output_dir": ""}, {"run_id": "a\0"}]
)
def test_a_bad_config_in_code_fails_at_once(settings):
    with pytest.raises(ValidationError, match=next(iter(settings))):
        rl.TraceConfig(**settings)


def test_a_refused_config_leaves_the_running_one_alone(configure):
    recorder, variables = configure(), dict(os.environ)
    with pytest.raises(TypeError, match="TraceConfig"):
        rl.configure_trace({"enabled": True})
    assert rl.get_tracer() is recorder and dict(os.environ) == variables


def test_sdk_disabled_turns_us_off_with_one_warning(configure, folder, warnings_given):
    os.environ["OTEL_SDK_DISABLED"] = "True"
    configure(), configure()
    rl.trace_event(State(), "x")
    (warning,) = warnings_given()
    assert "OTEL_SDK_DISABLED" in warning and not folder.exists()


def test_standard_variables_describe_the_resource_but_never_thin_the_files(configure, folder):
    os.environ.update(OTEL_SERVICE_NAME="trainer", OTEL_RESOURCE_ATTRIBUTES="team=rl")
    os.environ.update(OTEL_TRACES_SAMPLER="always_off", OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT="0")
    configure(run_id="r")
    rl.trace_event(State(), "x", a=1)
    assert rl.trace_runtime_env()["env_vars"]["OTEL_RESOURCE_ATTRIBUTES"] == "team=rl"
    rl.close_trace()
    expected = {"service.name": "trainer", "team": "rl", "rl.run.id": "r", "process.pid": os.getpid()}
    assert records(folder, "resource")[0]["attrs"].items() >= expected.items()
    assert lines(folder)[0]["otel"]["attrs"] == {"a": 1}


def test_variables_that_the_submitted_job_set_are_not_set_again(configure, monkeypatch):
    configure()
    job = '{"runtime_env": {"env_vars": {"OTEL_RL_TRACE_ENABLED": "1"}}}'
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", job)
    assert set(rl.get_trace_env_vars()) - set(rl.trace_runtime_env()["env_vars"]) == {"OTEL_RL_TRACE_ENABLED"}
