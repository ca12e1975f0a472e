"""What the demo can be told to do wrong. All but a crash are simulated by sleeping."""

from enum import Enum


class Fault(str, Enum):
    HANG = "hang"  # in the last step, one sample never leaves the engine
    CRASH = "crash"  # in the last step, one worker dies with samples in flight
    SLOW_RANK = "slow-rank"  # one worker receives its weights slowly
    SLOW_JUDGE = "slow-judge"  # in each step, judging one sample takes longer than any generation


COMMANDS = {Fault.HANG: "stuck", Fault.CRASH: "stuck", Fault.SLOW_RANK: "refit", Fault.SLOW_JUDGE: "steps"}
