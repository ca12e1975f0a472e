"""Runs with known times, for the viewer."""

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
