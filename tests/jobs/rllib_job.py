"""Trains with RLlib as a user would, knowing nothing of tracing, and writes RLlib's own numbers as JSON.

    python rllib_job.py WORK --algorithm appo --runners 2 --hang step

It joins the cluster at RAY_ADDRESS, or else starts a private one. With `--hang`, the second env of runner 1
writes its episode's id to WORK/hanging in the second iteration or later, and waits for WORK/release.
"""

import argparse
import hashlib
import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np

LONGEST_EPISODE = 12


class Walk(gym.Env):
    """A walk that ends three steps from where it began, or is cut short."""

    observation_space = gym.spaces.Box(-5, 5, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.before_call = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.before_call.pop("reset", lambda: None)()
        self.position = 0
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.before_call.pop("step", lambda: None)()
        self.position += 2 * int(action) - 1
        self.steps += 1
        terminated = abs(self.position) == 3
        truncated = not terminated and self.steps == LONGEST_EPISODE
        return np.float32([self.position]), self.position / 4, terminated, truncated, {}


def callbacks(work, hang, fail):
    from ray.rllib.callbacks.callbacks import RLlibCallback

    class Witness(RLlibCallback):
        """Notes each episode as RLlib's callbacks see it, and plants the faults."""

        def on_episode_end(self, *, episode, prev_episode_chunks=(), env_runner, **others):
            chunks = [episode, *prev_episode_chunks]
            seen = {
                "id": episode.id_,
                "return": float(sum(chunk.get_return() for chunk in chunks)),
                "steps": getattr(episode, "env_t", None) or episode.t,
                "terminated": bool(episode.is_terminated),
                "chunks": len(chunks),
                "runner": env_runner.worker_index,
                "evaluation": env_runner.config.in_evaluation,
            }
            with open(work / "episodes.jsonl", "a") as file:
                file.write(json.dumps(seen) + "\n")

        def on_episode_created(self, *, episode, env_runner, env, env_index, **others):
            is_first_runner = env_runner.worker_index == min(env_runner.config.num_env_runners, 1)
            if env_index != 1 or not is_first_runner or env_runner.config.in_evaluation:
                return
            if not env_runner._weights_seq_no:
                return
            for kind, marker, fault in ((hang, "hanging", wait), (fail, "failed", crash)):
                if kind and not (work / marker).exists():
                    calls = env.envs[1].unwrapped.before_call
                    calls[kind] = lambda fault=fault, marker=marker: fault(work / marker, episode.id_)
                    return

    return Witness


def wait(marker, episode_id):
    marker.write_text(episode_id)
    while not (marker.parent / "release").exists():
        time.sleep(0.05)


def crash(marker, episode_id):
    marker.write_text(episode_id)
    raise ValueError("the simulator fell over")


def two_walkers():
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    class TwoWalkers(MultiAgentEnv):
        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = ["a", "b"]
            self.walks = {agent: Walk() for agent in self.agents}
            self.before_call = self.walks["a"].before_call
            self.observation_spaces = dict.fromkeys(self.agents, Walk.observation_space)
            self.action_spaces = dict.fromkeys(self.agents, Walk.action_space)

        def reset(self, *, seed=None, options=None):
            return {agent: walk.reset(seed=seed)[0] for agent, walk in self.walks.items()}, {}

        def step(self, actions):
            results = {agent: self.walks[agent].step(action) for agent, action in actions.items()}
            observations = {agent: result[0] for agent, result in results.items()}
            rewards = {agent: result[1] for agent, result in results.items()}
            terminated = any(result[2] for result in results.values())
            truncated = not terminated and any(result[3] for result in results.values())
            return observations, rewards, {"__all__": terminated}, {"__all__": truncated}, {}

    return TwoWalkers


def config_of(options):
    from ray.rllib.algorithms.appo import APPOConfig
    from ray.rllib.algorithms.impala import IMPALAConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    if options.algorithm == "ppo":
        config = PPOConfig().training(train_batch_size_per_learner=200, minibatch_size=100, num_epochs=1)
    else:
        config = {"appo": APPOConfig, "impala": IMPALAConfig}[options.algorithm]()
        config.training(train_batch_size_per_learner=40).env_runners(rollout_fragment_length=10)
        config.training(timeout_s_sampler_manager=1)  # by default the driver spins
        config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=200)
    config.environment(Walk).debugging(seed=1).rl_module(model_config={"fcnet_hiddens": [8]})
    config.env_runners(num_env_runners=options.runners, num_envs_per_env_runner=2, sample_timeout_s=600)
    if options.lr:
        config.training(lr=options.lr)
    config.learners(num_learners=options.learners)
    config.reporting(metrics_num_episodes_for_smoothing=10_000)
    config.fault_tolerance(restart_failed_sub_environments=bool(options.fail))
    config.callbacks(callbacks(options.work, options.hang, options.fail))
    if options.multi_agent:
        config.environment(two_walkers(), disable_env_checking=True)
        config.multi_agent(policies={"walker"}, policy_mapping_fn=lambda *args, **kwargs: "walker")
    if options.evaluate:
        config.evaluation(evaluation_interval=2, evaluation_duration=4)
    return config


