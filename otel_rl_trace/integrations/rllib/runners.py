"""The hooks of an env runner: sampling, its episodes, its calls to the envs, and loading weights."""

import sys
import time
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from otel_rl_exporters.format.attributes import BACKGROUND
from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.rllib import env_calls, episodes
from otel_rl_trace.integrations.rllib.blocks import Under
from otel_rl_trace.refit import RefitTimingRecorder
from otel_rl_trace.tracing import rank
from otel_rl_trace.tracing.block import Block
from otel_rl_trace.tracing.handle import SpanHandle


class _State:
    """What we keep for one runner."""

    def __init__(self) -> None:
        self.episodes = episodes.Episodes()
        self.idle_since: float | None = None
        self.usual_step = env_calls.Usual()
        self.usual_reset = env_calls.Usual()
        self.is_reset_due = False


_states: WeakKeyDictionary[Any, _State] = WeakKeyDictionary()


class Sampling(Under):
    """One `sample` call. Between two, the runner's episodes are paused."""

    def __init__(self, hook: Hook, arguments: Arguments) -> None:
        runner = arguments["self"]
        self._state = _state_of(runner)
        fields = {"worker_rank": runner.worker_index}
        if (
            runner.worker_index
            and episodes.is_asynchronous(runner.config)
            and not runner.config.in_evaluation
        ):
            fields[BACKGROUND] = True
        super().__init__(None, hook.span(None, _sampled, **fields))

    def open(self) -> None:
        state = self._state
        if state.idle_since is not None:
            state.episodes.paused_s += time.monotonic() - state.idle_since
        super().open()

    def close(self, error: BaseException | None) -> None:
        self._state.idle_since = time.monotonic()
        super().close(error)


class _Loading(Block[None]):
    """One runner's cycle of a refit."""

    _recorder: RefitTimingRecorder | None = None
    _stage: AbstractContextManager[Any] | None = None

    def __init__(self, runner: Any, version: int) -> None:
        self._backend = "rllib.evaluation" if runner.config.in_evaluation else "rllib"
        self._rank = runner.worker_index
        self._version = version

    def open(self) -> None:
        self._recorder = RefitTimingRecorder(backend=self._backend, version=self._version, rank=self._rank)
        stage = self._recorder.span("installation")
        stage.__enter__()
        self._stage = stage

    def close(self, error: BaseException | None) -> None:
        stage = self._stage
        self._stage = None
        if stage is not None:
            stage.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]
        if self._recorder is not None:
            self._recorder.finish()


def make_env(hook: Hook, arguments: Arguments) -> Block[None]:
    """A runner makes its envs as it starts, and again while it handles an error of theirs."""
    if index := arguments["self"].worker_index:  # 0 is the local runner, in the algorithm's process
        rank.declare(index)
    if (call := env_calls.current()) is not None:
        call.close(sys.exc_info()[1])
    return Block()


def new_episode(hook: Hook, arguments: Arguments) -> Block[None]:
    """An episode is about to be replaced, since it is done or since all envs are reset."""
    runner = arguments["self"]
    env_index = arguments["env_index"]
    state = _state_of(runner)
    episode = (arguments.get("episodes") or episodes.ongoing(runner))[env_index]
    if episode is not None and episode.is_done:
        state.is_reset_due = True
        state.episodes.record(runner, env_index, episode)
    state.episodes.begin(runner, env_index)
    return Block()


def env_call(hook: Hook, arguments: Arguments) -> Block[None]:
    """A step or a reset. A step in which the vector resets an env may take as long as a reset."""
    runner = arguments["self"]
    if not episodes.ongoing(runner):
        return Block()
    state = _state_of(runner)
    usual = state.usual_step
    if state.is_reset_due or hook.stage == env_calls.RESET:
        usual = state.usual_reset
    state.is_reset_due = False
    return env_calls.EnvCall(runner, state.episodes, usual)


def load_weights(hook: Hook, arguments: Arguments) -> Block[None]:
    """`set_state` is a refit when it brings a runner that samples weights that it will load."""
    runner = arguments["self"]
    state = arguments["state"]
    if runner.env is None or "rl_module" not in state:
        return Block()
    version = state.get(episodes.VERSION, 0)
    if 0 < version <= runner._weights_seq_no:
        return Block()
    return _Loading(runner, version)


def _state_of(runner: Any) -> _State:
    state = _states.get(runner)
    if state is None:
        state = _State()
        _states[runner] = state
    return state


def _sampled(span: SpanHandle, chunks: Any) -> None:
    span.set(**{"rllib.env_steps": sum(map(len, chunks))})
