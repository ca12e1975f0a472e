"""Tracing code that is only named."""

import asyncio
import importlib
import inspect
import os
import pty
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from pydantic import ValidationError

import otel_rl_trace as rl
from otel_rl_trace.analysis import Run
from otel_rl_trace.integrations import functions, registry
from otel_rl_trace.integrations.instrumentor import RlInstrumentor
from support.common import ROOT, Status, ancestry, ends, lines, name_of, python, script, tracing_on
from support.programs import running

EXAMPLES = ROOT / "examples"
RUN = [sys.executable, "-m", "otel_rl_trace", "run"]
NO_FLOOR = {"OTEL_RL_TRACE_MIN_FREE_MB": "0"}
LIBRARY = """
LIMIT = 3

def plain(sample): return sample["uid"]
async def coroutine(sample): return sample["uid"]
def generator(sample): yield sample["uid"]
async def stream(sample): yield sample["uid"]
def failing(sample): raise KeyError("theirs")

def score(batch, rollout_id, **options):
    for item in batch:
        item["out"] = {"reward": item["n"] / 2}

class Base:
    def inherited(self, sample): return sample["uid"]

class Worker(Base):
    @staticmethod
    def static(sample): return sample["uid"]
    @classmethod
    def of_class(cls, sample): return cls.__name__
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes modules of a package `theirs`, which this process and its children can import."""
    (tmp_path / "theirs").mkdir()

    def write(**modules):
        for name, code in modules.items():
            (tmp_path / "theirs" / f"{name}.py").write_text(textwrap.dedent(code))

    write(__init__="", library=LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] == "theirs"]:
        del sys.modules[name]


@pytest.fixture
def toml(tmp_path):
    def write(text):
        (tmp_path / "functions.toml").write_text(textwrap.dedent(text))
        return tmp_path / "functions.toml"

    return write


def library():
    return importlib.import_module("theirs.library")


def stages(folder):
    return [name_of(line) for line in ends(folder)]


@pytest.mark.parametrize("imported_first", [True, False])
def test_every_kind_of_function_is_traced_and_keeps_its_kind(package, configure, folder, imported_first):
    names = [
        "plain",
        "coroutine",
        "generator",
        "stream",
        "Worker.static",
        "Worker.of_class",
        "Worker.inherited",
    ]
    if imported_first:
        library()
    configure(functions=",".join(f"theirs.library:{name}" for name in names))
    theirs, sample = library(), {"uid": 7}

    async def both():
        return [await theirs.coroutine(sample), *[item async for item in theirs.stream(sample)]]

    assert [theirs.plain(sample), *asyncio.run(both()), *theirs.generator(sample)] == [7] * 4
    worker = theirs.Worker()
    assert [worker.static(sample), worker.of_class(sample), worker.inherited(sample)] == [7, "Worker", 7]
    theirs.Base().inherited(sample)
    assert sorted(stages(folder)) == sorted(names)
    assert inspect.iscoroutinefunction(theirs.coroutine) and inspect.isasyncgenfunction(theirs.stream)


def test_an_exception_goes_on_unchanged(package, configure, folder):
    configure(functions="theirs.library:failing=judge")
    with pytest.raises(KeyError, match="theirs"):
        library().failing({"uid": 1})
    assert [line["stage"] for line in lines(folder)] == ["judge.start", "judge.error"]


def test_attaching_twice_is_once_and_it_can_be_undone(package, configure, folder):
    theirs = library()
    before = dict(vars(theirs)), dict(vars(theirs.Worker))
    functions = "theirs.library:plain=a,theirs.library:Worker.inherited,theirs.library:Worker.static"
    configure(functions=functions)
    by_name = theirs.plain
    configure(functions=functions, max_events=5)
    registry.imported("theirs.library")
    theirs.plain({"uid": 1}), by_name({"uid": 2})
    configure()
    by_name({"uid": 3})
    assert [line["uid"] for line in ends(folder)] == [1, 2]
    assert (dict(vars(theirs)), dict(vars(theirs.Worker))) == before


