"""Faults and healthy runs in real gloo, TRL, RLlib and Ray jobs. Each imports its framework itself."""

import asyncio
import itertools
import os
import signal
import time

from otel_rl_trace import trace_runtime_env, trace_span, trace_step

from .incident import fault, healthy
from .jobs import Plan, in_process, in_thread, next_line, started, train

IN_TORCH = {"heavy": True, "environment": "torch", "timeout_s": 400}
IN_TRL = IN_TORCH | {"environment": "trl"}
IN_RLLIB = IN_TORCH | {"environment": "rllib"}
ON_RAY = {"heavy": True, "timeout_s": 300}


def gloo_job(scene, ranks, run):
    """Each rank calls `run(plan, rank, learn)`, where `learn()` is one batch of a DDP model."""
    import torch
    import torch.distributed as dist

    plan = Plan(scene)
    plan.ranks = ranks
    plan.bad_rank %= ranks
    plan.bad_step += 3

    def start(rank):
        # torch's TCP store listens on every address, so they meet through a file.
        os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        scene.trace()
        dist.init_process_group("gloo", f"file://{scene.folder}/store", rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

        def learn():
            time.sleep(plan.length_s())
            model(torch.ones(4)).sum().backward()

        for _ in range(2):  # DDP sets itself up in these
            learn()
        run(plan, rank, learn)

    for process in [in_process(start, rank) for rank in range(ranks)]:
        process.join()


@fault(**IN_TORCH)
def gloo_rank_hangs_between_steps(scene):
    def run(plan, rank, learn):
        for step in itertools.count():
            with trace_step(step):
                learn()
            if (rank, step) == (plan.bad_rank, plan.bad_step):
                plan.blame_rank(code="rank_never_arrived", says=next_line())
                time.sleep(3600)

    gloo_job(scene, 2, run)


@fault(**IN_TORCH)
def gloo_rank_hangs_inside_the_one_span(scene):
    """Both are in the same stage, and only their counts of collectives differ."""

    def run(plan, rank, learn):
        for step in itertools.count():
            with trace_step(step):
                if (rank, step) == (plan.bad_rank, plan.bad_step):
                    plan.blame_rank(code="rank_never_arrived", says=next_line())
                    time.sleep(3600)
                learn()

    gloo_job(scene, 2, run)


@fault(**IN_TORCH)
def gloo_rank_runs_out_of_batches(scene):
    def run(plan, rank, learn):
        for step in itertools.count():
            is_short = (rank, step) == (plan.bad_rank, plan.bad_step)
            with trace_step(step), trace_span(None, plan.update):
                for _ in range(plan.turns - is_short):
                    with trace_span(None, plan.collective):
                        learn()
            if is_short:
                plan.blame_rank(code="ranks_uneven")
                time.sleep(3600)

    gloo_job(scene, 3, run)


@healthy(fail_after_s=30, **IN_TORCH)
def gloo_with_checkpoints_on_rank_0(scene):
    def run(plan, rank, learn):
        for step in range(30):
            with trace_step(step):
                with trace_span(None, plan.collective):
                    learn()
                if rank == 0 and step % 12 == 11:
                    plan.blocking_stage("checkpoint", units=150)

    gloo_job(scene, 3, run)


def trl_job(scene, reward, steps):
    """GRPO on a one-layer random model."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from trl import GRPOConfig, GRPOTrainer

    scene.trace()
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", "<unk>", "6", "7", "42"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, **shape))
    settings = GRPOConfig(
        scene.folder / "output_dir",
        max_steps=steps,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": ["6 7 " * length for length in range(1, 7)]})
    GRPOTrainer(model, reward, settings, prompts, prompts, processing_class=tokenizer).train()


@fault(**IN_TRL)
def trl_reward_hangs(scene):
    calls = itertools.count()
    bad_call = scene.random.randint(3, 8)

    def verify(completions, **columns):
        if next(calls) == bad_call:
            victims = [{"stage": "rollout"}]
            scene.planted(culprit={"stage": "reward.verify"}, victims=victims, says=next_line())
            time.sleep(3600)
        return [float("42" in text) for text in completions]

    trl_job(scene, verify, 100)


@healthy(fail_after_s=30, **IN_TRL)
def trl_with_validation_and_checkpoints(scene):
    def verify(completions, **columns):
        time.sleep(0.2 * scene.random.lognormvariate(0, 0.7))
        return [float("42" in text) for text in completions]

    trl_job(scene, verify, 22)


def rllib_job(scene, before_step, iterations):
    """PPO on CartPole, with two env runners. Each calls `before_step(runner, env_steps)`."""
    from otel_rl_trace.demo.cluster import private_ray

    scene.trace()
    with private_ray(num_cpus=4, runtime_env=trace_runtime_env()):
        from gymnasium.envs.classic_control import CartPoleEnv
        from ray.rllib.algorithms.ppo import PPOConfig

        class Pole(CartPoleEnv):
            def __init__(self, config):
                super().__init__()
                self.runner = getattr(config, "worker_index", 0)
                self.steps = itertools.count()

            def step(self, action):
                before_step(self.runner, next(self.steps))
                return super().step(action)

        config = PPOConfig().environment(Pole).rl_module(model_config={"fcnet_hiddens": [8]})
        config.training(train_batch_size_per_learner=200, minibatch_size=100, num_epochs=1)
        algorithm = config.env_runners(num_env_runners=2, sample_timeout_s=600).build_algo()
        if iterations is None:
            in_thread(lambda: [algorithm.train() for _ in itertools.count()])
            return scene.hold()
        for _ in range(iterations):
            algorithm.train()
        algorithm.stop()


@fault(ripe_s=6, **IN_RLLIB)
def rllib_env_hangs(scene):
    bad = (scene.random.randint(1, 2), scene.random.randint(450, 750))

    def before_step(runner, number):
        if (runner, number) == bad:
            victims = [{"rank": 3 - runner}, {"stage": "train.sample"}]
            scene.planted(culprit={"stage": "env.step", "rank": runner}, victims=victims, says=next_line())
            time.sleep(3600)

    rllib_job(scene, before_step, None)


@healthy(fail_after_s=60, **IN_RLLIB)
def rllib_ppo(scene):
    rllib_job(scene, lambda runner, number: time.sleep(0.005), 12)


def ray_job(scene, misbehave):
    """Rollouts call one of two synchronous actors, so that others queue behind the bad one."""
    from otel_rl_trace.demo.cluster import private_ray

    plan = started(scene)
    name = plan.tool
    bad_uid = plan.bad_uid

    class Sandbox:
        def run(self, sample):
            with trace_span(None, name):
                time.sleep(0.01)
                if sample["uid"] == bad_uid:
                    misbehave(plan)

    with private_ray(runtime_env=trace_runtime_env({"env_vars": {"PYTHONPATH": os.getcwd()}})):
        import ray

        actors = [ray.remote(num_cpus=0)(Sandbox).remote() for _ in range(2)]
        ray.get([actor.__ray_ready__.remote() for actor in actors])

        async def rollout(sample):
            with trace_span(sample, plan.root):
                await plan.stage(plan.generate)
                try:
                    await actors[sample["uid"] % 2].run.remote(sample)
                except ray.exceptions.RayActorError:
                    await actors[1 - sample["uid"] % 2].run.remote(sample | {"uid": -1})

        in_thread(asyncio.run, train(plan, rollout))
        scene.hold()


@fault(**ON_RAY)
def ray_actor_hangs_with_a_queue_behind_it(scene):
    def hang(plan):
        plan.blame_rollout(plan.tool, says=next_line())
        time.sleep(3600)

    ray_job(scene, hang)


@fault(ripe_s=6, **ON_RAY)
def ray_actor_dies_and_another_takes_over(scene):
    def die(plan):
        plan.blame_this_process(code="process_dead")
        os.kill(os.getpid(), signal.SIGKILL)

    ray_job(scene, die)
