"""Writes the files of a large made-up run, far faster than tracing one would."""

import math
import random
from bisect import bisect_right
from collections import Counter
from pathlib import Path

from otel_rl_exporters.format.schema import Link, Otel, OtherLine, RolloutLine, encode_line
from otel_rl_exporters.format.shard_names import shard_name
from otel_rl_exporters.jsonl.shards import SHARD_BYTES

EVENTS_A_ROLLOUT = 10
STEP_S = 60.0
EPOCH = 1_790_000_000.0


class Writer:
    def __init__(self, folder, number, epoch):
        self.folder, self.id, self.seq, self.lines = Path(folder), f"{number + 1:016x}", 0, []
        self.shards = Counter()
        attrs = {"rl.run.id": "synthetic", "rl.launch.id": "1", "host.name": f"node{number // 8}"}
        self.record(
            epoch, "resource", {"attrs": attrs | {"process.pid": number}, "heartbeat_interval_s": 5.0}
        )

    def record(self, at, kind, data):
        self.lines.append(OtherLine(timestamp_s=at, otel=Otel(1, kind, data=data)))

    def flush(self, until=math.inf):
        """Write the lines that are no later than `until`."""
        self.lines.sort(key=lambda line: line.timestamp_s)
        count = bisect_right(self.lines, until, key=lambda line: line.timestamp_s)
        due = self.lines[:count]
        del self.lines[:count]
        for line in due:
            self.seq += 1
            line.otel.writer, line.otel.seq = self.id, self.seq
        for prefix, kind in (("producer_trace_", RolloutLine), ("rl_trace_", OtherLine)):
            with open(self.folder / shard_name(prefix, self.id, self.shards[prefix]), "ab") as file:
                file.writelines(encode_line(line) for line in due if type(line) is kind)
                self.shards[prefix] += file.tell() >= SHARD_BYTES


class Synthetic:
    """Each rollout has five nested spans over two processes. `step()` appends one more train step."""

    def __init__(self, folder, *, rollouts=8192, writers=16, epoch=EPOCH, step_s=STEP_S):
        self.epoch = epoch
        self.step_s = step_s
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.writers = [Writer(folder, number, epoch) for number in range(writers)]
        self.rollouts, self.steps, self.random = rollouts, 0, random.Random(0)

    def step(self, hang=0):
        self.plan_step(hang)
        for writer in self.writers:
            writer.flush()

    def plan_step(self, hang=0):
        """Make its lines without writing them. With `hang`, that many rollouts stay in the engine."""
        step, began, driver = self.steps, self.epoch + self.steps * self.step_s, self.writers[0]
        length = self.step_s * 59 / 60
        self.steps += 1
        link = Link(self._hex(128), self._hex(64))
        for stage, at, elapsed in (("start", began, None), ("end", began + length, length))[
            : 1 if hang else 2
        ]:
            otel = Otel(1, stage, trace=link.trace, span=link.span, subject="step", outcome=elapsed and "ok")
            driver.lines.append(
                OtherLine(
                    stage=f"train.step.{stage}", timestamp_s=at, train_step=step, elapsed_s=elapsed, otel=otel
                )
            )
        for number in range(self.rollouts):
            self._rollout(step, number, began, link, number < hang)
        for writer in self.writers:
            writer.record(began + length, "heartbeat", {"events": writer.seq, "open": 0})

    def trickle(self, rollouts):
        """More rollouts in the last step."""
        step, link = self.steps - 1, Link(self._hex(128), self._hex(64))
        for number in range(rollouts):
            self._rollout(step, number, self.epoch + step * self.step_s, link, False)
        for writer in self.writers:
            writer.flush()

    def _hex(self, bits):
        return f"{self.random.getrandbits(bits):0{bits // 4}x}"

    def _rollout(self, step, number, began, link, hangs):
        uid, trace = self.random.getrandbits(128), self._hex(128)
        rank = number % (len(self.writers) - 1)
        driver, worker = self.writers[0], self.writers[1 + rank]
        scale = self.step_s / STEP_S
        start = began + self.random.random() * scale
        engine = min(self.random.lognormvariate(1.5, 0.7), 50)
        batch = f"train_step={step}/model_step={step}/producer_future_step=none"

        def span(writer, name, parent, offset, length, attrs=None):
            span_id = self._hex(64)
            offset, length = offset * scale, length * scale
            for kind, at, elapsed in (("start", offset, None), ("end", offset + length, round(length, 6))):
                otel = Otel(1, kind, trace=trace, span=span_id, parent=parent, group=f"{step}-{number // 8}")
                otel.links = None if parent else [link]
                if elapsed is not None:
                    otel.outcome, otel.attrs = "ok", attrs
                if elapsed is None or not hangs:
                    status = "init" if elapsed is None else "completed"
                    writer.lines.append(
                        RolloutLine(
                            f"gsm8k:{uid}", f"{name}.{kind}", round(start + at, 6), status, "gsm8k", uid,
                            None, step, step, None, batch, None if writer is driver else rank, elapsed,
                            None, otel,
                        )
                    )  # fmt: skip
            return span_id

        root = span(driver, "rollout", None, 0, engine + 0.5)
        request = span(driver, "controller.generate", root, 0.01, engine + 0.2)
        served = span(worker, "worker.generate", request, 0.1, engine + 0.05)
        span(
            worker, "engine.generate", served, 0.11, engine, {"gen_ai.usage.output_tokens": int(engine * 40)}
        )
        if not hangs:
            span(driver, "judge", root, engine + 0.25, 0.2, {"rl.reward": self.random.random()})


def write_run(folder, events, *, rollouts=8192, writers=16, hang=1):
    """About `events` events, ending in a step that hangs."""
    run = Synthetic(folder, rollouts=rollouts, writers=writers)
    steps = -(-events // (rollouts * EVENTS_A_ROLLOUT))
    for step in range(steps):
        run.step(hang if step == steps - 1 else 0)
    return run


def as_xtuner_writes(folder, copy):
    """The same rollouts with only XTuner's fourteen keys."""
    Path(copy).mkdir()
    for shard in Path(folder).glob("producer_trace_*"):
        with shard.open("rb") as lines, Path(copy, shard.name).open("wb") as file:
            file.writelines(line.partition(b',"otel":')[0] + b"}\n" for line in lines)
