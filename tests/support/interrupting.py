"""Sends a real signal at a chosen point of a program."""

import collections
import gc
import inspect
import itertools
import json
import signal
import sys
from pathlib import Path

from opentelemetry.baggage.propagation import W3CBaggagePropagator

import otel_rl_trace as rl


def interrupt_at(point, program):
    """Run `program` with a real signal at its n-th call or return. Whether it was sent, and what came out."""
    countdown = itertools.count(point, -1)
    sent = []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(countdown) <= 0 and not is_beyond_us(frame):
            sent.append(frame.f_code)
            signal.raise_signal(signal.SIGUSR1)

    gc.disable()  # a finalizer of some other test's garbage would swallow the exception
    try:
        sys.setprofile(profile)
        program()
        sys.setprofile(None)
    except BaseException as error:
        sys.setprofile(None)
        return sent, type(error)
    finally:
        gc.enable()
    return sent, None


def is_beyond_us(frame):
    """Python ignores what is raised in a finalizer, and OpenTelemetry's baggage parser catches everything."""
    if frame.f_code is W3CBaggagePropagator.extract.__code__:
        return True
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    if sys.version_info < (3, 11) and is_generator and frame.f_lasti >= 0:
        return True  # there, an error from a profiler skips the generator's `finally`, as no signal does
    is_closing_a_generator = frame.f_code.co_name == "<genexpr>" and frame.f_lasti > 4
    while frame is not None:
        if frame.f_code.co_filename.endswith(("weakref.py", "_weakrefset.py")):
            return frame.f_code.co_name in ("remove", "_remove", "__call__")
        frame = frame.f_back
    return is_closing_a_generator


def assert_consistent(folder, collect=True):
    if collect:  # a refit that was never finished ends when its recorder goes
        gc.collect()
    assert rl.flush_trace(10)
    stats = rl.trace_stats()
    assert (stats["open_spans"], stats["faults"], stats["events_dropped"]) == (0, 0, 0)
    # The writer's thread may be in the middle of a record. A span's line that is cut fails below.
    whole = [line for file in Path(folder).glob("*.jsonl") for line in file.read_bytes().split(b"\n")[:-1]]
    events = [line["otel"] for line in map(json.loads, whole) if "span" in line["otel"]]
    assert len(events) == stats["events"] == stats["events_written"]
    counts = collections.Counter((otel["span"], otel["kind"]) for otel in events)
    assert set(counts.values()) == {1}
    started = {span for span, kind in counts if kind == "start"}
    assert started == {span for span, kind in counts if kind == "end"}
