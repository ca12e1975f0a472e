"""verl's functions that get a span. It never imports verl."""

import sys

from otel_rl_trace.integrations.attach.hook import Hook
from otel_rl_trace.integrations.verl import rollouts, sync, trainer

_PLUGIN = f"{__name__}.plugin"
_WORKER = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
_V1_WORKER = "verl.trainer.ppo.v1.agent_loop_tq:AgentLoopWorkerTQ"
_TOOL_LOOP = "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop"
_CLIENT = "verl.workers.rollout.llm_server:LLMServerClient"
_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"
_MANAGER = "verl.checkpoint_engine.base:CheckpointEngineManager"

HOOKS = (
    Hook(f"{_V1_WORKER}._run_prompt", "group", rollouts.group, ("prompt", "trajectory")),
    Hook(f"{_WORKER}.generate_sequences", "batch", rollouts.batch, ("batch",)),
    Hook(f"{_WORKER}._run_agent_loop", "rollout", rollouts.rollout, ("trajectory",)),
    Hook(f"{_CLIENT}.generate", "generate", rollouts.generate, ("prompt_ids",)),
    Hook(f"{_TOOL_LOOP}._call_tool", "tool", rollouts.tool, ("tool_call",)),
    Hook(f"{_WORKER}._compute_score", "reward", rollouts.reward, ("outputs",)),
    Hook(f"{_TRAINER}.step", "train.step", trainer.step),
    Hook(f"{_BUFFER}.sample", "train.wait_for_rollouts", trainer.phase),
    Hook(f"{_BUFFER}Async.sample", "train.wait_for_rollouts", trainer.phase),
    Hook(f"{_TRAINER}._compute_reward_colocate", "train.reward", trainer.phase),
    Hook(f"{_TRAINER}._compute_old_log_prob", "train.old_log_prob", trainer.phase),
    Hook(f"{_TRAINER}._compute_ref_log_prob", "train.ref_log_prob", trainer.phase),
    Hook(f"{_TRAINER}._compute_values", "train.values", trainer.phase),
    Hook(f"{_TRAINER}._compute_advantage", "train.advantage", trainer.phase),
    Hook(f"{_TRAINER}._update_critic", "train.update_critic", trainer.phase),
    Hook(f"{_TRAINER}._update_actor", "train.update", trainer.phase),
    Hook(f"{_MANAGER}.update_weights", "refit.sync", sync.Sync, ("global_steps",)),
    Hook(f"{_MANAGER}.abort_replicas", "refit.drain", sync.phase),
    Hook(f"{_MANAGER}.release_kv_cache_replicas", "refit.release_kv_cache", sync.phase),
    Hook(f"{_MANAGER}.build_process_group", "refit.setup_registration", sync.Stage),
    Hook(f"{_MANAGER}.resume_kv_cache_replicas", "refit.rollout_readiness", sync.Stage),
    Hook(f"{_MANAGER}.resume_generation_replicas", "refit.rollout_readiness", sync.Stage),
)


def hooks() -> tuple[Hook, ...]:
    """None until verl has loaded our plugin, so that `VERL_USE_EXTERNAL_PLUGINS` has its say."""
    return HOOKS if _PLUGIN in sys.modules else ()