def test_a_name_that_does_not_resolve_is_one_warning_with_near_matches(package, configure, warnings_given):
    names = ["library:plian", "library:Wroker.static", "library:LIMIT", "library:Worker", "libary:plain"]
    configure(functions=",".join(f"theirs.{name}" for name in [*names, "library:plain=fine"]))
    assert [row["state"] for row in functions.status()].count("waiting for import") == 5
    rows = [row for row in functions.status(import_modules=True) if row["name"].startswith("theirs")]
    assert [row["detail"] for row in rows] == [
        "theirs.library has no plian (near matches: plain)",
        "theirs.library has no Wroker (near matches: Worker)",
        "it is not a function",
        "it is a class; name one of its methods",
        "there is no module theirs.libary (near matches: library)",
        "",
    ]
    assert rows[-1] == {"name": "theirs.library:plain", "stage": "fine", "state": "attached", "detail": ""}
    rl.close_trace()
    assert warnings_given() == [
        f"otel-rl-trace: {r['name']} is not traced: {r['detail']}." for r in rows[:-1]
    ]


def test_status_with_tracing_off_says_what_would_attach(package):
    package(broken="raise RuntimeError('no GPU')")
    os.environ["OTEL_RL_TRACE_FUNCTIONS"] = "theirs.library:plain,theirs.broken:f"
    rows = functions.status(import_modules=True)
    assert [row["state"] for row in rows] == ["attached", "not found"] and "no GPU" in rows[1]["detail"]
    assert not hasattr(library().plain, "__wrapped__")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("thiers.library:plain", "there is no module thiers (near matches: theirs"),
        ("theirs.libary:plain", "(near matches: library)"),
        ("__main__:f", "__main__ has no f"),
        ("train:f", "train has no f"),
    ],
)
@pytest.mark.slow
def test_a_module_that_is_never_imported_is_warned_of_at_exit(package, tmp_path, folder, name, said):
    (tmp_path / "train.py").write_text("import theirs.library")
    done = python(tmp_path / "train.py", env=tracing_on(folder, functions=name))
    assert len(done.stderr.splitlines()) == 1 and said in done.stderr


def test_a_bad_list_raises_in_code_and_warns_as_a_variable(warnings_given):
    with pytest.raises(ValidationError, match=r"'theirs\.plain=a' is not like package"):
        rl.TraceConfig(functions="theirs.plain=a")
    os.environ.update(OTEL_RL_TRACE_ENABLED="1", OTEL_RL_TRACE_FUNCTIONS="os:system('x')")
    assert rl.get_tracer().store.config.functions is None
    (warning,) = warnings_given()
    assert "OTEL_RL_TRACE_FUNCTIONS" in warning


