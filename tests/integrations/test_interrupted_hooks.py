"""What a signal handler raises reaches the job, wherever in an integration it lands."""

import importlib
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from opentelemetry.context import get_current

import otel_rl_trace as rl
from otel_rl_trace.integrations import functions, registry
from support.common import script, tracing_on
from support.interrupting import assert_consistent, interrupt_at

THEIRS = """
def score(request):
    return 1.0

def step(number):
    return score({"id": number})
"""
FUNCTIONS = """
[[function]]
name = "interrupted:score"
uid = "request.id"
reward = "result"

[[function]]
name = "interrupted:step"
kind = "step"
train_step = "number"
"""


@pytest.fixture
def theirs(tmp_path, monkeypatch, configure, raising):
    (tmp_path / "interrupted.py").write_text(THEIRS)
    (tmp_path / "functions.toml").write_text(FUNCTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    configure(functions_file=tmp_path / "functions.toml", write_mode="direct")
    raising(signal.SIGUSR1, TimeoutError)
    yield importlib.import_module("interrupted")
    del sys.modules["interrupted"]


def interrupt_everywhere(program):
    program()
    outside = get_current()
    for point in itertools.count():
        sent, raised = interrupt_at(point, program)
        if not sent:
            return point
        assert raised is TimeoutError, sent
        assert get_current() == outside, sent


def test_in_a_named_function(theirs, folder):
    assert interrupt_everywhere(lambda: theirs.step(1)) > 100
    assert_consistent(folder)


def test_while_attaching(theirs, warnings_given):
    assert interrupt_everywhere(lambda: registry.imported("interrupted")) > 10
    ours = [row["state"] for row in functions.status() if row["name"].startswith("interrupted:")]
    assert ours == ["attached"] * 2 and warnings_given() == []


def test_while_submitting_to_a_pool(monkeypatch, configure, raising):
    # The standard library's own locks are not safe to interrupt.
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda pool, function: function)
    configure()
    raising(signal.SIGUSR1, TimeoutError)
    with rl.trace_span({"uid": 1}, "rollout"):
        assert interrupt_everywhere(lambda: ThreadPoolExecutor.submit(SimpleNamespace(), print)) > 5
    rl.close_trace()


def test_while_the_start_up_file_loads_us(folder):
    code = """
        import signal, sys

        def out_of_time(number, frame):
            raise TimeoutError

        def watch(event, arguments):
            if event == "import" and arguments[0] == "pydantic":
                signal.raise_signal(signal.SIGALRM)

        signal.signal(signal.SIGALRM, out_of_time)
        sys.addaudithook(watch)
        try:
            import colorsys
        except TimeoutError:
            print("reached the job")
    """
    done = script(code, env=tracing_on(folder, functions="colorsys:rgb_to_hls"))
    assert (done.stdout, done.stderr) == ("reached the job\n", "")
