"""A package whose private functions have changed loses that hook, with one warning, and runs as it would."""

import json
import textwrap

import pytest

from otel_rl_trace.integrations.signatures import has_parameters
from support.common import ancestry, ends, name_of, script, tracing_on
from support.programs import environment_python

THOROUGH_JOBS = {"recover_args added", "_remote by keyword", "_remote added", "serialize added"}


def mismatches(done):
    return [line for line in done.stderr.splitlines() if "otel-rl-trace: " in line]


async def waits(a, b): ...


@pytest.mark.parametrize(
    ("function", "exactly", "as_a_beginning"),
    [
        (lambda a, b=1: 0, True, True),
        (lambda a, b, c=1: 0, False, True),
        (lambda a, b, **more: 0, False, True),
        (lambda a: 0, False, False),
        (lambda a, bb: 0, False, False),
        (lambda b, a: 0, False, False),
        (lambda a, *, b: 0, False, False),
        (lambda a, *b: 0, False, False),
        (waits, False, False),
        (None, False, False),
    ],
)
def test_parameters_are_compared_by_name_order_and_kind(function, exactly, as_a_beginning):
    assert (has_parameters(function, "a, b"), has_parameters(function, "a, b, ...")) == (
        exactly,
        as_a_beginning,
    )


@pytest.mark.parametrize(
    ("change", "nested", "warned_of"),
    [
        ("flatten_args added", False, "flatten_args"),
        ("recover_args added", False, "recover_args"),
        ("_remote reordered", False, "_remote"),
        ("_remote by keyword", False, "_remote"),
        ("_remote added", True, None),
        ("serialize added", True, "serialize"),
    ],
)
def test_a_changed_ray_runs_its_calls(cluster, folder, change, nested, warned_of):
    done = cluster.run("changed_ray.py", folder, change)
    assert '[{"uid": 1}, 2]' in done.stdout
    assert ancestry(folder, "child") == [["root", "child"] if nested else ["child"]]
    assert [warned_of in line for line in mismatches(done)] == ([True] if warned_of else [])


def test_a_worker_whose_ray_differs_from_the_callers_still_gets_its_own_arguments(cluster, folder):
    done = cluster.run("changed_ray.py", folder, "the worker's recover_args added")
    assert '[{"uid": 1}, 2]' in done.stdout and ancestry(folder, "child") == [["child"]]


CALLBACKS = {
    "train": (
        "from ray.train.v2._internal.execution.callback import ControllerCallback as Base",
        "after_controller_start",
    ),
    "tune": ("from ray.tune import Callback as Base", "on_step_begin"),
}


@pytest.mark.parametrize("library", CALLBACKS)
def test_a_callback_whose_base_has_changed_does_what_the_base_does(folder, library):
    base, method = CALLBACKS[library]
    code = f"""
        {base}
        Base.{method} = lambda self, first, added, more: print("the base's")
        from otel_rl_trace.integrations.ray.{library} import TraceCallback
        TraceCallback().{method}(1, 2, 3)
    """
    done = script(code, env=tracing_on(folder))
    (warning,) = mismatches(done)
    assert done.stdout == "the base's\n" and method in warning and ends(folder) == []


def test_a_train_from_before_aborts_were_told_keeps_its_callback(folder):
    code = f"""
        {CALLBACKS["train"][0]}
        del Base.before_controller_abort
        from otel_rl_trace.integrations.ray.train import TraceCallback
        assert TraceCallback.after_controller_start is not Base.after_controller_start
    """
    assert mismatches(script(code, env=tracing_on(folder))) == []


@pytest.mark.thorough
def test_a_train_run_goes_on_where_the_internal_callbacks_are_gone(cluster, folder, tmp_path):
    # In every process, while our module is being imported, since Train itself still needs the class.
    hide = """
        import sys
        from ray.train.v2._internal.execution import callback
        hidden = vars(callback).pop("WorkerCallback")
        from otel_rl_trace.integrations.ray.train import TraceCallback
        callback.WorkerCallback = hidden

        class Changed(TraceCallback):
            def __reduce__(self):
                return Changed, ()
    """
    (tmp_path / "changed.py").write_text(textwrap.dedent(hide))
    job = """
        import sys, ray.train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        import otel_rl_trace as rl
        from changed import Changed

        ray.init(runtime_env=rl.trace_runtime_env({"env_vars": {"PYTHONPATH": sys.path[0]}}))
        settings = ray.train.RunConfig(storage_path=sys.path[0], callbacks=[Changed()])
        DataParallelTrainer(lambda: rl.trace_event({"uid": 1}, "rollout") and None, run_config=settings).fit()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(job))
    done = cluster.run(tmp_path / "job.py", env=tracing_on(folder))
    (warning,) = mismatches(done)
    assert "this version of Ray Train has no" in warning
    assert {name_of(line) for line in ends(folder)} == {"rollout"}


MODELEXPRESS = """
import json, sys
from modelexpress.refit import timing
Recorder = timing.RefitTimingRecorder
span, add, finish, use = Recorder.span, Recorder.add_duration, Recorder.finish, timing.use_refit_timing
exec(sys.argv[1])
import otel_rl_trace as rl
rl.configure_trace(rl.TraceConfig(enabled=True, output_dir=sys.argv[3], min_free_mb=0))
recorder = Recorder(backend="b", version=1)
exec(sys.argv[2])
print(json.dumps(recorder.as_dict()["stages"]["installation"]["count"]))
"""


@pytest.mark.parametrize(
    ("change", "call", "count"),
    [
        ("Recorder.finish = lambda self, why: finish(self)", "recorder.finish('done')", 0),
        (
            "Recorder.add_duration = lambda self, seconds, stage: add(self, stage, seconds)",
            "recorder.add_duration(0.5, 'installation')",
            1,
        ),
        (
            "Recorder.span = lambda self, name: span(self, name)",
            "with recorder.span(name='installation'): pass",
            1,
        ),
        (
            "timing.use_refit_timing = lambda recorder, nested: use(recorder)",
            "with timing.use_refit_timing(recorder, True): pass",
            0,
        ),
        ("del Recorder.finish", "recorder.add_duration('installation', 0.5)", 1),
    ],
)
def test_a_changed_modelexpress_keeps_its_own_record(folder, change, call, count):
    done = script(MODELEXPRESS, change, call, folder, executable=environment_python("modelexpress"))
    (warning,) = mismatches(done)
    assert "this version of ModelExpress has no" in warning
    assert json.loads(done.stdout) == count and ends(folder) == []
