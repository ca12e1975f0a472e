"""slime's functions that get a span. It never imports slime."""

from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.slime import driver, rollouts, workers
from otel_rl_trace.integrations.table import Integration

_SET_UP = "slime.ray.placement_group"
_GROUP = "slime.ray.actor_group:RayTrainGroup"
_MANAGER = "slime.ray.rollout:RolloutManager"
_RANK = "slime.backends.megatron_utils.actor:MegatronTrainRayActor"
_ENGINE = "slime.backends.sglang_utils.sglang_engine:SGLangEngine"
_ROLLOUT = "slime.rollout.sglang_rollout"
_REWARD = "slime.rollout.rm_hub"
_FILTER = "slime.rollout.filter_hub.base_types"

_HOOKS = (
    Hook(f"{_SET_UP}:create_rollout_manager", "train.step", driver.watch_manager),
    Hook(f"{_GROUP}.async_train", "train.step", driver.train, ("rollout_id",)),
    Hook(f"{_GROUP}.save_model", "checkpoint", driver.checkpoint, role="checkpoint"),
    Hook(f"{_GROUP}.update_weights", "refit.sync", driver.sync, role="weight_sync"),
    Hook(f"{_RANK}.train", "train.update", workers.update, role="training"),
    Hook(f"{_RANK}.compute_log_prob", "train.log_prob", workers.log_prob, ("store_prefix",), role="training"),
    Hook(f"{_RANK}.update_weights", "refit.cycle", workers.cycle),
    Hook(f"{_ENGINE}.pause_generation", "refit.pause", workers.engine, role="weight_sync"),
    Hook(f"{_ENGINE}.flush_cache", "refit.flush_cache", workers.engine, role="weight_sync"),
    Hook(f"{_ENGINE}.continue_generation", "refit.resume", workers.engine, role="weight_sync"),
    Hook(f"{_MANAGER}.generate", "train.rollout", rollouts.batch, ("rollout_id",)),
    Hook(f"{_MANAGER}.eval", "validation", rollouts.validation, ("rollout_id",), role="validation"),
    Hook(f"{_ROLLOUT}:eval_rollout_single_dataset", "validation", rollouts.dataset, ("dataset_cfg",)),
    Hook(f"{_ROLLOUT}:generate_and_rm", "rollout", rollouts.rollout, ("args", "sample", "evaluation")),
    Hook("slime.utils.http_utils:post", "generate", rollouts.generate, ("url",), role="generation"),
    Hook(f"{_REWARD}:async_rm", "reward", rollouts.reward, ("args", "sample"), role="reward"),
    Hook(f"{_REWARD}:batched_async_rm", "reward", rollouts.rewards, ("args", "samples"), role="reward"),
    Hook(f"{_FILTER}:call_dynamic_filter", "filtered", rollouts.examine, ("args",)),
    Hook(f"{_FILTER}:MetricGatherer.on_dynamic_filter_drop", "filtered", rollouts.drop),
)

INTEGRATION = Integration("slime", ">=0.3.1,<0.4", hooks=_HOOKS)
