"""Faults and healthy runs in real gloo, TRL, RLlib and Ray jobs. Each imports its framework itself."""

import asyncio
import datetime
import itertools
import logging
import os
import signal
import time
from contextlib import suppress

from otel_rl_trace import refit, trace_runtime_env, trace_span, trace_step

from .incident import fault, healthy
from .jobs import Plan, in_process, in_thread, next_line, started, train, write_for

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


def absent_from(plan, rank, step, call):
    """The bad rank hangs where the others make `call`."""
    with trace_step(step):
        if (rank, step) == (plan.bad_rank, plan.bad_step):
            plan.blame_rank(code="rank_never_arrived", says=next_line())
            time.sleep(3600)
        call()
        time.sleep(plan.length_s())


@fault(ripe_s=6, **IN_TORCH)
def collectives_that_return_at_once(scene):
    """As with NCCL: many are queued, and the ranks wait somewhere else."""

    def run(plan, rank, learn):
        import torch
        import torch.distributed as dist

        def queue_and_wait():
            queued = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(6)]
            while not queued[-1].is_completed():
                time.sleep(0.01)

        for step in itertools.count():
            absent_from(plan, rank, step, queue_and_wait)

    gloo_job(scene, 2, run)


@fault(ripe_s=6, **IN_TORCH)
def two_worlds_in_one_run(scene):
    """As an actor's ranks and a critic's. Both have a group 0, and the critic's goes on."""
    import torch
    import torch.distributed as dist

    plan = started(scene)
    plan.ranks = 2
    plan.bad_rank %= 2

    def run(world, rank):
        os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{scene.folder}/{world}", rank=rank, world_size=2)
        for step in itertools.count():
            with trace_span(None, f"{world}.update", train_step=step):
                if (world, rank, step) == ("actor", plan.bad_rank, 20):
                    scene.planted(culprit={"pid": os.getpid()}, code="rank_never_arrived", says=next_line())
                    time.sleep(3600)
                dist.all_reduce(torch.ones(1))
                time.sleep(plan.unit_s)

    for world, rank in itertools.product(("actor", "critic"), range(2)):
        in_process(run, world, rank)
        time.sleep(0.2)
    scene.hold()


@fault(ripe_s=6, **IN_TORCH)
def groups_entered_in_opposite_orders(scene):
    def run(plan, rank, learn):
        import torch.distributed as dist

        groups = [dist.new_group(), dist.new_group()]
        if rank == 1:
            scene.planted(culprit={}, code="rank_never_arrived", says=["wait in a circle"])
        with trace_step(0):
            dist.barrier(groups[rank])

    gloo_job(scene, 2, run)


@fault(ripe_s=12, **IN_TORCH)
def ranks_time_out_waiting_for_one(scene):
    """By the time that it is asked, the others have died of the timeout."""

    def run(plan, rank, learn):
        import torch
        import torch.distributed as dist

        group = dist.new_group(timeout=datetime.timedelta(seconds=7))
        for step in itertools.count():
            absent_from(plan, rank, step, lambda: dist.all_reduce(torch.ones(1), group=group))

    gloo_job(scene, 3, run)


@fault(command="refit", live=False, **IN_TORCH)
def slow_rank_before_a_refits_barrier(scene):
    def run(plan, rank, learn):
        import torch.distributed as dist

        plan.blame_rank(code="slow_refit_rank")
        for version in range(8):
            dist.barrier()
            cycle = refit.start_cycle(version_id=version, rank=rank)
            with refit.active(cycle), refit.refit_span("wire_transfer"):
                time.sleep(0.5 if rank == plan.bad_rank else 0.1)
                dist.barrier()
            refit.emit(cycle, logging.getLogger(__name__))

    os.environ.update(OTEL_RL_TRACE_RUN_ID="run", OTEL_RL_TRACE_LAUNCH_ID="launch")  # as under torchrun
    gloo_job(scene, 3, run)


@healthy(fail_after_s=30, **IN_TORCH)
def gloo_with_untraced_checkpoints_on_rank_0(scene):
    def run(plan, rank, learn):
        for step in range(30):
            with trace_step(step), trace_span(None, plan.collective):
                learn()
            if rank == 0 and step % 14 == 13:
                write_for(7, scene.folder / "weights")

    gloo_job(scene, 2, run)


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


def on_ray(scene, job, **options):
    """`job(ray)` runs in the main thread, until the incident has been judged."""
    from otel_rl_trace.demo.cluster import private_ray

    def interrupt():
        scene.hold()
        os.kill(os.getpid(), signal.SIGINT)

    scene.trace()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runtime_env = trace_runtime_env({"env_vars": {"PYTHONPATH": os.getcwd()}})
    with suppress(KeyboardInterrupt), private_ray(runtime_env=runtime_env, **options):
        import ray

        in_thread(interrupt)
        job(ray)


@fault(**ON_RAY)
def placement_group_that_fits_no_node(scene):
    def job(ray):
        group = ray.util.placement_group([{"CPU": 60}])
        scene.planted(culprit={"pid": os.getpid()}, code="unschedulable", says=["60 CPUs", "has 2 CPUs"])
        ray.get(group.ready())

    on_ray(scene, job, num_cpus=2)


@fault(ripe_s=20, **ON_RAY)
def actor_for_which_no_cpu_is_left(scene):
    class Critic:
        def ready(self):
            pass

    def job(ray):
        actors = [ray.remote(num_cpus=1)(Critic).remote() for _ in range(3)]
        says = ["the actor", "Critic", "0 of 2 CPUs free"]
        scene.planted(culprit={"pid": os.getpid()}, code="unschedulable", says=says)
        with trace_span(None, "start_workers"):
            ray.get([actor.ready.remote() for actor in actors])

    on_ray(scene, job, num_cpus=2)


@fault(**ON_RAY)
def awaited_task_that_asks_for_a_gpu(scene):
    def judge():
        pass

    def job(ray):
        async def rollout():
            with trace_span({"uid": 1}, "reward"):
                await ray.remote(num_gpus=1)(judge).remote()

        scene.planted(culprit={"pid": os.getpid()}, code="unschedulable", says=["the task judge", "1 GPU"])
        asyncio.run(rollout())

    on_ray(scene, job, num_cpus=2)


@fault(ripe_s=6, **ON_RAY)
def actors_that_call_each_other(scene):
    class Worker:
        def sync(self, me, other):
            import ray

            with trace_span(None, "sync_weights"):
                time.sleep(0.5)
                ray.get(other.version.remote())

        def version(self):
            return 0

    def job(ray):
        one, other = (ray.remote(num_cpus=0)(Worker).remote() for _ in range(2))
        ray.get([one.version.remote(), other.version.remote()])
        scene.planted(culprit={"stage": "sync_weights"}, code="circular_wait", says=["Worker.version"])
        ray.get([one.sync.remote(one, other), other.sync.remote(other, one)])

    on_ray(scene, job)


@healthy(fail_after_s=60, **ON_RAY)
def slow_actor_start_and_tasks_that_queue(scene):
    from otel_rl_trace.demo.cluster import private_ray

    class Engine:
        def __init__(self):
            time.sleep(8)

        def ready(self):
            pass

    scene.trace()
    with private_ray(num_cpus=2):
        import ray

        with trace_span(None, "start_workers"):
            engine = ray.remote(num_cpus=1)(Engine).remote()
            ray.get(engine.ready.remote())
            ray.get([ray.remote(lambda: time.sleep(3)).remote() for _ in range(3)])
        ray.kill(engine)