def test_a_file_says_where_each_sample_keeps_its_fields(package, toml, configure, folder, warnings_given):
    file = toml("""
        [[function]]
        name = "theirs.library:score"
        sample = "batch"
        uid = "sample.n"
        group_id = "sample.prompts.0"
        train_step = "rollout_id"
        model_step = "version"
        reward = "sample.out.reward"
        session_uid = "sample.missing"
    """)
    configure(functions_file=file)
    library().score([{"n": n, "prompts": ["p"], "task_name": "t"} for n in (1, 2)], 5, version=4)
    found = [
        (e["trace_id"], e["train_step"], e["model_step"], e["otel"]["attrs"]["rl.reward"])
        for e in ends(folder)
    ]
    assert found == [("t:1", 5, 4, 0.5), ("t:2", 5, 4, 1.0)]
    assert Run.open(folder).sql("SELECT DISTINCT group_id FROM spans") == [{"group_id": "p"}]
    (warning,) = warnings_given()
    assert "sample.missing leads nowhere" in warning


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[function]\n", "line 1"),
        ("", "no [[function]] table"),
        ('[function]\nname = "a:b"', "no [[function]] table"),
        ('[[functions]]\nname = "a:b"', "'functions' is not known"),
        ('[[function]]\nname = "a.b"', "function 1: name must be like"),
        ('[[function]]\nname = "a:b"\ngroup = "x"', "near matches: group_id"),
        ('[[function]]\nname = "a:b"\nuid = "open(x)"', "uid must be a dotted path"),
        ('[[function]]\nname = "a:b"\nrole = "judge"', "role must be one of queue, generation"),
        ('[[function]]\nname = "a:b"\nuid = 3', "uid must be a string"),
        ('[[function]]\nname = "a:b"\nuid = "result.id"', "cannot come from the result"),
        ('[[function]]\nname = "a:b"\nkind = "step"', "a step takes train_step"),
        ('[[function]]\nname = "a:b"\n[[function]]\nname = "a:b"\nstage = "c"', "a:b is named twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(toml, cli, configure, warnings_given, text, said):
    assert said in cli("run", "--functions-file", toml(text), "--", "true", code=2)
    configure(functions_file=toml(text))
    (warning,) = warnings_given()
    assert said in warning and "functions.toml" in warning


@pytest.mark.parametrize("more", ["", 'uid = "sample.uid"'])
@pytest.mark.parametrize(("written", "role"), [("tool", "tool"), ("Weight sync", "weight_sync")])
def test_a_file_gives_a_function_its_role(package, toml, configure, folder, more, written, role):
    configure(functions_file=toml(f'[[function]]\nname = "theirs.library:plain"\nrole = "{written}"\n{more}'))
    library().plain({"uid": 1})
    assert [line["otel"]["attrs"]["rl.role"] for line in ends(folder)] == [role]


def test_a_path_from_no_parameter_is_not_found(package, toml, configure):
    configure(functions_file=toml('[[function]]\nname = "theirs.library:plain"\nuid = "smaple.id"'))
    assert functions.status(True)[0]["detail"] == "it has no parameter smaple (near matches: sample)"


@pytest.mark.slow
def test_the_example_is_traced_with_no_import_of_us(folder):
    command = ["--output-dir", folder, "--functions-file", "functions.toml", "--", sys.executable]
    done = python(*RUN[1:], *command, "-m", "unmodified_trainer", cwd=EXAMPLES, env=NO_FLOOR)
    assert done.stdout == "mean score 0.5\n" * 2 and f"are in {folder}" in done.stderr
    assert ancestry(folder, "generate") == [["rollout", "generate"]] * 8
    assert [(e["uid"], e["train_step"], e["otel"]["attrs"]["rl.reward"]) for e in ends(folder)[1:16:4]] == [
        ("0-0", 0, 0.0),
        ("1-0", 0, 1.0),
        ("2-0", 1, 0.0),
        ("3-0", 1, 1.0),
    ]
    assert stages(folder).count("train.step") == 2


@pytest.mark.slow
def test_the_config_joins_a_job_configs_runtime_env_unless_that_is_turned_off():
    code = """
        import ray
        ray.init = lambda **options: options.get("runtime_env")  # shows what Ray would be given
        import otel_rl_trace as rl
        job = ray.job_config.JobConfig(runtime_env={"env_vars": {"OTEL_RL_TRACE_RUN_ID": "theirs"}})
        named = {"enabled": True, "functions": "colorsys:rgb_to_hls"}
        rl.configure_trace(rl.TraceConfig(**named, run_id="ours"))
        given = ray.init(job_config=job)["env_vars"]
        print(given["OTEL_RL_TRACE_RUN_ID"], given["OTEL_RL_TRACE_FUNCTIONS"])
        rl.configure_trace(rl.TraceConfig(**named, configure_workers=False))
        print(ray.init(job_config=job))
    """
    assert script(code).stdout.split() == ["theirs", "colorsys:rgb_to_hls", "None"]


def test_a_function_is_traced_again_after_its_module_is_reloaded(package, configure, folder):
    configure(functions="theirs.library:plain")
    theirs = library()
    for uid in (1, 2):
        before = inspect.unwrap(theirs.plain)
        importlib.reload(theirs)
        assert inspect.unwrap(theirs.plain) is not before
        theirs.plain({"uid": uid})
    assert [(name_of(line), line["uid"]) for line in ends(folder)] == [("plain", 1), ("plain", 2)]


def test_a_process_that_imports_no_named_module_does_not_load_us(package, folder):
    code = "import sys; print('otel_rl_trace' in sys.modules)"
    assert script(code, env=tracing_on(folder, functions="theirs.library:plain")).stdout == "False\n"


@pytest.mark.parametrize(("code", "returned"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_run_gives_the_commands_exit_code(cli, folder, code, returned):
    assert "No traces were written" in cli(
        "run", "--output-dir", folder, "--", "sh", "-c", code, code=returned
    )


def test_run_refuses_bad_input(cli, folder):
    assert "cannot run no-such" in cli("run", "--output-dir", folder, "--", "no-such-program", code=2)
    assert "--functions: 'a.b' is not like" in cli("run", "--functions", "a.b", "--", "true", code=2)
    assert "cannot read" in cli("run", "--functions-file", folder / "none", "--", "true", code=2)


@pytest.mark.parametrize("source", ["--output-dir", "OTEL_RL_TRACE_OUTPUT_DIR", "XTUNER_TRACE_OUTPUT_DIR"])
def test_run_refuses_a_url_as_its_folder(cli, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    options = [source, "s3://bucket/traces"]
    if not source.startswith("--"):
        monkeypatch.setenv(*options)
        options = []
    assert "s3:// is a URL" in cli("run", *options, "--", "touch", "ran", code=2)
    assert list(tmp_path.iterdir()) == []


LISTENER = """
import signal, sys
numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(number.name, flush=True)
sys.exit(3)
"""


def test_run_passes_signals_on(folder):
    command = [*RUN, "--output-dir", folder, "--", sys.executable, "-c", LISTENER]
    command = ["env", "--default-signal", *command]  # a shell has background jobs ignore SIGINT
    with running(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGUSR1):
            process.send_signal(number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.terminate()
        assert process.wait(30) == 3


def test_ctrl_c_in_a_terminal_reaches_the_command_once(folder):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *RUN, "--output-dir", folder, "--", sys.executable, "-c", LISTENER]
    with (
        open(ours, "wb", buffering=0) as keyboard,
        open(theirs, "rb") as terminal,
        running(command, stdin=terminal, stdout=subprocess.PIPE, text=True) as process,
    ):
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGSTOP)  # or the kernel could merge the two into one
        keyboard.write(b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert (process.stdout.read(), process.wait(30)) == ("", 3)


@pytest.mark.parametrize("exporter", ["otlp", "console"])
@pytest.mark.slow
def test_under_opentelemetry_instrument_each_span_is_sent_once(package, receiver, exporter):
    env = {"OTEL_RL_TRACE_FUNCTIONS": "theirs.library:plain=judge", "OTEL_TRACES_EXPORTER": exporter}
    env |= {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"}
    if exporter == "otlp":
        env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    code = "from theirs.library import plain; plain({'uid': 1})"
    done = python(launcher, sys.executable, "-c", code, env=env)
    seen = [span.name for span in receiver.spans].count("judge"), done.stdout.count('"name": "judge"')
    assert seen == ((1, 0) if exporter == "otlp" else (0, 1)) and done.stderr == ""


def test_the_instrumentor_is_idempotent_and_obeys_the_switch(package, folder):
    original = library().plain
    os.environ.update(tracing_on(folder, functions="theirs.library:plain", enabled=0))
    RlInstrumentor().instrument()
    assert library().plain is original
    del os.environ["OTEL_RL_TRACE_ENABLED"]
    RlInstrumentor().instrument()
    first = rl.get_tracer()
    RlInstrumentor().instrument()
    library().plain({"uid": 1})
    assert rl.get_tracer() is first and stages(folder) == ["plain"]
    RlInstrumentor().uninstrument()
    assert library().plain is original


@dataclass
class XTunerToday:
    rollout_id: int = 11
    group_id: int = 3
    status: Status = Status.COMPLETED
    seq_staleness: int = 2
    extra_fields: dict = field(default_factory=lambda: {"producer_future_step": 9})


@dataclass
class Slime:
    index: int = 0
    group_index: int = 0
    rollout_id: int | None = None
    status: Status = Status.ABORTED
    weight_versions: list = field(default_factory=list)


def test_todays_xtuner_samples_need_no_registration(captured):
    rl.trace_event(XTunerToday(), "seen")
    found = captured.span("seen").attributes
    assert [found[f"rl.rollout.{key}"] for key in ("uid", "group_id", "status")] == ["11", "3", "completed"]
    assert found["rl.producer_future_step"] == 9


def test_slime_samples_of_one_episode_stay_apart(captured):
    samples = [Slime(0, 0), Slime(1, 0, 5, weight_versions=["3", "4"]), Slime(2, 1, 5)]
    rl.trace_function("generate")(lambda args, rollout_id, group: group)(object(), 8, samples)
    keys = ("rl.rollout.uid", "rl.rollout.group_id", "rl.rollout.session_uid", "rl.model_step")
    assert [[span.attributes.get(key) for key in keys] for span in captured.spans] == [
        ["0", "0", None, None],
        ["1", "0", "5", 3],
        ["2", "1", "5", None],
    ]


@pytest.mark.slow
def test_an_http_engine_joins_the_rollouts_trace(receiver):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
    command = [sys.executable, ROOT / "tests" / "jobs" / "plain_engine.py"]
    with running(command, env=os.environ | env, stdout=subprocess.PIPE, text=True) as engine:
        python(EXAMPLES / "http_engine.py", engine.stdout.readline().strip(), "any", env=env)
    ours = {(span.trace, span.span) for span in receiver.spans if span.name == "generate"}
    theirs = {(span.trace, span.parent) for span in receiver.spans if span.name == "llm_request"}
    assert ours == theirs and len({trace for trace, _ in ours}) == 2
