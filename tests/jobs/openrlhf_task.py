"""A reward function and an agent, as OpenRLHF loads them from a user's file."""

import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


def reward_func(queries, prompts, labels):
    return {"rewards": 0.0 if labels == ["hopeless"] else len(queries[0].split()) / 16}


class TwoTurns(AgentInstanceBase):
    def __init__(self):
        self.turns = 0

    async def step(self, states, **kwargs):
        self.turns += 1
        reward = torch.tensor(len(states["action_text"].split()) / 16)
        return {"rewards": reward, "environment_feedback": "", "done": self.turns == 2}


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(TwoTurns)

    async def execute(self, *args, **kwargs):
        return await super().execute(*args, **kwargs)
