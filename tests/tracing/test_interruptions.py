"""What a signal handler or another thread raises is the job's, wherever in our code it lands."""

import _thread
import asyncio
import ctypes
import gc
import itertools
import signal
import threading
import time
from contextlib import AsyncExitStack, ExitStack, suppress

import func_timeout
import pytest
from opentelemetry.context import get_current

import otel_rl_trace as rl
from otel_rl_exporters.interruptions import is_interruption
from otel_rl_trace import refit
from support.common import State, ends, lines
from support.interrupting import assert_consistent, interrupt_at


class Limit(Exception):
    pass


@rl.trace_function("plain")
def plain(sample):
    rl.current_span().set(reward=1.0)
    return sample


@rl.trace_function("generator")
def generator(sample):
    yield 1
    yield 2


@rl.trace_function("coroutine")
async def coroutine(sample):
    async with rl.trace_span(None, "inside"):
        pass


@rl.trace_function("async generator")
async def async_generator(sample):
    yield 1


@rl.trace_function("returns a coroutine")
def returns_a_coroutine(sample):
    return coroutine(sample)


def finish(awaitable):
    """No event loop: its own code is not safe to interrupt."""
    try:
        awaitable.send(None)
    except StopIteration:
        return
    raise AssertionError("it waited")


async def drain(sample):
    async for _ in async_generator(sample):
        pass


def nested():
    with rl.trace_step(1), rl.trace_span([State(1), State(2)], "batch"):
        rl.trace_event(None, "event")


def carried():
    with rl.trace_span(State(), "sender"):
        headers = rl.inject_context()
    with rl.use_context(headers), rl.trace_span(None, "receiver"):
        pass


def failing():
    try:
        with rl.trace_span(State(), "fails"):
            raise KeyError("the job's own")
    except KeyError:
        pass


def a_refit():
    recorder = refit.RefitTimingRecorder(backend="nccl", version=1)
    with refit.use_refit_timing(recorder), recorder.span("wire_transfer"):
        pass
    recorder.add_duration("installation", 0.001)
    recorder.finish()


PROGRAMS = {
    "function": lambda: plain(State()),
    "generator": lambda: list(generator(State())),
    "coroutine": lambda: finish(coroutine(State())),
    "async generator": lambda: finish(drain(State())),
    "awaitable": lambda: finish(returns_a_coroutine(State())),
    "nested": nested,
    "carried": carried,
    "failing": failing,
    "refit": a_refit,
}


# A TimeoutError is the easiest to swallow, since it is an OSError too.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, TimeoutError) for name in PROGRAMS), ("function", Limit), ("generator", KeyboardInterrupt)],
)
def test_a_signal_at_any_point_reaches_the_job_and_leaves_a_whole_trace(
    name, kind, raising, configure, folder
):
    recorder = configure(write_mode="direct", max_events=50 if name == "function" else 10_000)
    raising(signal.SIGUSR1, kind)
    PROGRAMS[name]()
    outside = get_current()
    for point in itertools.count():
        sent, raised = interrupt_at(point, PROGRAMS[name])
        if not sent:
            break
        assert raised is kind, sent
        assert get_current() == outside, sent
    assert point > 100
    assert_consistent(folder)
    kept = recorder.store.get_all_timelines()
    assert sum(map(len, kept.values())) == len(recorder.store.events())


