"""AReaL's functions that get a span. It never imports AReaL."""

from otel_rl_trace.integrations.areal import trainer, workflows
from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.parts import steps, weights
from otel_rl_trace.integrations.table import Integration, Known

_TRAINER = "areal.trainer.rl_trainer:PPOTrainer"
_EXECUTOR = "areal.infra.workflow_executor"
_DISPATCHER = f"{_EXECUTOR}:BatchTaskDispatcher"
_ENGINE = "areal.infra.remote_inf_engine:RemoteInfEngine"
_PERF_TRACER = "areal.utils.perf_tracer"

_HOOKS = (
    Hook(f"{_TRAINER}.train", "train", trainer.loop),
    Hook(f"{_TRAINER}._evaluate_fn", "validation", steps.phase, role="validation"),
    Hook("areal.engine.fsdp_engine:FSDPEngine.update_weights", "refit.cycle", trainer.cycle, ("meta",)),
    Hook(f"{_ENGINE}.pause_generation", "refit.pause", weights.phase, role="weight_sync"),
    Hook(f"{_ENGINE}.continue_generation", "refit.resume", weights.phase, role="weight_sync"),
    Hook(f"{_DISPATCHER}._get_next_task_for_submission", "group", workflows.submit),
    Hook(f"{_DISPATCHER}.active_submit_and_wait", "consumed", workflows.consume),
    Hook(f"{_EXECUTOR}:trace_session_event", "filtered", workflows.decide),
    workflows.ROLLOUT,
    Hook(f"{_ENGINE}.agenerate", "generate", workflows.generate, ("req",), role="generation"),
    Hook("areal.api.reward_api:AsyncRewardWrapper.__call__", "reward", workflows.reward, role="reward"),
)

INTEGRATION = Integration(
    "areal",
    ">=1.0.4,<1.1",
    hooks=_HOOKS,
    module=_PERF_TRACER,
    wrappers={Known(f"{_PERF_TRACER}:trace_scope", "name, ..."): trainer.scope},
    without="its train steps have no spans",
)
