"""Random programs can observe nothing that tells a traced run from an untraced one."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import random
import sys
from collections.abc import Sequence

import pytest

import otel_rl_trace as rl
from otel_rl_trace.testing import capture
from support.common import State

SEEDS = int(os.getenv("PROPERTY_SEEDS", "300"))
ERRORS = [ValueError, KeyError, TimeoutError, StopIteration, StopAsyncIteration, asyncio.CancelledError]
variable = contextvars.ContextVar("variable", default=None)


class Stop(BaseException):
    pass


class Dataset(Sequence):
    """Each read draws a random number, as augmentation does."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"uid": range(50)[index], "noise": random.random()}


class Proxy:
    def __getattr__(self, name):
        return random.random()


class Program:
    """A random tree of calls. `seen` is all that it could observe."""

    def __init__(self, seed, traced):
        self.dice = random.Random(seed)
        self.traced = traced
        self.seen = []
        self.tasks = []

    def odd_value(self):
        cycle = []
        cycle.append(cycle)
        uid = self.dice.randrange(5)
        values = [
            State(uid),
            [State(uid), State(9)],
            {"uid": uid},
            {"uid": [1]},
            Dataset(),
            [Proxy()],
            Proxy(),
        ]
        values += [iter([State(uid)]), cycle, None, float("nan"), 10**400, "\ud800", b"\xff", State]
        return self.dice.choice(values)

    def describe(self, value):
        if isinstance(value, BaseException):
            arguments = [self.describe(argument) for argument in value.args]
            return type(value), arguments, type(value.__cause__), value.__suppress_context__
        if type(value) is type(iter([])):
            return value.__length_hint__()
        return repr(value) if type(value) in (State, dict, int, str, type(None)) else type(value).__name__

    def note(self, *facts):
        self.seen.append((*map(self.describe, facts), random.random(), variable.get(), sys.exc_info()[0]))

    def decorate(self, function):
        if self.traced:
            function = rl.trace_function(function.__name__)(function)
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        self.seen.append(
            (function.__name__, str(inspect.signature(function)), [is_(function) for is_ in kinds])
        )
        return function

    def block(self):
        attribute = self.odd_value()
        target = self.dice.choice([None, State(1), [State(1), State(2)]])
        return rl.trace_span(target, "block", extra=attribute) if self.traced else contextlib.nullcontext()

    def body(self, depth):
        """What any function does between its yields and awaits."""
        roll = self.dice.random()
        if roll < 0.15:
            raise self.dice.choice([*ERRORS, Stop])(self.dice.randrange(100))
        if roll < 0.3:
            variable.set(self.dice.randrange(100))
        elif roll < 0.8 and depth:
            with self.block():
                self.dice.choice([self.call_function, self.use_generator])(depth - 1)

    async def async_body(self, depth):
        await asyncio.sleep(0)
        self.body(depth)
        if depth and self.dice.random() < 0.7:
            async with self.block():
                await self.dice.choice([self.await_coroutine, self.use_async_generator])(depth - 1)

    @contextlib.contextmanager
    def watching(self):
        """Note an exception, and let some go on up."""
        try:
            yield
        except BaseException as error:
            self.note(error)
            if isinstance(error, GeneratorExit) or self.dice.random() < 0.3:
                raise

    def call_function(self, depth):
        @self.decorate
        def function(first, *, second=None):
            self.body(depth)
            return first

        given = self.odd_value()
        with self.watching():
            self.seen.append(function(given, second=self.odd_value()) is given)
        self.note(given)

    def use_generator(self, depth):
        @self.decorate
        def generator(first):
            for number in range(3):
                with self.watching():
                    self.note((yield number))
                self.body(depth)
            return first

        running = generator(self.odd_value())
        with self.watching(), contextlib.closing(running):
            self.note(next(running))
            for _ in range(self.dice.randrange(4)):
                if self.dice.random() < 0.3:
                    self.note(running.throw(KeyError("thrown")))
                else:
                    self.note(running.send(self.dice.randrange(100)))

    async def await_coroutine(self, depth):
        @self.decorate
        async def coroutine(first):
            with self.watching():
                await self.async_body(depth)
            return first

        with self.watching():
            if self.dice.random() < 0.5:
                self.note(await coroutine(self.odd_value()))
                return
            tasks = [asyncio.ensure_future(coroutine(self.odd_value())) for _ in range(2)]
            self.tasks += tasks
            for _ in range(self.dice.randrange(3)):
                await asyncio.sleep(0)
            tasks[0].cancel()
            self.note(*await asyncio.gather(*tasks, return_exceptions=True))

    async def use_async_generator(self, depth):
        @self.decorate
        async def async_generator(first):
            for number in range(3):
                with self.watching():
                    self.note((yield number))
                await self.async_body(depth)

        running = async_generator(self.odd_value())
        with self.watching():
            async with contextlib.aclosing(running):
                self.note(await anext(running))
                for _ in range(self.dice.randrange(4)):
                    if self.dice.random() < 0.3:
                        self.note(await running.athrow(KeyError("thrown")))
                    else:
                        self.note(await running.asend(self.dice.randrange(100)))

    async def main(self):
        for start in (self.await_coroutine, self.use_async_generator):
            with contextlib.suppress(BaseException):
                await start(3)
        while self.tasks:  # or the loop would cancel what is left in no fixed order
            await asyncio.gather(self.tasks.pop(), return_exceptions=True)
        for start in (self.call_function, self.use_generator):
            with contextlib.suppress(BaseException):
                start(3)

    def run(self):
        random.seed(0)
        asyncio.run(self.main())
        return self.seen, random.getstate()


@pytest.mark.parametrize("first", range(0, SEEDS, 100))
def test_a_random_program_sees_the_same_traced_and_untraced(first):
    names = set()
    for seed in range(first, first + 100):
        untraced = Program(seed, traced=False).run()
        with capture() as captured:
            traced = Program(seed, traced=True).run()
            assert rl.trace_stats()["faults"] == 0, seed
        assert traced == untraced, seed
        kinds = [(event.otel["span"], event.otel["kind"]) for event in captured.events]
        assert {span for span, kind in kinds if kind == "start"} <= {s for s, kind in kinds if kind == "end"}
        names |= {span.name for span in captured.spans}
    assert names == {"function", "generator", "coroutine", "async_generator", "block"}
