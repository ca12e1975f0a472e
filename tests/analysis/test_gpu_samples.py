"""GPUs, from records in the forms that torch and NVML give."""

import sys
from types import SimpleNamespace

import pytest

import otel_rl_trace as rl
from otel_rl_exporters.format.values import describe_error
from support.scripted import Script

GIB = 2**30


class OutOfMemoryError(Exception):
    pass


def message(others="", own="78.00 GiB", unused="100.00 MiB"):
    error = OutOfMemoryError(
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB of which "
        f"1.00 GiB is free. {others}Including non-PyTorch memory, this process has {own} memory in use. Of "
        "the "
        f"allocated memory 30.00 GiB is allocated by PyTorch, and {unused} is reserved by PyTorch but "
        "unallocated."
    )
    return describe_error(error, "redacted")


def run_out(folder, error, kept=lambda step: 30, is_fatal=True):
    script = Script(folder)
    trainer = script.process("Trainer", until=200, closes=True)
    for step in range(12):
        root = trainer.step(step, 10 * step, 10 * step + 9)
        attrs = {"rl.gpu.allocated_bytes": kept(step) * GIB}
        failure = {"error": error} if step == 11 else {}
        trainer.span("train.backward", 10 * step, 10 * step + 8, root, attrs=attrs, **failure)
    if is_fatal:
        trainer.record(119, "crash", error=error)
    with script.open() as run:
        (found,) = [each for each in run.report()["diagnoses"] if each["severity"] != "info"]
    assert "ran out of GPU memory" in found["text"] and "in train.backward of step 11" in found["text"]
    assert found["code"] == ("process_dead" if is_fatal else "gpu_out_of_memory")
    return f"{found['text']} {found['advice']}"


@pytest.mark.parametrize("is_fatal", [False, True])
def test_memory_that_grew_over_the_steps(folder, is_fatal):
    said = run_out(folder, message(), lambda step: 20 + 4 * step, is_fatal)
    assert "grew from 25.8 GB to 64.4 GB over steps 1 to 10" in said and "from step to step" in said


def test_memory_that_another_process_held(folder):
    said = run_out(folder, message("Process 77 has 45.00 GiB memory in use. ", "33.00 GiB"))
    assert "rocess 77 held 48.3 GB" in said and "had not grown" in said and "engine sleep" in said


def test_memory_in_pieces(folder):
    assert "expandable_segments" in run_out(folder, message(unused="9.00 GiB"))


def test_a_server_that_ran_out_is_not_its_caller(folder):
    script = Script(folder)
    driver = script.process(until=20, closes=True)
    driver.step(0, 0, 9)
    said = 'Request failed: 500, {"error": {"message": "CUDA Error: out of memory at a.cpp", "code": 500}}'
    driver.record(10, "crash", error=describe_error(Exception(said), "redacted"))
    with script.open() as run:
        found = run.stuck()["diagnoses"][0]
    assert (
        "the server that it called ran out of GPU memory" in found["text"]
        and "engine's share" in found["advice"]
    )


def ranks_on_gpus(folder, change, slow_s=0):
    script = Script(folder)
    ranks = [script.process(until=200, closes=True) for _ in range(4)]
    sampler = script.process(until=200, closes=True)
    sampler.lines[0].otel.data["attrs"]["rl.sampler"] = True
    for number, rank in enumerate(ranks):
        rank.lines[0].otel.data["attrs"]["rl.process.rank"] = number
        for step in range(10):
            root = rank.step(step, 20 * step, 20 * step + 20)
            done = 20 * step + 5 + slow_s * (number == 2)
            rank.span("train.backward", 20 * step, done, root)
            rank.span("all_reduce", done, 20 * step + 6 + slow_s, root)
            rank.span(
                "checkpoint" if step == 5 else "wait_for_rollouts",
                20 * step + 6 + slow_s,
                20 * step + 20,
                root,
            )
    for at in range(200):
        gpus = [
            {"index": number, "busy": float(at % 20 < 10), "clock_mhz": 1900, "processes": {rank.pid: GIB}}
            for number, rank in enumerate(ranks)
        ]
        gpus[2] |= change(at)
        sampler.record(at + 0.5, "gpus", gpus=[*gpus, {"index": 4, "busy": 0.0, "xids": [79]}])
    with script.open() as run:
        answer = run.report()
    return answer, [each for each in answer["diagnoses"] if each["severity"] != "info"]


def test_a_power_cap_old_errors_and_anothers_gpu_are_no_findings_and_idle_time_is_measured(folder):
    answer, found = ranks_on_gpus(
        folder, lambda at: {"throttled": ["power cap"], "clock_mhz": 1800, "ecc_errors": 3}
    )
    assert found == [] and sum(gpu["idle_hours"] for gpu in answer["gpus"]) == pytest.approx(400 / 3600)
    (idle,) = [each for each in answer["diagnoses"] if each["code"] == "idle_gpus"]
    assert "0.111 of 0.221 GPU-hours (50%): 0.100 in wait_for_rollouts" in idle["text"]


def test_a_throttled_gpu_is_the_cause_of_its_slow_rank(folder):
    _, (found,) = ranks_on_gpus(folder, lambda at: {"throttled": ["heat"], "clock_mhz": 900}, slow_s=5)
    assert (
        found["text"].startswith("GPU 2 on node1 is throttled by heat") and found["culprits"][0]["rank"] == 2
    )


def test_a_gpu_that_fails_during_the_run(folder):
    _, (found,) = ranks_on_gpus(
        folder, lambda at: {"ecc_errors": int(at > 50), "xids": [13, 48] * (at == 51)}
    )
    assert found["text"].startswith(
        "GPU 2 on node1 had 1 uncorrected memory error and reported the driver error Xid 48."
    )


def test_a_phase_has_torchs_peak_only_if_it_set_one(monkeypatch, configure, folder, cli):
    counts = {"current": 10, "peak": 50}
    cuda = SimpleNamespace(
        _initialized=True,
        current_device=lambda: 0,
        get_device_properties=lambda device: SimpleNamespace(uuid="7"),
        memory_stats_as_nested_dict=lambda device: {
            "allocated_bytes": {"all": dict(counts)},
            "reserved_bytes": {"all": {"current": 99}},
        },
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    configure()
    with rl.trace_step(0):
        with rl.trace_span(None, "forward"):
            counts["current"] = 20
        with rl.trace_span(None, "backward"):
            counts["peak"] = 70
    rl.close_trace()
    found = {
        each["stage"]: (each["peak_bytes"], each["allocated_bytes"])
        for each in cli("report", folder, "--json")["gpu_memory"]
    }
    assert found == {"forward": (None, 20), "backward": (70, 20), "train.step": (70, 20)}


def test_an_engine_that_runs_out_as_it_wakes(folder):
    said = run_out(folder, "RuntimeError: CUDA Error: out of memory at cumem_allocator.cpp:163")
    assert "before the engine wakes" in said and "micro-batches" not in said
