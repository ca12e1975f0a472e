"""verl's table. It never imports verl."""

import os
import sys

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.integrations.verl import batches, rollouts, sync

_AGENT = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
_TOOL_LOOP = "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop"
_CLIENT = "verl.workers.rollout.llm_server:LLMServerClient"
_REWARDS = "verl.experimental.reward_loop.reward_loop:RewardLoopManager"
_CLASSIC = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"
_V1 = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_V1_AGENTS = "verl.trainer.ppo.v1.agent_loop_tq:AgentLoopManagerTQ"
_V1_BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"
_WORKERS = "verl.workers.engine_workers"
_RANK = f"{_WORKERS}:TrainingWorker"
_SENDER = f"{_WORKERS}:ActorRolloutRefWorker"
_RECEIVER = "verl.checkpoint_engine.base:CheckpointEngineWorker"
_MANAGER = "verl.checkpoint_engine.base:CheckpointEngineManager"

# Every trainer times these, also one whose whole loop is a single function, and logs them as `timing_s/*`.
_PHASES = (
    rows.Step("step", when=lambda: batches.current_step() is not None, train_step=batches.current_step),
    rows.Wait("gen"),
    rows.Phase("old_log_prob", "train.old_log_prob"),
    rows.Phase("ref", "train.ref_log_prob"),
    rows.Phase("values", "train.values"),
    rows.Phase("adv", "train.advantage"),
    rows.Phase("update_critic", "train.update_critic"),
    rows.Phase("update_actor", "train.update"),
    rows.Checkpoint("save_checkpoint"),
)


def _of_a_trainer(name: str) -> tuple[rows.Row, ...]:
    return (
        rows.Row(f"{name}.__init__", "train.step", before=batches.note_trainer),
        # verl validates after the step that it times, so this is a second root in that step's trace.
        rows.Step(f"{name}._validate", "validation", role="validation", train_step="self.global_steps"),
    )


_ROWS: tuple[rows.Row | rows.Timers, ...] = (
    *_of_a_trainer(_CLASSIC),
    rows.Timers(Known("verl.utils.profiler.performance:_timer", "name, timing_raw"), _PHASES),
    rows.Metrics(
        "verl.utils.tracking:Tracking.log",
        train_step="step",
        logged="data",
        loss="actor/pg_loss",
        grad_norm="actor/grad_norm",
        entropy="actor/entropy",
        kl="actor/kl_loss",
        clip_share="actor/pg_clipfrac",
        logprob_gap="training/rollout_probs_diff_mean",
        learning_rate="actor/lr",
    ),
    rows.Rollout(
        f"{_AGENT}._run_agent_loop",
        keep={"episode": rollouts.Episode},
        inside="episode",
        sample=rollouts.sample,
        train_step="episode.train_step",
        validation="episode.is_validation",
        background="episode.is_background",
        fields={"verl.agent": "episode.agent", "verl.validate": "episode.is_validation"},
    ),
    rows.Generate(
        f"{_CLIENT}.generate",
        input_tokens="prompt_ids",
        output_tokens="result.token_ids",
        fields={"verl.stop_reason": "result.stop_reason"},
        after=rollouts.note_generation,
    ),
    rows.Tool(
        f"{_TOOL_LOOP}._call_tool",
        suffix="tool_call.name",
        known="self.tools",
        fields={"verl.tool_reward": "result.1"},
        after=rollouts.fail_if_the_tool_did,
    ),
    rows.Reward(
        f"{_AGENT}._compute_score",
        before=rollouts.note_answer,
        when=rollouts.scores,
        after=rollouts.note_score,
    ),
    rows.Reward(f"{_REWARDS}.compute_rm_score", "train.reward", after=batches.mark_scored),
    rows.Phase(f"{_RANK}.infer_batch", "train.rank.forward", worker_rank="self.rank"),
    rows.Phase(f"{_RANK}.train_mini_batch", "train.rank.update", worker_rank="self.rank"),
    rows.Checkpoint(f"{_RANK}.save_checkpoint", "checkpoint.rank", worker_rank="self.rank"),
    rows.WeightSync(
        f"{_MANAGER}.update_weights",
        keep={"manager_cycle": sync.manager_cycle},
        inside="manager_cycle",
        version="manager_cycle.version",
        train_step="global_steps",
    ),
    # The colocated async trainer drains in its step, long before the sync.
    rows.SyncPhase(f"{_MANAGER}.abort_replicas", "refit.drain", in_steps=True),
    rows.SyncPhase(f"{_MANAGER}.release_kv_cache_replicas", "refit.release_kv_cache", in_steps=True),
    rows.Row(f"{_MANAGER}.build_process_group", "refit.setup_registration", around=sync.Stage),
    rows.Row(f"{_MANAGER}.resume_kv_cache_replicas", "refit.rollout_readiness", around=sync.Stage),
    rows.Row(f"{_MANAGER}.resume_generation_replicas", "refit.rollout_readiness", around=sync.Stage),
    rows.Row(f"{_SENDER}.update_weights", "refit.cycle", keep={"sender": sync.Sender}, around="sender"),
    rows.Row(f"{_WORKERS}:log_gpu_memory_usage", before=sync.divide_cycle),
    rows.WeightTransfer(
        f"{_RECEIVER}.update_weights",
        backend="verl",
        transport=sync.receiver_transport,
        version="global_steps",
        rank=sync.receiver_rank,
    ),
)
_V1_ROWS = (
    *_of_a_trainer(_V1),
    # It passes no ids to `compute_rm_score`.
    rows.Row(f"{_V1}._compute_reward_colocate", keep={"scored_keys": lambda batch: list(batch.keys)}),
    rows.Row(f"{_V1}._balance_batch", before=batches.mark_consumed),
    rows.Row(f"{_V1_AGENTS}.generate_sequences", before=batches.note_tasks),
    rows.Row(f"{_V1_BUFFER}._clear_groups", before=batches.mark_dropped),
)


def _rows() -> tuple[rows.Row | rows.Timers, ...]:
    """The v1 trainer came with 0.9, so an earlier verl that lacks it has lost nothing."""
    version = str(getattr(sys.modules.get("verl"), "__version__", ""))
    if version.startswith(tuple(f"0.{minor}." for minor in range(9))):
        return _ROWS
    return _ROWS + _V1_ROWS


def _is_allowed(config: object) -> bool:
    """verl's own rule for its plugins, which holds too when it is we who find verl."""
    allowed = os.getenv("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
    return allowed == "auto" or "otel_rl_trace" in map(str.strip, allowed.split(","))


INTEGRATION = Integration(
    "verl",
    ">=0.8.0,<=0.9.1",
    rows=_rows(),
    without="its steps and their phases are not traced",
    wanted=_is_allowed,
)