def numbers_of(result):
    runners = result.get("env_runners", {})
    evaluation = result.get("evaluation", {}).get("env_runners", {})
    return {
        "iteration": result["training_iteration"],
        "learner": {
            key: result.get("learners", {}).get("default_policy", {}).get(key)
            for key in ("total_loss", "entropy", "mean_kl_loss")
        },
        "episodes": runners.get("num_episodes"),
        "env_steps": runners.get("num_env_steps_sampled"),
        "return_mean": runners.get("episode_return_mean"),
        "evaluation_episodes": evaluation.get("num_episodes"),
        "timers": result["timers"],
        "learners": result.get("learners"),
    }


def train(options):
    algorithm = config_of(options).build_algo()
    iterations = [numbers_of(algorithm.train()) for _ in range(options.iterations)]
    algorithm.save_to_path(options.work / "checkpoint")
    weights = algorithm.learner_group.get_weights()
    arrays = [np.asarray(array) for module in weights.values() for array in module.values()]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    if not options.no_stop:
        algorithm.stop()
    return {"iterations": iterations, "weights": digest}


def tune_it(options):
    from ray import tune

    config = config_of(options)
    run_config = tune.RunConfig(
        storage_path=str(options.work / "tune"),
        stop={"training_iteration": options.iterations},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    settings = tune.TuneConfig(num_samples=options.trials)
    grid = tune.Tuner(
        config.algo_class, param_space=config, tune_config=settings, run_config=run_config
    ).fit()
    assert not grid.errors
    return {result.metrics["trial_id"]: numbers_of(result.metrics) for result in grid}


def keep_learners_on_loopback(work):
    """torch's TCP store listens on every address, so they meet through a file."""
    from ray.train.torch import config

    def join(backend, world_rank, world_size, **others):
        import torch.distributed

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            backend, f"file://{work}/store", rank=world_rank, world_size=world_size
        )

    config._setup_torch_process_group = join
    config.get_address_and_port = lambda: ("127.0.0.1", 0)


@contextmanager
def cluster(options):
    if "RAY_ADDRESS" in os.environ:
        yield
        return
    from otel_rl_trace.demo.cluster import private_ray

    with private_ray(num_cpus=max(options.runners + options.learners, options.trials, 1)):
        yield


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--algorithm", choices=["ppo", "appo", "impala"], default="ppo")
    parser.add_argument("--runners", type=int, default=2)
    parser.add_argument("--learners", type=int, default=0)
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--trials", type=int, default=0, help="run this many under Tune")
    parser.add_argument("--hang", choices=["step", "reset"])
    parser.add_argument("--fail", choices=["step", "reset"])
    parser.add_argument("--multi-agent", action="store_true")
    parser.add_argument("--evaluate", action="store_true")
    parser.add_argument("--no-stop", action="store_true", help="leave it to Ray to end the runners")
    return parser.parse_args(arguments)


def main():
    options = parse()
    options.work = options.work.resolve()
    options.work.mkdir(exist_ok=True)
    with cluster(options):
        if options.learners:
            keep_learners_on_loopback(options.work)
        numbers = tune_it(options) if options.trials else train(options)
    (options.work / "numbers.json").write_text(json.dumps(numbers, default=float))


if __name__ == "__main__":
    main()
