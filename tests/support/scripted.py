"""Writes the files of a run whose times are known exactly. Times are seconds from the run's start."""

import itertools
import time
from dataclasses import dataclass
from hashlib import md5

from otel_rl_exporters.format.schema import Otel, OtherLine, RolloutLine, build_produce_batch_id, encode_line
from otel_rl_trace.analysis import Run

_ids = itertools.count(1)


@dataclass
class Made:
    uid: object
    step: int | None
    group: object
    trace: str
    span: str
    subject: str | None
    task: str
    trial: str | None


class Script:
    """`length_s` is how long ago the run began. Its processes beat until now unless told otherwise."""

    def __init__(self, folder, length_s=1000, run="run", launch="first"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.length_s, self.run, self.launch = folder, length_s, run, launch
        self.zero = round(time.time()) - length_s
        self.processes = []

    def process(self, actor=None, host="node1", until=None, closes=False, since=0, blocked=None, **more):
        self.processes.append(Process(self, actor, host, since, until, closes, blocked, more))
        return self.processes[-1]

    def write(self):
        for process in self.processes:
            process.write()
        self.processes = []
        return self.folder

    def open(self, **options):
        return Run.open(self.write(), **options)


class Process:
    def __init__(self, script, actor, host, since, until, closes, blocked, more):
        self.script, self.id, self.lines = script, f"{next(_ids):016x}", []
        self.launch, self.skew_s = script.launch, more.pop("skew_s", 0)
        self.pid = 1000 + len(script.processes)
        attrs = {
            "rl.run.id": script.run,
            "rl.launch.id": script.launch,
            "host.name": host,
            "process.pid": self.pid,
        }
        attrs |= {"ray.role": "worker", "ray.actor.class": actor} if actor else {"ray.role": "driver"}
        attrs |= {"ray.actor.id": more.pop("actor_id")} if "actor_id" in more else {}
        self._record(since, "resource", {"attrs": attrs, "heartbeat_interval_s": 20})
        last = script.length_s if until is None else until
        self._record(
            last, "close" if closes else "heartbeat", more | ({"blocked": blocked} if blocked else {})
        )

    def span(self, name, start, end=None, parent=None, *, uid=None, step=None, group=None, **more):
        """`more`: outcome, error, status, call, rank, model_step, attrs, subject, key, task and trial."""
        if parent is not None:
            uid, group = parent.uid, parent.group
            step = parent.step if step is None else step
            more = {"subject": parent.subject, "task": parent.task, "trial": parent.trial} | more
        subject, task = more.get("subject"), more.get("task", "t")
        key = f"{self.script.run} {self.launch} {subject} {more.get('key', uid)}"
        trace = parent.trace if parent else md5(key.encode()).hexdigest()
        made = Made(uid, step, group, trace, f"{next(_ids):016x}", subject, task, more.get("trial"))
        outcome = more.get("outcome", "error" if "error" in more else "ok")
        ending = ".end" if outcome == "ok" else ".error"
        for kind, stage, at in (("start", ".start", start), ("end", ending, end))[: 1 if end is None else 2]:
            done = kind == "end"
            otel = Otel(1, kind, trace=trace, span=made.span, parent=parent and parent.span, subject=subject)
            otel.outcome, otel.attrs, otel.loop = (
                outcome if done else None,
                more.get("attrs"),
                None if done else 1,
            )
            otel.trial = made.trial
            otel.call = more.get("call") and f"{more['call']:016x}"
            otel.group = None if group is None else str(group)
            common = {"stage": name + stage, "timestamp_s": self._time(at), "train_step": step, "otel": otel}
            common |= {"elapsed_s": round(end - start, 6), "error_msg": more.get("error")} if done else {}
            if subject:
                self.lines.append(OtherLine(**common))
                continue
            common |= {
                "status": more.get("status", "init") if done else "init",
                "worker_rank": more.get("rank"),
            }
            common |= {
                "model_step": more.get("model_step"),
                "produce_batch_id": build_produce_batch_id(step, None, None),
            }
            self.lines.append(RolloutLine(trace_id=f"{task}:{uid}", task_name=task, uid=uid, **common))
        return made

    def step(self, number, start, end=None):
        return self.span("train.step", start, end, step=number, subject="step", key=number)

    def refit(self, version, start, end=None, *, rank=0, step=None, stages=(), **attrs):
        """`stages` has the name, start and end of each."""
        own = {"version": str(version), "backend": "rl_generator", "rank": rank} | attrs
        own = {f"rl.refit.{key}": value for key, value in own.items()}
        cycle = self.span("refit.cycle", start, end, step=step, subject="refit", key=version, attrs=own)
        for name, began, ended in stages:
            self.span(f"refit.{name}", began, ended, cycle, attrs=own | {"rl.refit.stage": name})

    def beat(self, at, **data):
        self._record(at, "heartbeat", data)

    def record(self, at, kind, /, **data):
        self._record(at, kind, data)

    def _time(self, at):
        return round(self.script.zero + at + self.skew_s, 6)

    def _record(self, at, kind, data):
        self.lines.append(OtherLine(timestamp_s=self._time(at), otel=Otel(1, kind, data=data)))

    def write(self):
        for number, line in enumerate(sorted(self.lines, key=lambda line: line.timestamp_s), 1):
            line.otel.writer, line.otel.seq = self.id, number
            prefix = "producer_trace_" if type(line) is RolloutLine else "rl_trace_"
            with (self.script.folder / f"{prefix}{self.id}_000000.jsonl").open("ab") as file:
                file.write(encode_line(line))


def grpo_step(driver, worker, step, start, *, groups=2, size=8, special=None):
    """Rollouts of a 10 s engine call, a 2 s tool and a 1 s judge, each group inside one span over its list.

    `special(uid, rollout_span)` writes what one sample, the last, does instead; it then never returns.
    """
    for group in range(groups):
        call, hangs = next(_ids), special is not None and group == groups - 1
        for member in range(size):
            uid = step * 10_000 + group * size + member
            outer = driver.span(
                "group",
                start,
                None if hangs else start + 14,
                uid=uid,
                step=step,
                group=f"{step}-{group}",
                call=call,
            )
            if hangs and member == size - 1:
                special(uid, driver.span("rollout", start, None, outer))
                continue
            rollout = driver.span("rollout", start, start + 13.5, outer, status="completed")
            request = driver.span("request", start, start + 10.2, rollout)
            worker.span("engine", start + 0.1, start + 10.1, request, rank=0)
            driver.span("tool", start + 10.2, start + 12.2, rollout)
            driver.span("judge", start + 12.3, start + 13.3, rollout, status="completed")
