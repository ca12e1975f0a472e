"""verl's functions that get a span. It never imports verl."""

import os
import sys

from otel_rl_trace.integrations.table import Hook, Integration, Known
from otel_rl_trace.integrations.verl import batches, rollouts, steps, sync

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
_TIMERS = "verl.utils.profiler.performance"

_HOOKS = (
    Hook(f"{_AGENT}._run_agent_loop", "rollout", rollouts.Rollout, ("trajectory",)),
    Hook(f"{_CLIENT}.generate", "generate", rollouts.generate, ("prompt_ids",), role="generation"),
    Hook(f"{_TOOL_LOOP}._call_tool", "tool", rollouts.tool, ("tool_call",), role="tool"),
    Hook(f"{_AGENT}._compute_score", "reward", rollouts.reward, ("outputs",), role="reward"),
    Hook(f"{_REWARDS}.compute_rm_score", "train.reward", batches.reward, ("data",), role="reward"),
    Hook(f"{_CLASSIC}.__init__", "train.step", steps.new_trainer),
    Hook(f"{_CLASSIC}._validate", "validation", steps.validation, role="validation"),
    Hook(f"{_RANK}.infer_batch", "train.rank.forward", steps.on_a_rank, role="training"),
    Hook(f"{_RANK}.train_mini_batch", "train.rank.update", steps.on_a_rank, role="training"),
    Hook(f"{_RANK}.save_checkpoint", "checkpoint.rank", steps.on_a_rank, role="checkpoint"),
    Hook(f"{_MANAGER}.update_weights", "refit.sync", sync.Sync, ("global_steps",), role="weight_sync"),
    Hook(f"{_MANAGER}.abort_replicas", "refit.drain", sync.phase, role="weight_sync"),
    Hook(f"{_MANAGER}.release_kv_cache_replicas", "refit.release_kv_cache", sync.phase, role="weight_sync"),
    Hook(f"{_MANAGER}.build_process_group", "refit.setup_registration", sync.Stage),
    Hook(f"{_MANAGER}.resume_kv_cache_replicas", "refit.rollout_readiness", sync.Stage),
    Hook(f"{_MANAGER}.resume_generation_replicas", "refit.rollout_readiness", sync.Stage),
    Hook(f"{_SENDER}.update_weights", "refit.cycle", sync.sender, ("global_steps",)),
    Hook(f"{_RECEIVER}.update_weights", "refit.cycle", sync.receiver, ("global_steps",)),
    Hook(f"{_WORKERS}:log_gpu_memory_usage", "refit.resume", sync.milestone, ("head",), role="weight_sync"),
)
_V1_HOOKS = (
    Hook(f"{_V1}.__init__", "train.step", steps.new_trainer),
    Hook(f"{_V1}._validate", "validation", steps.validation, role="validation"),
    Hook(f"{_V1}._compute_reward_colocate", "scored", batches.Scoring, ("batch",)),
    Hook(f"{_V1}._balance_batch", "consumed", batches.consumed, ("batch",)),
    Hook(f"{_V1_AGENTS}.generate_sequences", "consumed", batches.submitted, ("prompts",)),
    Hook(f"{_V1_BUFFER}._clear_groups", "dropped", batches.dropped, ("partition_id", "uids")),
)


def _hooks() -> tuple[Hook, ...]:
    """The v1 trainer came with 0.9, so an earlier verl that lacks it has lost nothing."""
    version = str(getattr(sys.modules.get("verl"), "__version__", ""))
    if version.startswith(tuple(f"0.{minor}." for minor in range(9))):
        return _HOOKS
    return _HOOKS + _V1_HOOKS


def _is_allowed(config: object) -> bool:
    """verl's own rule for its plugins, which holds too when it is we who find verl."""
    allowed = os.getenv("VERL_USE_EXTERNAL_PLUGINS", "auto").strip().lower()
    return allowed == "auto" or "otel_rl_trace" in map(str.strip, allowed.split(","))


INTEGRATION = Integration(
    "verl",
    ">=0.8,<0.10",
    hooks=_hooks(),
    # Every trainer times its steps and phases with this, also one whose whole loop is a single function.
    wrappers={Known(f"{_TIMERS}:_timer", "name, timing_raw"): steps.timer},
    module=_TIMERS,
    without="its steps and their phases are not traced",
    wanted=_is_allowed,
)
