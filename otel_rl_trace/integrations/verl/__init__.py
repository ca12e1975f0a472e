"""verl's functions that get a span. It never imports verl."""

from otel_rl_trace.integrations.functions.hook import Arguments, Hook, Spanned
from otel_rl_trace.integrations.table import Integration
from otel_rl_trace.integrations.verl import rollouts, sync

_WORKER = "verl.experimental.agent_loop.agent_loop:AgentLoopWorker"
_V1_WORKER = "verl.trainer.ppo.v1.agent_loop_tq:AgentLoopWorkerTQ"
_TOOL_LOOP = "verl.experimental.agent_loop.tool_agent_loop:ToolAgentLoop"
_CLIENT = "verl.workers.rollout.llm_server:LLMServerClient"
_TRAINER = "verl.trainer.ppo.v1.trainer_base:PPOTrainer"
_BUFFER = "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer"
_MANAGER = "verl.checkpoint_engine.base:CheckpointEngineManager"


def _step(hook: Hook, arguments: Arguments) -> Spanned:
    return hook.step(arguments["self"].global_steps)


def _phase(hook: Hook, arguments: Arguments) -> Spanned:
    return hook.span()


_HOOKS = (
    Hook(f"{_V1_WORKER}._run_prompt", "group", rollouts.group, ("prompt", "trajectory")),
    Hook(f"{_WORKER}.generate_sequences", "batch", rollouts.batch, ("batch",)),
    Hook(f"{_WORKER}._run_agent_loop", "rollout", rollouts.rollout, ("trajectory",)),
    Hook(f"{_CLIENT}.generate", "generate", rollouts.generate, ("prompt_ids",), role="generation"),
    Hook(f"{_TOOL_LOOP}._call_tool", "tool", rollouts.tool, ("tool_call",), role="tool"),
    Hook(f"{_WORKER}._compute_score", "reward", rollouts.reward, ("outputs",), role="reward"),
    Hook(f"{_TRAINER}.step", "train.step", _step),
    Hook(f"{_BUFFER}.sample", "train.wait_for_rollouts", _phase),
    Hook(f"{_BUFFER}Async.sample", "train.wait_for_rollouts", _phase),
    Hook(f"{_TRAINER}._compute_reward_colocate", "train.reward", _phase, role="reward"),
    Hook(f"{_TRAINER}._compute_old_log_prob", "train.old_log_prob", _phase, role="training"),
    Hook(f"{_TRAINER}._compute_ref_log_prob", "train.ref_log_prob", _phase, role="training"),
    Hook(f"{_TRAINER}._compute_values", "train.values", _phase, role="training"),
    Hook(f"{_TRAINER}._compute_advantage", "train.advantage", _phase, role="training"),
    Hook(f"{_TRAINER}._update_critic", "train.update_critic", _phase, role="training"),
    Hook(f"{_TRAINER}._update_actor", "train.update", _phase, role="training"),
    Hook(f"{_MANAGER}.update_weights", "refit.sync", sync.Sync, ("global_steps",), role="weight_sync"),
    Hook(f"{_MANAGER}.abort_replicas", "refit.drain", sync.phase, role="weight_sync"),
    Hook(f"{_MANAGER}.release_kv_cache_replicas", "refit.release_kv_cache", sync.phase, role="weight_sync"),
    Hook(f"{_MANAGER}.build_process_group", "refit.setup_registration", sync.Stage),
    Hook(f"{_MANAGER}.resume_kv_cache_replicas", "refit.rollout_readiness", sync.Stage),
    Hook(f"{_MANAGER}.resume_generation_replicas", "refit.rollout_readiness", sync.Stage),
)

INTEGRATION = Integration("verl", ">=0.9.1,<0.10", hooks=_HOOKS)
