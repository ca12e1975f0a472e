"""Has one env of three hang and then raise, in each kind of vector that RLlib's runner can have.

    python rllib_vectors.py TRACES

It prints the ids of the episodes that were running, by env, for each kind and fault.
"""

import json
import sys
import time
from pathlib import Path

from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

TRACES = Path(sys.argv[1])
FAULT = TRACES.with_name("fault")
SEED = 10


def late_calls():
    every = b"".join(file.read_bytes() for file in TRACES.glob("producer_trace_*"))
    return every.count(b'"env.step.start"') + every.count(b'"env.reset.start"')


def misbehave(call):
    """The fault is in a file, since the env may be in another process."""
    fault, before = json.loads(FAULT.read_text())
    if fault == f"hang in {call}":
        while late_calls() == before:
            time.sleep(0.05)
    if fault == f"raise in {call}":
        raise ValueError("the simulator fell over")


class Pole(CartPoleEnv):
    is_second = False

    def reset(self, *, seed=None, options=None):
        self.is_second |= seed == SEED + 1
        if self.is_second:
            misbehave("reset")
        return super().reset(seed=seed)

    def step(self, action):
        if self.is_second:
            misbehave("step")
        return super().step(action)


class Poles(CartPoleVectorEnv):
    def step(self, action):
        misbehave("step")
        return super().step(action)


def make(config):
    if "num_envs" in config:
        return Poles(config["num_envs"])
    return Pole()


def sample_with(runner, fault):
    FAULT.write_text(json.dumps([fault, late_calls()]))
    try:
        runner.sample(num_timesteps=3, random_actions=True, force_reset=fault.endswith("reset"))
    except RuntimeError:
        assert fault.startswith("raise")
    return [episode.id_ for episode in runner._ongoing_episodes]


running = {}
for kind in ("sync", "async", "vector_entry_point"):
    config = PPOConfig().environment(make).debugging(seed=SEED)
    config.env_runners(num_envs_per_env_runner=3, gym_env_vectorize_mode=kind)
    runner = SingleAgentEnvRunner(config=config, worker_index=None)
    sample_with(runner, "none")
    faults = ["hang in reset", "hang in step", "raise in step"]
    if kind == "vector_entry_point":
        faults.remove("hang in reset")
    running[kind] = {fault: sample_with(runner, fault) for fault in faults}
    runner.stop()
print(json.dumps(running))
