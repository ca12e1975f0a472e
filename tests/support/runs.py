"""Runs with known times, for the viewer."""

import random

from support.scripted import Script

TOKENS = "gen_ai.usage.output_tokens"


def restarted_run(folder, run="run"):
    """Steps 0 to 4, and after a restart 3 to 11. Each has 20 s, and two rollouts on each of four workers.

    Rank 2 takes 12 s where the others take 4. In step 5 a refit aborts two rollouts, and in 6 one fails.
    """
    script = Script(folder, length_s=5000, run=run)
    at = 0
    for launch, steps in (("first", range(5)), ("second", range(3, 12))):
        script.launch = launch
        lives = {"since": at, "until": at + 20 * len(steps), "closes": True}
        driver = script.process(**lives)
        workers = [script.process("Engine", **lives) for _ in range(4)]
        for step in steps:
            driver.span("train.update", at + 14, at + 20, driver.step(step, at, at + 20))
            for number in range(8):
                rank = number % 4
                end = at + (12 if rank == 2 else 4) + 0.01 * ((number + step) % 5)
                fate = {(5, 2): "aborted", (5, 6): "aborted", (6, 0): "failed"}.get(
                    (step, number), "completed"
                )
                attrs = {TOKENS: 100, "rl.reward": number % 2 if number < 4 else 0}
                known = {"uid": step * 100 + number, "step": step, "group": f"{step}-{number // 4}"}
                workers[rank].span("generate", at, end, rank=rank, status=fate, attrs=attrs, **known)
            if step == 5:
                workers[0].refit(5, at + 11.9, at + 12.5, step=5)
            at += 20
        at += 100
    return script.write()


def long_run(folder, steps=520):
    """Step 7 is the slowest. Each step has a refit, and the last has 64 ranks. There are 25 stages."""
    script = Script(folder, length_s=10 * steps + 5000)
    driver = script.process(until=10 * steps, closes=True)
    for step in range(steps):
        at = 10 * step
        driver.step(step, at, at + (9.9 if step == 7 else 5))
        driver.span(f"stage{step % 23}", at, at + (8 if step == 7 else 3), uid=step + 600, step=step)
        for rank in range(64 if step == steps - 1 else 1):
            stages = [("wire_transfer", at + 4, at + 4.5)]
            driver.refit(
                100_000 + step, at + 4, at + 4.6, rank=rank, step=step, stages=stages, wire_gb_per_s=2
            )
    return script.write()


def eventful_run(folder, engines=2, steps=24):
    """Steps of 30 s and a checkpoint of 20 s after every fourth, on sampled engines and four GPUs.

    From step 8 the first engine's KV cache is full. A worker dies in step 11, and the job is launched again.
    From step 17 the function `tests` gives only 0, and the last two steps' loss is NaN.
    """
    script = Script(folder, length_s=5000)
    chance = random.Random(1)
    at = 0
    for script.launch, numbers in (("first", range(12)), ("second", range(11, steps))):
        end = at + 30 * len(numbers) + 20 * sum(step % 4 == 3 for step in numbers[:-1])
        driver = script.process(since=at, until=end, closes=True)
        worker = script.process("Worker", since=at, until=end, closes=script.launch == "second")
        sampler = script.process(since=at, until=end, closes=True)
        sampler.lines[0].otel.data["attrs"]["rl.sampler"] = True
        for step in numbers:
            _eventful_step(driver, worker, step, at, chance, is_nan=step >= steps - 2)
            for second in range(0, 30, 2):
                _sample(sampler, at + second, second < 18, step >= 8, engines, chance)
            at += 30
            if step % 4 == 3 and step != numbers[-1]:
                driver.span("save_checkpoint", at, at + 20, subject="other", key=step)
                for second in range(0, 20, 2):
                    _sample(sampler, at + second, None, False, engines, chance)
                at += 20
        if script.launch == "first":
            worker.record(at - 1, "crash", error="RuntimeError: CUDA error: an illegal memory access")
        at += 60
    return script.write()


def _eventful_step(driver, worker, step, at, chance, is_nan):
    root = driver.step(step, at, at + 30)
    for number in range(32):
        scores = {
            "rl.reward.tests": float(step < 17 and chance.random() < 0.35 + step / 40),
            "rl.reward.format": float(chance.random() < 0.5 + step / 60),
        }
        known = {"uid": step * 100 + number, "step": step, "group": f"{step}-{number // 4}", "task": "code"}
        done = at + chance.uniform(6, 16)
        attrs = scores | {"rl.reward": sum(scores.values())}
        rollout = worker.span("rollout", at, done + 2, status="completed", attrs=attrs, **known)
        worker.span("generate", at, done, rollout, attrs={TOKENS: round((done - at) * (40 + step))})
        worker.span("tool.run", done, done + 1.5, rollout)
        worker.span("judge", done + 1.5, done + 2, rollout)
    figures = {"loss": "nan" if is_nan else chance.gauss(0, 0.1), "entropy": 1 - step / 60, "kl": step / 400}
    driver.span("train.update", at + 18, at + 28, root, attrs=figures)
    worker.refit(
        step, at + 28, at + 30, step=step, stages=[("wire_transfer", at + 28, at + 29.8)], wire_gb_per_s=9
    )


def _sample(sampler, at, is_generating, is_full, engines, chance):
    for number in range(engines):
        load = bool(is_generating) * chance.uniform(0.9, 1) * (1 if is_full and number == 0 else 0.5)
        figures = {"running": round(16 * load), "waiting": round(40 * max(load - 0.6, 0)), "kv_usage": load}
        sampler.record(at, "engine", address=f"10.0.0.{number + 1}:8000", kind="vllm", **figures)
    gpus = [
        {
            "index": index,
            "busy": chance.uniform(0.8, 1) * (is_generating == (index < 2)),
            "used_bytes": 4e10 + 8e9 * index,
        }
        for index in range(4)
    ]
    sampler.record(at, "gpus", gpus=gpus)
