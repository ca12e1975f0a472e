import otel_rl_trace as rl
from otel_rl_trace.integrations import HeldSpan
from support.common import ancestry, ends, name_of


def test_a_held_span_is_current_only_when_asked_and_ends_once(configure, folder):
    configure()
    step = HeldSpan()
    episode = HeldSpan()
    step.start_step(4)
    step.stay_current()
    episode.start({"uid": 1}, "rollout")
    with rl.trace_span(None, "sample"), episode.current(), rl.trace_span(None, "act"):
        episode.handle.set(reward=2.0)
    step.end()
    assert not rl.current_span().spans
    episode.end(ValueError("the environment broke"))
    episode.end()
    assert ancestry(folder, "act") == [["rollout", "act"]]
    assert ancestry(folder, "sample") == [["train.step", "sample"]]
    (line,) = [line for line in ends(folder) if name_of(line) == "rollout"]
    assert (line["stage"], line["train_step"], line["otel"]["attrs"]["rl.reward"]) == (
        "rollout.error",
        4,
        2.0,
    )


def test_with_tracing_off_it_does_nothing():
    span = HeldSpan()
    span.start({"uid": 1}, "rollout")
    with span.current():
        assert not span.is_open and not rl.current_span().spans
    span.end()
