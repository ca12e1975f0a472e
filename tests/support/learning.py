"""Runs that learn in the ordinary ways, and the same with a fault. The traces are written, not run."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from support.scripted import Script

CODES = {
    "not_finite",
    "updates_do_nothing",
    "false_truncation",
    "logprob_gap_large",
    "reward_constant",
    "failures_rewarded",
    "rollouts_copied",
    "sync_has_no_effect",
    "logprob_gap_jumped",
    "reward_collapsed",
    "entropy_collapsed",
    "length_collapsed",
    "truncation_jumped",
}


@dataclass
class Try:
    """One rollout, as a fault may change it."""

    step: int
    task: str
    group: int
    worker: int
    tokens: int
    scores: dict
    is_truncated: bool = False
    error: str | None = None
    judging_s: float = 0.1


@dataclass
class Learning:
    """`tasks` gives the chance of a right answer by how far the run has come, or None if it is absent."""

    seed: int = 0
    steps: int = 20
    groups: int = 8
    size: int = 4
    workers: int = 1
    tasks: dict = field(default_factory=lambda: {"math": lambda done: 0.3 + 0.3 * done})
    extra: dict = field(default_factory=dict)  # more reward functions, each of a random source and `done`
    spread: float = 1.0  # of the prompts' difficulty, in logits
    noise: float = 0.0  # of a reward that is not only right or wrong
    length: Callable = lambda done: 300
    limit: int = 1500
    entropy: Callable = lambda done: 1 - 0.5 * done
    gap: Callable = lambda done: 0.01
    overflows: float = 0.0
    spoil: Callable = lambda each: None
    spoil_figures: Callable = lambda step, figures: None

    def write(self, folder):
        chance = random.Random(self.seed)
        script = Script(folder, length_s=10 * self.steps + 100)
        workers = [script.process("Worker", until=10 * self.steps, closes=True) for _ in range(self.workers)]
        driver = script.process(until=10 * self.steps, closes=True)
        for step in range(self.steps):
            root = driver.step(step, 10 * step, 10 * step + 10)
            for uid, each in enumerate(self._tries(step, chance), 10_000 * step):
                self.spoil(each)
                _write(workers[each.worker], uid, each)
            done = step / self.steps
            figures = {
                "learning_rate": 1e-6 * min(step / 3, 1 - (step + 1) / self.steps),
                "importance_ratio": 0.9,
                "loss": chance.gauss(0, 0.1),
                "grad_norm": "inf" if chance.random() < self.overflows else chance.lognormvariate(0, 0.5),
                "entropy": self.entropy(done) * chance.lognormvariate(0, 0.1),
                "logprob_gap": self.gap(done) * chance.lognormvariate(0, 0.15),
            }
            self.spoil_figures(step, figures)
            driver.span("train.update", 10 * step + 4, 10 * step + 10, root, attrs=figures)
        return script

    def findings(self, folder):
        with self.write(folder).open() as run:
            return [each for each in run.report()["diagnoses"] if each["severity"] != "info"]

    def _tries(self, step, chance):
        done = step / self.steps
        rates = {task: rate for task, curve in self.tasks.items() if (rate := curve(done)) is not None}
        for group in range(self.groups):
            task = chance.choice(list(rates))
            odds = rates[task] * chance.lognormvariate(0, self.spread)
            usual = self.length(done) * chance.lognormvariate(0, 0.4)
            for _ in range(self.size):
                tokens = min(round(usual * chance.lognormvariate(0, 0.4)) + 1, self.limit)
                is_right = chance.random() < odds / (odds + 1 - rates[task]) and tokens < self.limit
                scores = {"accuracy": is_right + self.noise * chance.gauss(0, 1)}
                scores |= {name: float(score(chance, done)) for name, score in self.extra.items()}
                worker = chance.randrange(self.workers)
                yield Try(step, task, 100 * step + group, worker, tokens, scores, tokens == self.limit)


def _write(worker, uid, each):
    start = 10 * each.step
    total = sum(each.scores.values())
    scores = {f"rl.reward.{name}": score for name, score in each.scores.items() if len(each.scores) > 1}
    attrs = {
        key: value if math.isfinite(value) else str(value)
        for key, value in (scores | {"rl.reward": total}).items()
    }
    own = {"uid": uid, "step": each.step, "group": each.group, "task": each.task, "attrs": attrs}
    root = worker.span(
        "rollout", start, start + 4, status="truncated" if each.is_truncated else "completed", **own
    )
    worker.span("generate", start, start + 3, root, attrs={"gen_ai.usage.output_tokens": each.tokens})
    worker.span("sandbox", start + 3, start + 3.1, root, **({"error": each.error} if each.error else {}))
    worker.span("reward", start + 3.5, start + 3.5 + each.judging_s, root)


def _rising(low, high, middle, steepness):
    return lambda done: low + (high - low) / (1 + math.exp(-steepness * (done - middle)))


def healthy(seed):
    """Noisy, flat, sparse and saturating rewards, a hard task, a warm-up or a curriculum, in any mixture."""
    chance = random.Random(seed)
    between = chance.uniform
    flat, stages, switch, hardest = (
        between(0.1, 0.9),
        chance.randint(2, 4),
        between(0.3, 0.7),
        between(0.25, 0.5),
    )
    learns = _rising(between(0.05, 0.4), between(0.5, 0.9), between(0.2, 0.7), between(4, 12))
    kinds = {
        "learning": {"math": learns},
        "flat": {"math": lambda done: flat},
        "sparse": {"math": lambda done: 0.03 + flat / 20},
        "saturating": {"math": _rising(between(0.2, 0.6), 1, between(0.1, 0.5), between(10, 30))},
        "a hard task": {"math": learns, "proofs": lambda done: 0},
        "an easy task": {"math": learns, "sums": _rising(0.7, 1, 0.1, 30)},
        "warm-up": {"math": lambda done: max(done - 0.25, 0)},
        "harder prompts": {"math": lambda done: hardest + (0.9 - hardest) * (done * stages % 1)},
        "harder tasks": {
            "easy": lambda done: learns(done / switch) if done < switch else None,
            "hard": lambda done: 0.05 + (done - switch) / 2 if done >= switch else None,
        },
    }
    name = chance.choice(list(kinds))
    mastered = _rising(0.2, 1, between(0.05, 0.3), between(15, 40))
    extra = {
        "format": lambda lot, done: lot.random() < mastered(done),
        "overlong_penalty": lambda lot, done: 0,
    }
    growth, decay, gap = chance.choice([0.5, 1, 1, 3]), between(0, 3), chance.choice([0.001, 0.01, 0.03])
    is_learning = name in ("learning", "saturating", "warm-up")
    return name, Learning(
        seed,
        steps=chance.choice([8, 15, 30, 60]),
        groups=chance.choice([2, 4, 8, 16]),
        size=chance.choice([2, 4, 8]),
        workers=chance.choice([1, 1, 4]),
        tasks=kinds[name],
        extra={key: value for key, value in extra.items() if chance.random() < 0.4},
        spread=chance.choice([0, 1, 2]),
        noise=chance.choice([0, 0, 0, 0.3]),
        length=lambda done: 300 * growth**done,
        entropy=lambda done: math.exp(-(decay if is_learning else decay / 3) * done),
        gap=chance.choice([lambda done: gap * (1 + done), lambda done: gap * min(0.1 + 8 * done, 1)]),
        overflows=chance.choice([0, 0, 0.03]),
    )
