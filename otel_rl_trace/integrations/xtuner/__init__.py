"""XTuner's functions that get a span. It never imports XTuner."""

from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.integrations.xtuner import rollouts, trainer

_VERSIONS = ">=0.2"
_TRAINERS = "xtuner.v1.train.rl_trainer"
_BASE = f"{_TRAINERS}:BaseRLTrainer"
_CONTROLLER = "xtuner.v1.rl.trainer.controller:TrainingController"
_UPDATER = "xtuner.v1.rl.weight_update.update_weighter:WeightUpdater"
_PRODUCER = "xtuner.v1.rl.agent_loop_manager.produce_utils:BaseProduceContext"
_LOOP = "xtuner.v1.rl.agent_loop.agent_loop:AgentLoop"
_COMPOSED = "xtuner.v1.rl.judger.composed:ComposedJudger"
_WORKER = "xtuner.v1.rl.rollout.worker:RolloutWorker"
_STATE = ("rollout_state",)

_HOOKS = (
    Hook(f"{_TRAINERS}:RLColocateTrainer.fit", "train.step", trainer.fit),
    Hook(f"{_TRAINERS}:RLDisaggregatedTrainer.fit", "train.step", trainer.fit),
    Hook(
        f"{_TRAINERS}:RLDisaggregatedTrainer._sync_weights_and_save",
        "refit.sync",
        trainer.version,
        ("model_step",),
    ),
    Hook(f"{_BASE}._run_initial_evaluate", "validation", trainer.validation, role="validation", always=True),
    Hook(f"{_BASE}._run_evaluation", "validation", trainer.validation, role="validation"),
    Hook(f"{_CONTROLLER}.save", "checkpoint", trainer.checkpoint, role="checkpoint"),
    Hook(f"{_CONTROLLER}.save_hf", "checkpoint.hf", trainer.checkpoint, role="checkpoint"),
    Hook(f"{_UPDATER}.weight_update", "refit.cycle", trainer.cycle),
    Hook(f"{_PRODUCER}.generate_group", "rollout", rollouts.group, _STATE),
    Hook(f"{_PRODUCER}.put_generated_group", "filtered", rollouts.keep_or_drop, ("group",)),
    Hook(f"{_LOOP}.__init__", "agent_loop", rollouts.new_loop),
    Hook(f"{_LOOP}.run_judger", "reward", rollouts.reward, _STATE, role="reward"),
    Hook(f"{_COMPOSED}._judge_branch", "reward", rollouts.branch, ("key",), role="reward"),
    Hook(f"{_WORKER}.generate", "generate", rollouts.generate, _STATE, role="generation"),
)

INTEGRATION = Integration(
    "xtuner",
    _VERSIONS,
    hooks=_HOOKS,
    module=_TRAINERS,
    wrappers={Known(f"{_TRAINERS}:timer", "name, timer_dict"): trainer.timer},
    without="it has no steps or phases",
)
