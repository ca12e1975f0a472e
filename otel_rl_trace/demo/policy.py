"""The task and the model: learn to map each token to the next one, from rewards alone."""

import math
import random
import statistics
from array import array
from dataclasses import dataclass, field

VOCABULARY = 8
PROMPT_TOKENS = 4
WEIGHT_BYTES = 8 * 2**20  # the logits, padded so that sending them takes measurable time
_LEARNING_RATE = 0.35


@dataclass
class Sample:
    uid: int
    group_id: int
    prompt: list[int]
    task_name: str = "next-token"
    status: str = "init"
    model_step: int | None = None
    response: list[int] = field(default_factory=list)
    reward: float = 0.0
    fault: str | None = None


def score(sample: Sample) -> float:
    """The share of the response that is right."""
    pairs = zip(sample.prompt, sample.response, strict=True)
    return sum(answer == (token + 1) % VOCABULARY for token, answer in pairs) / PROMPT_TOKENS


class Policy:
    """A table of logits, with a row for each input token."""

    def __init__(self) -> None:
        self.logits = array("d", [0.0] * VOCABULARY**2)

    def to_bytes(self) -> bytes:
        return self.logits.tobytes().ljust(WEIGHT_BYTES, b"\0")

    def load(self, weights: bytes) -> None:
        self.logits = array("d", weights[: VOCABULARY**2 * self.logits.itemsize])

    def probabilities(self, token: int) -> list[float]:
        weights = [math.exp(logit) for logit in self.logits[token * VOCABULARY : (token + 1) * VOCABULARY]]
        return [weight / sum(weights) for weight in weights]

    def respond(self, prompt: list[int], chance: random.Random) -> list[int]:
        return [chance.choices(range(VOCABULARY), self.probabilities(token))[0] for token in prompt]

    def improve(self, groups: list[list[Sample]]) -> None:
        """One policy-gradient step. As in GRPO, a sample's advantage is its standing in its own group."""
        before = [self.probabilities(token) for token in range(VOCABULARY)]
        for group in filter(None, groups):
            rewards = [sample.reward for sample in group]
            mean = statistics.fmean(rewards)
            spread = statistics.pstdev(rewards) + 1e-6
            for sample in group:
                step = _LEARNING_RATE * (sample.reward - mean) / spread / math.sqrt(len(group))
                for token, answer in zip(sample.prompt, sample.response, strict=True):
                    for other, probability in enumerate(before[token]):
                        self.logits[token * VOCABULARY + other] += step * ((other == answer) - probability)
