"""AReaL's table. It never imports AReaL. Steps count from 0, and step n makes version n+1."""

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.areal import workflows
from otel_rl_trace.integrations.parts.rollouts import current_root
from otel_rl_trace.integrations.table import Integration, Known

_TRAINER = "areal.trainer.rl_trainer:PPOTrainer"
_EXECUTOR = "areal.infra.workflow_executor"
_DISPATCHER = f"{_EXECUTOR}:BatchTaskDispatcher"
_ENGINE = "areal.infra.remote_inf_engine:RemoteInfEngine"
_SENDER = "areal.engine.fsdp_engine:FSDPEngine.update_weights"
_REWARD = "areal.api.reward_api:AsyncRewardWrapper"
_STEP = "args.global_step"

# Its loop names each phase to its own profiler, even when that is off.
_PHASES = (
    rows.Wait("train.rollout", begins=_STEP),
    rows.Phase("train.ref_logp", "train.ref_log_prob"),
    rows.Phase("train.recompute_logp", "train.old_log_prob"),
    rows.Phase("train.compute_values", "train.values"),
    rows.Phase("train.compute_advantage", "train.advantage"),
    rows.Phase("train.ppo_update", "train.update"),
    rows.Phase("train.critic_ppo_update", "train.update_critic"),
    rows.WeightSync("train.update_weights", version=lambda args: args["global_step"] + 1, train_step=_STEP),
    rows.Checkpoint("train.save", "checkpoint.export"),
    rows.Checkpoint("train.checkpoint"),
)
_ROWS = (
    rows.Loop(f"{_TRAINER}.train"),
    rows.Timers(Known("areal.utils.perf_tracer:trace_scope", "name, ..."), _PHASES),
    rows.Metrics(
        "areal.utils.stats_logger:StatsLogger.commit",
        logged=lambda data: data if isinstance(data, dict) else data[-1],
        loss="ppo_actor/update/actor_loss/avg",
        grad_norm="ppo_actor/update/grad_norm",
        entropy="ppo_actor/update/entropy/avg",
        clip_share="ppo_actor/update/clip_ratio/avg",
        logprob_gap="ppo_actor/update/compute_logp/kl_div_direct/avg",
    ),
    rows.Validation(f"{_TRAINER}._evaluate_fn"),
    rows.WeightTransfer(_SENDER, backend="areal", transport="meta.type", version="meta.version"),
    rows.SyncPhase(f"{_ENGINE}.pause_generation", "refit.pause"),
    rows.SyncPhase(f"{_ENGINE}.continue_generation", "refit.resume"),
    rows.Row(f"{_DISPATCHER}._get_next_task_for_submission", after=workflows.add_group),
    rows.Row(
        f"{_DISPATCHER}.active_submit_and_wait",
        keep={"step": workflows.version},
        after=workflows.mark_consumed,
    ),
    rows.Row(f"{_EXECUTOR}:trace_session_event", before=workflows.mark_rejected),
    workflows.ROLLOUT,
    rows.Generate(
        f"{_ENGINE}.agenerate",
        when=current_root,
        input_tokens="req.input_ids",
        output_tokens="result.output_tokens",
        after=workflows.note_completion,
    ),
    rows.Reward(f"{_REWARD}.__call__", suffix=workflows.reward_name, reward="result"),
)

INTEGRATION = Integration("areal", ">=1.0.4,<=2.0.0", rows=_ROWS, without="its train steps have no spans")
