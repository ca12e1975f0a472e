"""OpenRLHF's table. It never imports OpenRLHF. Step n trains on version n-1 and makes version n."""

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.openrlhf import engine, sampling, trainer
from otel_rl_trace.integrations.table import Integration

_TRAINER = "openrlhf.trainer.ppo_trainer:PPOTrainer"
_ASYNC_TRAINER = "openrlhf.trainer.ppo_trainer_async:TrainingActor"
_ASYNC_SAMPLER = "openrlhf.trainer.ppo_trainer_async:GenerateSamplesActor"
_SAMPLER = "openrlhf.trainer.ppo_utils.samples_generator:SamplesGenerator"
_MAKER = "openrlhf.trainer.ppo_utils.experience_maker:RemoteExperienceMaker"
_POLICY = "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer"
_ENGINE = "openrlhf.trainer.ray.vllm_engine:RolloutRayActor"
_SINGLE_TURN = "openrlhf.utils.agent:SingleTurnAgentExecutor"


def _of_a_trainer(name: str) -> tuple[rows.Row, ...]:
    """Both inherit these, but `@ray.remote` has copied them, so a row for their base would not be called."""
    return (
        rows.Row(f"{name}.init_checkpoint_states", after=trainer.resume),
        rows.Metrics(
            f"{name}.train_step",
            "train.step",
            around=trainer.step,
            logged="result.0",
            loss="policy_loss",
            grad_norm="actor_grad_norm",
            entropy="entropy_loss",
            kl="kl",
            clip_share="ppo_clip_ratio",
            logprob_gap="vllm_kl",
        ),
        rows.Phase(f"{name}.ppo_train", "train.update"),
        rows.WeightSync(f"{name}.broadcast_to_vllm", version=trainer.version),
        rows.Checkpoint(
            f"{name}.save_logs_and_checkpoints", when=trainer.saves, around=trainer.end_async_step
        ),
        rows.Checkpoint(f"{name}.save_best_checkpoint", "checkpoint.best", always=True),
    )


_ROWS = (
    rows.Loop(f"{_TRAINER}.fit", keep={"samples_itself": True}, before=trainer.start),
    rows.Loop(f"{_ASYNC_TRAINER}.fit", before=trainer.start_waiting),
    *_of_a_trainer(_TRAINER),
    *_of_a_trainer(_ASYNC_TRAINER),
    rows.Phase(f"{_MAKER}.make_experience", "train.forward"),
    rows.Phase(f"{_MAKER}.compute_advantages_and_returns", "train.advantage"),
    rows.WeightTransfer(f"{_POLICY}.broadcast_to_vllm", backend="openrlhf"),
    rows.Row(f"{_ASYNC_SAMPLER}.fit", before=sampling.start_async),
    rows.Wait(
        f"{_SAMPLER}.generate_samples",
        keep={"sending": sampling.training_batch},
        begins=sampling.step_to_begin,
        after=sampling.finish_batch,
    ),
    rows.Validation(
        f"{_SAMPLER}.generate_eval_samples", keep={"sending": sampling.validation_batch}, always=True
    ),
    rows.Row("ray.actor:ActorMethod.remote", around=sampling.carry_group),
    rows.Row(f"{_ENGINE}.generate_responses", keep={"group": engine.receive_group}),
    engine.ROLLOUT,
    engine.RESET,
    engine.STEP,
    rows.Generate(
        f"{_ENGINE}.generate", input_tokens="prompt_token_ids", output_tokens="result.outputs.0.token_ids"
    ),
    rows.Reward(f"{_SINGLE_TURN}._fetch_rewards_via_func"),
    rows.Reward(f"{_SINGLE_TURN}._fetch_rewards_via_http", "reward.remote"),
    *(rows.Row(f"{_ENGINE}.{method}", before=engine.note_version) for method in engine.UPDATES),
    rows.SyncPhase(f"{_ENGINE}.wake_up", "refit.wake_up"),
    rows.SyncPhase(f"{_ENGINE}.pause_generation", "refit.pause"),
    rows.SyncPhase(f"{_ENGINE}.resume_generation", "refit.resume"),
)

INTEGRATION = Integration("openrlhf", "==0.11.2", rows=_ROWS)
