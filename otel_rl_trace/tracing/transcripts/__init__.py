"""`trace_transcript`. With transcripts off, as they are by default, no text is looked at."""

from functools import partial
from typing import Any

from otel_rl_exporters.format.transcripts import FOLDER
from otel_rl_exporters.guard import Guard
from otel_rl_trace.samples.finding import collect
from otel_rl_trace.tracing.pipeline import Pipeline
from otel_rl_trace.tracing.runtime import active
from otel_rl_trace.tracing.scope import current_scope
from otel_rl_trace.tracing.transcripts.files import Files
from otel_rl_trace.tracing.transcripts.keeper import Keeper

_guard = Guard("keeping a transcript")
_started: tuple[Pipeline, Keeper] | None = None


def start(pipeline: Pipeline) -> None:
    global _started
    config, writer = pipeline.config, pipeline.writer
    _started = None
    if config.transcripts and writer is not None:
        files = Files(
            writer.folder / FOLDER, config.transcripts_max_mb << 20, (config.min_free_mb or 0) << 20
        )
        keeper = Keeper(files, pipeline.run_id)
        pipeline.sinks.append(keeper)
        writer.on_check.append(keeper.tend)
        writer.on_close.append(partial(keeper.tend, is_last=True))
        _started = pipeline, keeper


def trace_transcript(target: Any, messages: Any, /) -> None:
    """Offer one rollout's text so far: chat messages, or a string. It does nothing unless transcripts are on.

    trace_transcript(sample, [*prompt, {"role": "assistant", "content": completion}])
    """
    with _guard:
        if (keeper := _keeper()) is None:
            return
        if target is None:
            scope = current_scope()
            rollouts = [span.rollout.id for span in (scope.spans if scope else ()) if span.rollout]
        else:
            rollouts = list(collect(target, {}))
        if len(rollouts) == 1:
            keeper.offer(rollouts[0], messages)


def are_wanted() -> bool:
    """For an integration, which must do no work on text that no one wants."""
    return _keeper() is not None


def _keeper() -> Keeper | None:
    pipeline = active()
    return _started[1] if _started is not None and _started[0] is pipeline and not pipeline.paused else None
