"""XTuner's own trainers against the stand-in engine: xtuner_job.py FOLDER MODEL colocated|disaggregated"""

import json
import os
import sys
from pathlib import Path

import xtuner_parts
from stand_in_engine import Engine

from otel_rl_trace.demo.cluster import private_ray

folder = Path(sys.argv[1])
model, kind = sys.argv[2:]


def task(name, prompts, repeats, judger):
    from xtuner.v1.data_proto.rl_data import SampleParams
    from xtuner.v1.datasets.config import DataloaderConfig, DatasetConfig
    from xtuner.v1.datasets.rl_tokenize_fn import RLTextTokenizeFnConfig
    from xtuner.v1.rl.agent_loop import SingleTurnAgentLoopConfig
    from xtuner.v1.rl.agent_loop_manager import SamplerConfig

    data = folder / f"{name}.jsonl"
    with data.open("w") as file:
        for number in range(prompts):
            message = {"role": "user", "content": f"What is {number} and {prompts}?"}
            row = {"data_source": "length", "prompt": [message], "reward_model": {"ground_truth": "10"}}
            print(json.dumps(row), file=file)
    datasets = [
        {"dataset": DatasetConfig(name=name, anno_path=data), "tokenize_fn": RLTextTokenizeFnConfig()}
    ]
    loader = DataloaderConfig(dataset_config_list=datasets, collator="fake_collator", pack_level="none")
    loop = SingleTurnAgentLoopConfig(hf_checkpoint=model, sample_params=SampleParams(max_tokens=5))
    return {
        "task_name": name,
        "agent_loop_config": loop,
        "judger_config": judger,
        "sampler_config": SamplerConfig(dataloader_cfg=loader, prompt_repeat_k=repeats),
    }


def trainer_config():
    from xtuner.v1.config import AdamWConfig, FSDPConfig, LRConfig
    from xtuner.v1.model import Qwen3Dense8BConfig
    from xtuner.v1.rl import agent_loop_manager as managers
    from xtuner.v1.rl.evaluator import EvaluatorConfig
    from xtuner.v1.rl.judger import ComposedJudgerConfig, JudgerConfig
    from xtuner.v1.rl.loss import GRPOLossConfig
    from xtuner.v1.rl.replay_buffer import AsyncReplayBufferConfig
    from xtuner.v1.rl.rollout.worker import RolloutConfig
    from xtuner.v1.rl.trace import TraceConfig
    from xtuner.v1.rl.trainer import WorkerConfig
    from xtuner.v1.rl.utils import AcceleratorResourcesConfig
    from xtuner.v1.train import rl_trainer

    def resources(workers):
        return AcceleratorResourcesConfig(
            accelerator="GPU", num_workers=workers, num_cpus_per_worker=1, cpu_memory_per_worker=2**20
        )

    judger = JudgerConfig(judger_name="length", reward_handler=xtuner_parts.length_reward)
    composed = ComposedJudgerConfig(branches={"length": judger})
    worker = WorkerConfig(
        model_cfg=Qwen3Dense8BConfig(),
        load_from=model,
        optim_cfg=AdamWConfig(),
        loss_cfg=GRPOLossConfig(policy_loss_cfg={"loss_type": "vanilla"}),
        lr_cfg=LRConfig(),
        fsdp_cfg=FSDPConfig(),
        pack_max_length=256,
    )
    held_out = managers.TaskSpecConfig(**task("held_out", 2, 1, composed))
    is_traced = os.getenv("XTUNER_TRACE_ENABLED") == "1"
    shared = {
        "train_worker_cfg": worker,
        "rollout_config": RolloutConfig(model_path=model, context_length=256, worker_log_dir=folder),
        "tokenizer_path": model,
        "load_from": model,
        "eval_agent_loop_manager_cfg": managers.AgentLoopManagerConfig(tasks=held_out),
        "evaluator_config": EvaluatorConfig(),
        "total_train_steps": 3,
        "train_batch_size": 2,
        "enable_evaluate": True,
        "enable_initial_evaluate": True,
        "evaluate_step": 2,
        "checkpoint_interval": 2,
        "hf_interval": 3,
        "work_dir": folder / "work",
        "exp_tracker": "jsonl",
        "trace_config": TraceConfig(enabled=is_traced, enable_rollout_trace=True),
    }
    sums = task("sums", 16, 2, judger)
    if kind == "colocated":
        strategy = managers.SyncProduceStrategyConfig(is_valid_sample_fn=xtuner_parts.not_the_second_group)
        tasks = managers.TaskSpecConfig(**sums, produce_strategy_config=strategy)
        return rl_trainer.RLColocateTrainerConfig(
            resources=resources(1),
            agent_loop_manager_cfg=managers.AgentLoopManagerConfig(tasks=tasks),
            **shared,
        )
    strategy = managers.DisaggAsyncProduceStrategyConfig(max_staleness=1, enable_partial_rollout=True)
    tasks = managers.DisaggTaskSpecConfig(**sums, produce_strategy_config=strategy)
    return rl_trainer.RLDisaggregatedTrainerConfig(
        train_resources=resources(2),
        rollout_resources=resources(1),
        replay_buffer_config=AsyncReplayBufferConfig(),
        agent_loop_manager_cfg=managers.DisaggAgentLoopManagerConfig(tasks=tasks),
        **shared,
    )


os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "XTUNER_USE_SGLANG": "1", "HF_HUB_OFFLINE": "1"}
os.environ["PYTHONPATH"] = str(Path(__file__).parent)
# Or on a busy machine its actors take minutes to start.
os.environ |= {"RAY_prestart_worker_first_driver": "0", "RAY_worker_niceness": "0"}
collector = folder / "otelcol-contrib"
collector.write_text(f'#!/bin/sh\nexec {sys.executable} {Path(__file__).parent}/xtuner_collector.py "$@"\n')
collector.chmod(0o755)
os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "50"  # Ray kills the workers with what they have not yet sent
xtuner_parts.install()
with Engine() as engine:
    os.environ["STAND_IN_ENGINE"] = engine.url
    with private_ray(
        num_cpus=4, num_gpus=3, runtime_env={"worker_process_setup_hook": "xtuner_parts.install"}
    ):
        trainer_config().build().fit()
(folder / "requests.json").write_text(json.dumps(engine.requests))
