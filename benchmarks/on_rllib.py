"""What tracing adds to a whole PPO iteration, and to an env runner. Run it with .tools/rllib/bin/python."""

import time

import gymnasium as gym
import numpy as np

import otel_rl_trace as rl
from measure import compare, configure
from otel_rl_trace.demo.cluster import private_ray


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
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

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


def iterations():
    """PPO on CartPole as RLlib sets it up, but with 1,000 env steps an iteration and no remote runner."""
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    algorithm = config.training(train_batch_size_per_learner=1000).build_algo()

    def train():
        began = time.perf_counter()
        algorithm.train()
        return time.perf_counter() - began

    def traced():
        configure()
        took_s = train()
        assert rl.trace_stats()["events_written"] > 0
        rl.reset_trace_for_test()
        return took_s

    train()
    compare({"a PPO iteration, in wall time": train, "traced": traced}, rounds=21, unit=("s", 1))


with private_ray():
    iterations()
    measure(envs=64, length=1, steps=256)
    measure(envs=1, length=1_000_000, steps=200)
    measure(envs=1, length=20, steps=200)
