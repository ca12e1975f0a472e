"""The spans of slime's training ranks, and of the actors that stand before its engines."""

from dataclasses import replace

from otel_rl_trace.integrations.functions.hook import Arguments, Hook
from otel_rl_trace.integrations.sync import RankSync
from otel_rl_trace.tracing.block import Block


def update(hook: Hook, arguments: Arguments) -> Block[None]:
    """All that one rank does with a step's rollouts."""
    if arguments["self"].role == "critic":
        return replace(hook, stage=f"{hook.stage}_critic").span()
    return hook.span()


def log_prob(hook: Hook, arguments: Arguments) -> Block[None]:
    """One forward pass, whose prefix is `ref_`, `teacher_`, or nothing for the policy."""
    return replace(hook, stage=f"train.{arguments['store_prefix']}log_prob").span()


def cycle(hook: Hook, arguments: Arguments) -> Block[None]:
    """Gathering, converting and sending alternate bucket by bucket, so they are one stage."""
    actor = arguments["self"]
    args = actor.args
    if args.debug_train_only or args.debug_rollout_only:
        return Block()
    updater = actor.weight_updater
    transport = type(updater).__name__.removeprefix("UpdateWeightFrom").lower()
    return RankSync("wire_transfer", f"slime.{transport}", updater.weight_version + 1, args.rank)


def engine(hook: Hook, arguments: Arguments) -> Block[None]:
    """A request to one engine, in the sync that it is made for."""
    return hook.span(None, **{"slime.engine": arguments["self"].rank})
