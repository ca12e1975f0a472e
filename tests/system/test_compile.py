"""Real torch compiles a traced job as it does the same job without tracing."""

import json
from collections import Counter

import pytest

from support.common import ROOT, ancestry, ends, name_of, python, script, tracing_on
from support.programs import environment_python, with_only_loopback

JOBS = ROOT / "tests/jobs"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    launcher, *rest = with_only_loopback()
    done = python(*rest, environment_python("torch"), JOBS / "compiled_job.py", folder, executable=launcher)
    assert "otel-rl-trace" not in done.stderr
    return json.loads(done.stdout), ends(folder)


def test_results_graphs_breaks_and_recompiles_are_those_of_the_untraced_program(compiled):
    answer, _ = compiled
    assert answer["faults"] == 0
    assert len(answer["programs"]) > 30
    for name, seen in answer["programs"].items():
        untraced, traced = seen["untraced"], seen["traced"]
        assert untraced["graphs"], name
        if name.startswith("torchs_own"):  # there the wrapper is the only frame that can be compiled
            traced["frames of ours"] = []
        if name.startswith("above_torchs_decorators"):  # they set their modes around the graph, not in it
            untraced["graphs"] = [graph[1:-1] for graph in untraced["graphs"]]
        if name == "broken_by_threads_and_http":  # it is not offered the standard library's frames below ours
            assert traced.pop("frames")["total"] <= untraced.pop("frames")["total"]
        assert traced == untraced, name


def test_what_really_runs_is_recorded_and_what_is_compiled_is_not(compiled):
    _, lines = compiled
    steps = {line["otel"]["span"]: line["otel"]["attrs"] for line in lines if name_of(line) == "train.step"}
    recorded = {attrs["program"]: Counter() for attrs in steps.values()}
    for line in lines:
        step = steps.get(line["otel"].get("parent"))
        if step is not None and not step["fullgraph"]:
            recorded[step["program"]][name_of(line)] += 1
    # Tracing is on in two steps.
    assert recorded["compile_above"] == recorded["compile_below"] == recorded["sent_by_value"] == {"loss": 2}
    assert recorded["module"] == {"forward": 2}
    assert recorded["span_from_outside"] == {"around": 2}
    assert recorded["broken_function"] == recorded["broken_hook_of_a_framework"] == {"loss": 2}
    assert recorded["function_inside"] == recorded["blocks_and_events"] == recorded["broken_block"] == {}


def test_named_functions_change_nothing_for_any_of_torchs_compilers(folder):
    job = JOBS / "compiled_unmodified.py"
    functions = [f"compiled_model:{name}={name}" for name in ("Model.forward", "activate")]
    functions += [f"{job.stem}:{name}={name}" for name in ("advantage", "loss", "logged_loss")]
    untraced = python(job, executable=environment_python("torch"))
    variables = tracing_on(folder, functions=",".join(functions))
    traced = python(job, env=variables, executable=environment_python("torch"))
    assert "not traced" not in traced.stderr
    assert json.loads(traced.stdout) == json.loads(untraced.stdout)
    recorded = Counter(map(name_of, ends(folder)))
    assert recorded["advantage"] == recorded["logged_loss"] == 4


def test_a_decorated_forward_can_be_compiled_when_torch_and_ray_were_loaded_first(folder, tmp_path):
    job = tmp_path / "job.py"
    job.write_text("""
import ray, torch._dynamo
import otel_rl_trace as rl

class Model(torch.nn.Module):
    @rl.trace_function("forward")
    def forward(self, x):
        return torch.relu(x)

compiled = torch.compile(Model(), backend="eager", fullgraph=True)
with rl.trace_step(0):
    print(compiled(torch.ones(1)).item())
for make in (torch.fx.symbolic_trace, torch.jit.script):
    print(make(Model())(torch.ones(1)).item())
""")
    done = python(job, env=tracing_on(folder), executable=environment_python("torch"))
    assert done.stdout.split() == ["1.0"] * 3
    # The second is `symbolic_trace`'s own call of it.
    assert ancestry(folder, "forward") == [["train.step", "forward"], ["forward"]]


def test_torch_is_never_imported(folder):
    code = """
        import sys, otel_rl_trace as rl
        with rl.trace_step(0), rl.refit.refit_phase("pause", 1):
            rl.trace_function("loss")(lambda: None)()
        print("torch" in sys.modules)
    """
    assert script(code, env=tracing_on(folder), executable=environment_python("torch")).stdout == "False\n"


def test_looking_into_a_constant_reward_compiles_nothing_more(folder):
    job = """
    import torch, otel_rl_trace as rl
    from torch._dynamo.utils import counters

    @torch.compile(backend="eager")
    def judge(scores):
        scores = scores * 0
        torch._dynamo.graph_break()
        return scores.sum()

    for uid in range(60):
        with rl.trace_span({"uid": uid}, "reward") as span:
            span.set(reward=float(judge(torch.ones(3))))
        print(counters["frames"]["total"])
    """
    done = script(job, env=tracing_on(folder), executable=environment_python("torch"))
    assert set(done.stdout.split()) == {"2"}
