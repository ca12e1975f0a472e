"""What tracing adds to the CPU time of an RLlib env runner. Run it with .tools/rllib/bin/python."""

import time

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import otel_rl_trace as rl
from measure import compare, configure


class Idle(gym.Env):
    """It does no work, so that all the time is RLlib's and ours."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config):
        self._length = config["length"]

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self._steps += 1
        return np.float32([0]), 1.0, self._steps == self._length, False, {}


def measure(envs, length, steps):
    config = PPOConfig().environment(Idle, env_config={"length": length})
    config.env_runners(num_envs_per_env_runner=envs).rl_module(model_config={"fcnet_hiddens": [32]})
    runner = SingleAgentEnvRunner(config=config)

    def sample():
        runner.sample(num_timesteps=envs)
        began = time.process_time()
        runner.sample(num_timesteps=steps)
        took = time.process_time() - began
        runner.get_metrics()
        return took

    def traced():
        configure()
        with rl.trace_step(1):
            took = sample()
        rl.reset_trace_for_test()
        return took

    print(f"{envs} envs, episodes of {length} steps; for each env step")
    compare({"untraced": sample, "traced": traced}, rounds=15, count=steps)


measure(envs=64, length=1, steps=256)
measure(envs=1, length=1_000_000, steps=200)
measure(envs=1, length=20, steps=200)
