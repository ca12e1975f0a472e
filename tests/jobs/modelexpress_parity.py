"""Makes the same seeded calls on our recorder and on ModelExpress's, in the environment that has it."""

import itertools
import logging
import random
import sys

from modelexpress.refit import timing as theirs

import otel_rl_trace as rl
from otel_rl_trace import refit as ours

STAGES = [*theirs.REFIT_TIMING_STAGES[3:7], "not a stage"]


class Lines(logging.Handler):
    def emit(self, record):
        self.lines.append((record.levelname, record.getMessage()))


def play(library, seed):
    """Everything that a caller could see."""
    chance, seen = random.Random(seed), []
    ticks = itertools.accumulate(iter(random.Random(seed).random, None))
    logger, handler = logging.Logger("parity"), Lines()
    handler.lines = seen
    logger.addHandler(handler)

    def metadata():
        return {
            chance.choice("abc"): chance.choice([1, 2.5, True, "text", None, [1]])
            for _ in range(chance.randrange(3))
        }

    def options():
        return {
            "status": chance.choice(["ok", "ok", "skipped", "error"]),
            "metadata": metadata(),
            "accumulate_metadata": chance.random() < 0.5,
        }

    def timed(span, depth):
        with span(chance.choice(STAGES), duration_key=chance.choice([None, "a"]), **options()) as more:
            more.update(metadata())
            if depth < 2:
                act(depth + 1)
            if chance.random() < 0.2:
                raise KeyError

    def act(depth=0):
        stage, amount = chance.choice(STAGES), chance.uniform(-1, 5)
        actions = [
            lambda: timed(cycle.span, depth),
            lambda: timed(library.refit_span, depth),
            lambda: cycle.add_duration(stage, amount, **options()),
            lambda: library.add_refit_duration(stage, amount, **options()),
            lambda: cycle.add_metadata(stage, metadata(), accumulate=amount > 2),
            lambda: library.add_refit_metadata(stage, metadata(), accumulate=amount > 2),
            lambda: cycle.mark_not_applicable(
                stage, combined_with=chance.choice([None, *STAGES]), reason=chance.choice([None, "why"])
            ),
            lambda: library.add_refit_bytes(amount * 1e9),
            lambda: library.set_refit_cold(int(amount)),
            lambda: cycle.has_measurements(stage),
            cycle.as_dict,
            lambda: cycle.finish() if amount > 4 else None,
            lambda: cycle.emit(logger) if amount > 4 else None,
        ]
        try:
            seen.append(repr(chance.choice(actions)()))
        except (KeyError, ValueError) as error:
            seen.append(type(error))

    cold = chance.choice([None, True, False])
    cycle = library.RefitTimingRecorder(
        backend="b", version=seed, rank=1, ep_size=2, cold=cold, clock=ticks.__next__
    )
    for _ in range(2):
        with library.use_refit_timing(cycle):
            for _ in range(chance.randrange(15)):
                act()
        act()
    return [*seen, repr(cycle.as_dict()), repr(cycle.emit(logger)), *seen[-1:], next(ticks)]


seeds = range(500)
expected = [play(theirs, seed) for seed in seeds]
assert ours.REFIT_TIMING_STAGES == theirs.REFIT_TIMING_STAGES and set(theirs.__all__) <= set(ours.__all__)
for traced in (False, True):
    rl.configure_trace(rl.TraceConfig(enabled=traced, output_dir=sys.argv[1], min_free_mb=0))
    for seed in seeds:
        assert play(ours, seed) == expected[seed], f"ours differs at seed {seed}"
        assert play(theirs, seed) == expected[seed], f"tracing changed ModelExpress at seed {seed}"
assert rl.trace_stats()["faults"] == 0
