"""OpenRLHF's functions that get a span. It never imports OpenRLHF."""

from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.openrlhf import engine, sampling, trainer
from otel_rl_trace.integrations.parts import rollouts, steps, weights
from otel_rl_trace.integrations.table import Integration

_TRAINER = "openrlhf.trainer.ppo_trainer:PPOTrainer"
_ASYNC_TRAINER = "openrlhf.trainer.ppo_trainer_async:TrainingActor"
_ASYNC_SAMPLER = "openrlhf.trainer.ppo_trainer_async:GenerateSamplesActor"
_SAMPLER = "openrlhf.trainer.ppo_utils.samples_generator:SamplesGenerator"
_MAKER = "openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker"
_POLICY = "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer"
_ENGINE = "openrlhf.trainer.ray.vllm_engine:RolloutRayActor"
_SINGLE_TURN = "openrlhf.utils.agent:SingleTurnAgentExecutor"


def _of_a_trainer(name: str) -> tuple[Hook, ...]:
    """Both inherit these, but `@ray.remote` has copied them, so a hook on their base would not be called."""
    return (
        Hook(f"{name}.init_checkpoint_states", "resume", trainer.resume),
        Hook(f"{name}.train_step", "train.step", trainer.step, ("global_step",)),
        Hook(f"{name}.ppo_train", "train.update", steps.phase, role="training"),
        Hook(f"{name}.broadcast_to_vllm", "refit.sync", trainer.sync),
        Hook(f"{name}.save_logs_and_checkpoints", "checkpoint", trainer.save, role="checkpoint"),
        Hook(f"{name}.save_best_checkpoint", "checkpoint.best", steps.phase, role="checkpoint", always=True),
    )


_HOOKS = (
    Hook(f"{_TRAINER}.fit", "train", trainer.loop, ("global_step",)),
    Hook(f"{_ASYNC_TRAINER}.fit", "train", trainer.async_loop),
    *_of_a_trainer(_TRAINER),
    *_of_a_trainer(_ASYNC_TRAINER),
    Hook(f"{_MAKER}.make_experience", "train.forward", steps.phase, role="training"),
    Hook(f"{_MAKER}.compute_advantages_and_returns", "train.advantage", steps.phase, role="training"),
    Hook(f"{_POLICY}.broadcast_to_vllm", "refit.cycle", trainer.cycle),
    Hook(f"{_ASYNC_SAMPLER}.fit", "sample", sampling.async_loop, ("total_consumed_prompts",)),
    Hook(f"{_SAMPLER}.generate_samples", "train.wait_for_rollouts", sampling.batch),
    Hook(
        f"{_SAMPLER}.generate_eval_samples", "validation", sampling.validation, role="validation", always=True
    ),
    Hook("ray.actor:ActorMethod.remote", "group", sampling.send),
    Hook(f"{_ENGINE}.generate_responses", "group", engine.group),
    engine.ROLLOUT,
    engine.RESET,
    engine.STEP,
    Hook(f"{_ENGINE}.generate", "generate", engine.generate, ("prompt_token_ids",), role="generation"),
    Hook(f"{_SINGLE_TURN}._fetch_rewards_via_func", "reward", rollouts.plain, role="reward"),
    Hook(f"{_SINGLE_TURN}._fetch_rewards_via_http", "reward.remote", rollouts.plain, role="reward"),
    *(Hook(f"{_ENGINE}.{method}", "version", engine.update) for method in engine.UPDATES),
    Hook(f"{_ENGINE}.wake_up", "refit.wake_up", weights.phase, role="weight_sync"),
    Hook(f"{_ENGINE}.pause_generation", "refit.pause", weights.phase, role="weight_sync"),
    Hook(f"{_ENGINE}.resume_generation", "refit.resume", weights.phase, role="weight_sync"),
)

INTEGRATION = Integration("openrlhf", ">=0.11.2,<0.12", hooks=_HOOKS)
