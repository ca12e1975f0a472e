"""The table of RLlib's default API stack. It never imports RLlib."""

from otel_rl_exporters.format.attributes import BACKGROUND
from otel_rl_trace.integrations import rows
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


def _of_a_runner(name: str) -> tuple[rows.Row, ...]:
    return (
        rows.Row(f"{name}.make_env", before=runners.make_env),
        rows.Row(f"{name}._new_episode", before=runners.new_episode),
        rows.Span(
            f"{name}.sample",
            "env_runner.sample",
            role="generation",
            always=True,
            around=runners.Sampling,
            worker_rank="self.worker_index",
            fields={
                BACKGROUND: runners.is_background,
                "rllib.env_steps": lambda result: sum(map(len, result)),
            },
        ),
        rows.WeightTransfer(
            f"{name}.set_state",
            when=runners.loads_weights,
            backend="rllib",
            transport=lambda runner, /: "evaluation" if runner.config.in_evaluation else None,
            work="installation",
            version=runners.version_of,
            rank="self.worker_index",
        ),
    )


_ROWS = (
    rows.Row(f"{_ALGORITHM}.__init__", around=algorithm.join_trial),
    rows.Step(
        f"{_ALGORITHM}.step",
        train_step=lambda algorithm, /: algorithm.iteration + 1,
        inside=algorithm.KeepStep,
    ),
    # With no evaluation runners, the local one evaluates, and its config does not say so.
    rows.Validation(
        f"{_ALGORITHM}.evaluate", keep={"validating": True}, around=algorithm.in_last_step, always=True
    ),
    rows.Metrics(
        f"{_ALGORITHM}.log_result",
        around=algorithm.in_last_step,
        logged=algorithm.of_the_policy,
        loss="total_loss",
        grad_norm="gradients_default_optimizer_global_norm",
        entropy="entropy",
        kl="mean_kl_loss",
    ),
    rows.Checkpoint(f"{_ALGORITHM}.save_to_path", around=algorithm.in_last_step, always=True),
    rows.Phase(_SAMPLE_ALL, "train.sample", role="generation"),
    rows.Phase(f"{_RUNNERS}.sync_weights", "train.send_weights", role="weight_sync"),
    rows.Phase(f"{_RUNNERS}.sync_env_runner_states", "train.sync_connectors"),
    rows.Phase(f"{_LEARNERS}.update", "train.update"),
    rows.Phase(
        f"{_LEARNER}.update",
        "learner.update",
        around=algorithm.update_in_a_thread,
        when=algorithm.is_remote_update,
        model_step="self._weights_seq_no",
    ),
    rows.Phase(
        f"{_ASYNC_LEARNER}.update",
        "learner.receive",
        before=algorithm.note_batch,
        when="self.config.num_learners",
        fields={BACKGROUND: True},
    ),
    rows.Row(f"{_LEARNER}._make_batch_if_necessary", before=algorithm.mark_stale),
    rows.Row(f"{_ANY_RUNNER}._try_env_step", env_calls.STEP, around=runners.env_call),
    rows.Row(f"{_ANY_RUNNER}._try_env_reset", env_calls.RESET, around=runners.env_call),
    *_of_a_runner("ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner"),
    *_of_a_runner("ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner"),
)

INTEGRATION = Integration("ray[rllib]", "==2.61.0", rows=_ROWS)

hooks.heartbeat_entries.append(env_calls.open_late_spans)
