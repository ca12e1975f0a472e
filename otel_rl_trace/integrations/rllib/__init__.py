"""RLlib's functions that are traced, on its default API stack. It never imports RLlib."""

from otel_rl_trace.integrations.functions.hook import Hook
from otel_rl_trace.integrations.rllib import algorithm, env_calls, runners
from otel_rl_trace.integrations.table import Integration
from otel_rl_trace.tracing import hooks

_ALGORITHM = "ray.rllib.algorithms.algorithm:Algorithm"
_SAMPLE_ALL = "ray.rllib.execution.rollout_ops:synchronous_parallel_sample"
_RUNNERS = "ray.rllib.env.env_runner_group:EnvRunnerGroup"
_LEARNERS = "ray.rllib.core.learner.learner_group:LearnerGroup"
_LEARNER = "ray.rllib.core.learner.learner:Learner"
_ASYNC_LEARNER = "ray.rllib.algorithms.impala.impala_learner:IMPALALearner"
_ANY_RUNNER = "ray.rllib.env.env_runner:EnvRunner"


def _runner_hooks(runner: str) -> tuple[Hook, ...]:
    return (
        Hook(f"{runner}.make_env", "rollout", runners.make_env),
        Hook(f"{runner}._new_episode", "rollout", runners.new_episode, ("env_index", "episodes")),
        Hook(f"{runner}.sample", "env_runner.sample", runners.Sampling, role="generation", always=True),
        Hook(f"{runner}.set_state", "refit.cycle", runners.load_weights, ("state",)),
    )


_HOOKS = (
    Hook(f"{_ALGORITHM}.__init__", "tune.trial", algorithm.join_trial, ("config",)),
    Hook(f"{_ALGORITHM}.step", "train.step", algorithm.Step),
    Hook(f"{_ALGORITHM}.evaluate", "validation", algorithm.validation, role="validation", always=True),
    Hook(f"{_ALGORITHM}.save_to_path", "checkpoint", algorithm.after_step, role="checkpoint", always=True),
    Hook(_SAMPLE_ALL, "train.sample", algorithm.phase, role="generation"),
    Hook(f"{_RUNNERS}.sync_weights", "train.send_weights", algorithm.phase, role="weight_sync"),
    Hook(f"{_RUNNERS}.sync_env_runner_states", "train.sync_connectors", algorithm.phase, role="training"),
    Hook(f"{_LEARNERS}.update", "train.update", algorithm.phase, role="training"),
    Hook(f"{_LEARNER}.update", "learner.update", algorithm.update, role="training"),
    Hook(f"{_ASYNC_LEARNER}.update", "learner.receive", algorithm.receive, role="training"),
    Hook(f"{_LEARNER}._make_batch_if_necessary", "consumed", algorithm.note_staleness, ("training_data",)),
    Hook(f"{_ANY_RUNNER}._try_env_step", env_calls.STEP, runners.env_call),
    Hook(f"{_ANY_RUNNER}._try_env_reset", env_calls.RESET, runners.env_call),
    *_runner_hooks("ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner"),
    *_runner_hooks("ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner"),
)

INTEGRATION = Integration("ray[rllib]", ">=2.61,<2.62", hooks=_HOOKS)

hooks.heartbeat_entries.append(env_calls.open_late_spans)
