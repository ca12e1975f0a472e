"""SkyRL's table. It never imports SkyRL. Step n makes version n."""

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.parts.scopes import current_rollout
from otel_rl_trace.integrations.skyrl import generator, trainer
from otel_rl_trace.integrations.table import Integration, Known

_TRAINER = "skyrl.train.trainer:RayPPOTrainer"
_ASYNC_TRAINER = "skyrl.train.fully_async_trainer:FullyAsyncRayPPOTrainer"
_GENERATOR = "skyrl.train.generators.skyrl_gym_generator:SkyRLGymGenerator"
_BACKEND = "skyrl.backends.skyrl_train"
_CLIENT = f"{_BACKEND}.inference_servers.remote_inference_client:RemoteInferenceClient"
_DISPATCH = f"{_BACKEND}.workers.worker_dispatch:WorkerDispatch"
_WORKER = f"{_BACKEND}.workers.worker:Worker"
_TOOLS = "skyrl_gym.tools.core:ToolGroup"
_STEP = "self.global_step"

_ROWS = (
    rows.Loop(f"{_TRAINER}.train", keep={"trainer": "self"}),
    rows.Loop(f"{_ASYNC_TRAINER}.train", keep={"trainer": "self"}),
    rows.Wait(f"{_TRAINER}.generate_on_input_batch", begins=_STEP),
    rows.Wait(
        f"{_ASYNC_TRAINER}._collect_generation_mini_batch", begins=_STEP, around=trainer.mark_collected
    ),
    rows.Row(f"{_TRAINER}.handle_dynamic_sampling", around=trainer.mark_resampled),
    rows.Phase(f"{_TRAINER}.convert_to_training_input", "train.prepare_batch", begins=_STEP),
    rows.Phase(f"{_TRAINER}.fwd_logprobs_values_reward", "train.forward"),
    rows.Phase(f"{_TRAINER}.compute_advantages_and_returns", "train.advantage"),
    rows.Phase(f"{_TRAINER}.train_critic_and_policy", "train.update"),
    rows.Metrics(
        "skyrl.train.utils.tracking:Tracking.log",
        train_step="step",
        logged="data",
        loss="policy/policy_loss",
        grad_norm="policy/grad_norm",
        entropy="policy/policy_entropy",
        kl="policy/policy_kl",
        clip_share="policy/loss_metrics/clip_ratio",
        logprob_gap="policy/rollout_train_logprobs_abs_diff_mean",
    ),
    rows.Checkpoint(f"{_TRAINER}.save_checkpoints"),
    rows.Checkpoint(f"{_TRAINER}.save_models", "checkpoint.export"),
    rows.WeightSync(f"{_DISPATCH}.save_weights_for_sampler", version=trainer.global_step),
    rows.WeightTransfer(f"{_WORKER}._sync_weights_to_inference_engines", backend="skyrl"),
    rows.SyncPhase(f"{_CLIENT}.pause_generation", "refit.pause"),
    rows.SyncPhase(f"{_CLIENT}.resume_generation", "refit.resume"),
    rows.SyncPhase(f"{_CLIENT}.wake_up", "refit.wake_up"),
    rows.Rollout(
        f"{_GENERATOR}.generate",
        keep={"batch": generator.Batch},
        group=generator.first_group_if_batched,
        sample=lambda batch: batch.samples,
        after=generator.outcomes,
    ),
    generator.ROLLOUT,
    rows.Generate(f"{_CLIENT}.generate", when=current_rollout, after=generator.tokens),
    rows.Tool(
        f"{_GENERATOR}._run_in_executor_if_available",
        "env",
        when=current_rollout,
        suffix="func.__name__",
        sample=generator.sample_of_env_call,
        after=generator.role_of_env_call,
    ),
    rows.Tool(f"{_TOOLS}.execute_tool", suffix="name", known=lambda group, /: group.get_tool_names()),
)

INTEGRATION = Integration(
    "skyrl",
    "==0.5.0",
    rows=_ROWS,
    module="skyrl.train.trainer",
    wrappers={Known(f"{_TRAINER}.eval", "self, ..."): trainer.validate},
    without="its validation has no span of its own",
)