@pytest.mark.parametrize("mode", ["direct", "buffered", "auto"])
@pytest.mark.slow
def test_every_time_limit_round_a_short_traced_function_fires(mode, raising, configure, folder, receiver):
    configure(write_mode=mode, otlp_endpoint=receiver.url)
    raising(signal.SIGALRM, TimeoutError)
    left_for_pytest = signal.setitimer(signal.ITIMER_REAL, 0)[0]
    fired = 0
    gc.collect()
    gc.disable()  # a finalizer of some other test's garbage would swallow the exception
    try:
        for number in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + number * 3e-6)
                deadline = time.monotonic() + 2
                while time.monotonic() < deadline:
                    plain(State(number))
            except TimeoutError:
                fired += 1
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, left_for_pytest)
    assert fired == 200
    assert_consistent(folder)
    assert len(receiver.spans) == len(ends(folder))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_signal_in_the_first_span_which_makes_the_thread_and_the_files(raising, configure, tmp_path):
    raising(signal.SIGUSR1, TimeoutError)
    for point in itertools.count():
        folder = tmp_path / str(point)
        folder.mkdir()
        configure(output_dir=folder, write_mode="direct")
        sent, raised = interrupt_at(point, PROGRAMS["function"])
        if not sent:
            break
        assert raised is TimeoutError, sent
        PROGRAMS["function"]()
        assert_consistent(folder, collect=False)
    assert point > 100


def test_otlp_gets_each_span_once_wherever_a_signal_comes(raising, configure, folder, receiver):
    configure(write_mode="direct", otlp_endpoint=receiver.url)
    raising(signal.SIGUSR1, TimeoutError)
    PROGRAMS["function"]()
    for point in itertools.count():
        sent, raised = interrupt_at(point, PROGRAMS["function"])
        if not sent:
            break
        assert raised is TimeoutError, sent
    assert_consistent(folder)
    received = sorted(span.span for span in receiver.spans)
    assert received == sorted(line["otel"]["span"] for line in ends(folder))


def test_a_class_thrown_into_a_thread_reaches_it(configure, folder):
    """This is how stopit's ThreadingTimeout and its kin do it."""
    configure()
    plain(State())  # starts our thread, to which Python could misdirect a throw: see the next test
    ready = threading.Semaphore(0)
    caught = []

    def work():
        for _ in range(50):
            try:
                ready.release()
                deadline = time.monotonic() + 2
                while time.monotonic() < deadline:
                    plain(State())
            except Limit:
                caught.append(1)

    thread = threading.Thread(target=work)
    thread.start()
    for _ in range(50):
        assert ready.acquire(timeout=30)
        time.sleep(0.002)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(Limit))
    thread.join()
    assert len(caught) == 50
    assert_consistent(folder)


def test_a_throw_that_python_misdirects_to_our_new_thread_does_not_end_it(configure, folder, monkeypatch):
    start = _thread.start_new_thread

    def start_with_a_throw(function, arguments):
        launcher, _ = arguments

        def run():
            with suppress(StopIteration):
                launcher.throw(Limit())

        return start(run, ())

    monkeypatch.setattr(_thread, "start_new_thread", start_with_a_throw)
    configure(write_mode="buffered")
    plain(State())
    assert_consistent(folder)
    assert len(lines(folder)) == 2


def test_func_timeout_stops_a_traced_function(configure, folder):
    configure()
    threads = []

    def endless():
        threads.append(threading.current_thread())
        while True:
            plain(State())

    for _ in range(5):
        with pytest.raises(func_timeout.FunctionTimedOut):
            func_timeout.func_timeout(0.02, endless)
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
    assert_consistent(folder)


def test_a_handler_that_uninstalls_itself_is_still_told_from_a_fault(captured):
    def handler(signum, frame):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        raise Limit("time is up")

    def slow_getter():
        signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(Limit):
        rl.trace_function("judge", target_getter=slow_getter)(lambda: None)()
    assert rl.trace_stats()["faults"] == 0


@pytest.mark.parametrize("cause", ["raise ValueError", "raise ValueError('x')", "1 / 0", "next(iter(()))"])
def test_an_ordinary_error_is_not_taken_for_an_interruption(cause):
    with pytest.raises(Exception) as raised:
        exec(cause)
    assert not is_interruption(raised.value)


def test_blocks_work_in_exit_stacks_and_survive_a_look_at_their_exit(captured):
    async def stacked():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(rl.trace_span(State(), "async"))

    with ExitStack() as stack:
        block = rl.trace_span(State(), "sync")
        stack.enter_context(block)
        assert hasattr(block, "__exit__")
        asyncio.run(stacked())
    assert captured.stages == ["sync.start", "async.start", "async.end", "sync.end"]
