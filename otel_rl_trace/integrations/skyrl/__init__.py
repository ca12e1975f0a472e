"""SkyRL's functions that get a span. It never imports SkyRL."""

from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.parts import steps, weights
from otel_rl_trace.integrations.skyrl import generator, trainer
from otel_rl_trace.integrations.table import Integration, Known

_TRAINER = "skyrl.train.trainer:RayPPOTrainer"
_ASYNC_TRAINER = "skyrl.train.fully_async_trainer:FullyAsyncRayPPOTrainer"
_GENERATOR = "skyrl.train.generators.skyrl_gym_generator:SkyRLGymGenerator"
_BACKEND = "skyrl.backends.skyrl_train"
_CLIENT = f"{_BACKEND}.inference_servers.remote_inference_client:RemoteInferenceClient"
_DISPATCH = f"{_BACKEND}.workers.worker_dispatch:WorkerDispatch"
_WORKER = f"{_BACKEND}.workers.worker:Worker"

_HOOKS = (
    Hook(f"{_TRAINER}.train", "train", trainer.loop),
    Hook(f"{_ASYNC_TRAINER}.train", "train", trainer.loop),
    Hook(f"{_TRAINER}.generate_on_input_batch", "train.wait_for_rollouts", trainer.first_phase),
    Hook(f"{_ASYNC_TRAINER}._collect_generation_mini_batch", "train.wait_for_rollouts", trainer.collect),
    Hook(f"{_TRAINER}.handle_dynamic_sampling", "filter", trainer.resample, ("uids",)),
    Hook(
        f"{_TRAINER}.convert_to_training_input", "train.prepare_batch", trainer.first_phase, role="training"
    ),
    Hook(f"{_TRAINER}.fwd_logprobs_values_reward", "train.forward", steps.phase, role="training"),
    Hook(f"{_TRAINER}.compute_advantages_and_returns", "train.advantage", steps.phase, role="training"),
    Hook(f"{_TRAINER}.train_critic_and_policy", "train.update", steps.phase, role="training"),
    Hook(f"{_TRAINER}.save_checkpoints", "checkpoint", steps.phase, role="checkpoint"),
    Hook(f"{_TRAINER}.save_models", "checkpoint.export", steps.phase, role="checkpoint"),
    Hook(f"{_DISPATCH}.save_weights_for_sampler", "refit.sync", trainer.sync),
    Hook(f"{_WORKER}._sync_weights_to_inference_engines", "refit.cycle", trainer.cycle),
    Hook(f"{_CLIENT}.pause_generation", "refit.pause", weights.phase, role="weight_sync"),
    Hook(f"{_CLIENT}.resume_generation", "refit.resume", weights.phase, role="weight_sync"),
    Hook(f"{_CLIENT}.wake_up", "refit.wake_up", weights.phase, role="weight_sync"),
    Hook(f"{_GENERATOR}.generate", "rollout", generator.batch, ("input_batch",)),
    generator.ROLLOUT,
    Hook(f"{_CLIENT}.generate", "generate", generator.generate, ("input_batch",), role="generation"),
    Hook(f"{_GENERATOR}._run_in_executor_if_available", "env", generator.environment, ("func",), role="tool"),
    Hook("skyrl_gym.tools.core:ToolGroup.execute_tool", "tool", generator.tool, ("name",), role="tool"),
)

INTEGRATION = Integration(
    "skyrl",
    ">=0.5,<0.6",
    hooks=_HOOKS,
    module="skyrl.train.trainer",
    wrappers={Known(f"{_TRAINER}.eval", "self, ..."): trainer.validate},
    without="its validation has no span of its own",
)
