"""Attribute names. docs/attributes.md says what each one means."""

RUN_ID = "rl.run.id"
LAUNCH_ID = "rl.launch.id"
TRIAL_ID = "rl.trial.id"

ROLLOUT_ID = "rl.rollout.id"
ROLLOUT_UID = "rl.rollout.uid"
SESSION_UID = "rl.rollout.session_uid"
GROUP_ID = "rl.rollout.group_id"
STATUS = "rl.rollout.status"
TASK_NAME = "rl.task.name"
TRAIN_STEP = "rl.train_step"
MODEL_STEP = "rl.model_step"
PRODUCER_FUTURE_STEP = "rl.producer_future_step"
PRODUCE_BATCH_ID = "rl.produce_batch_id"
STALENESS = "rl.staleness"
WORKER_RANK = "rl.worker.rank"
REWARD = "rl.reward"
OUTCOME = "rl.outcome"
STUCK_IN = "rl.stuck.stage"

ROLE = "rl.role"
ROLES = ("queue", "generation", "tool", "reward", "training", "weight_sync", "validation", "checkpoint")
VALIDATION = "rl.validation"
BACKGROUND = "rl.background"

INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
FUNCTION_REWARD = r"t?rl\.reward\.(.+)"
SWALLOWED = "rl.swallowed"
SWALLOWED_AT = "rl.swallowed_at"
# A step's figures. They are keywords too, and are stored under these names.
FIGURES = (
    "loss",
    "grad_norm",
    "entropy",
    "kl",
    "clip_share",
    "logprob_gap",
    "learning_rate",
    "importance_ratio",
)

CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
FINISH_REASONS = "gen_ai.response.finish_reasons"
ERROR_TYPE = "error.type"

SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
ENGINE_KIND = "rl.engine.kind"
ENGINE_REQUESTS = "rl.engine.requests"
ENGINE_SENT = "rl.engine.sent"
PREEMPTIONS = "rl.engine.preemptions"
# As in vLLM's own spans.
QUEUE_S = "gen_ai.latency.time_in_queue"
PREFILL_S = "gen_ai.latency.time_in_model_prefill"
DECODE_S = "gen_ai.latency.time_in_model_decode"
ENGINE_TIMES = (QUEUE_S, PREFILL_S, DECODE_S)

GPU_UUID = "rl.gpu.uuid"
GPU_ALLOCATED = "rl.gpu.allocated_bytes"
GPU_RESERVED = "rl.gpu.reserved_bytes"
GPU_PEAK = "rl.gpu.peak_bytes"
GPU_KERNEL_S = "rl.gpu.kernel_s"
GPU_COMMUNICATION_S = "rl.gpu.communication_s"
GPU_IDLE_S = "rl.gpu.idle_s"

SERVICE_NAME = "service.name"
GIT_COMMIT = "vcs.ref.head.revision"
GIT_DIRTY = "rl.git.dirty"
HOST_NAME = "host.name"
PROCESS_PID = "process.pid"
PROCESS_TITLE = "process.title"
PROCESS_RANK = "rl.process.rank"
PROCESS_LOCAL_RANK = "rl.process.local_rank"
SAMPLER = "rl.sampler"
CLUSTER_GPUS = "rl.cluster.gpus"
RAY_ROLE = "ray.role"
RAY_NSIGHT_REPORT = "ray.nsight.report"
RAY_JOB_ID = "ray.job.id"
RAY_NODE_ID = "ray.node.id"
RAY_WORKER_ID = "ray.worker.id"
RAY_ACTOR_ID = "ray.actor.id"
RAY_ACTOR_CLASS = "ray.actor.class"

# The fields of a rollout that are ids or text, and those that are integers.
TEXT_FIELDS = {
    "uid": ROLLOUT_UID,
    "session_uid": SESSION_UID,
    "group_id": GROUP_ID,
    "status": STATUS,
    "task_name": TASK_NAME,
    "produce_batch_id": PRODUCE_BATCH_ID,
}
INTEGER_FIELDS = {
    "train_step": TRAIN_STEP,
    "model_step": MODEL_STEP,
    "producer_future_step": PRODUCER_FUTURE_STEP,
    "worker_rank": WORKER_RANK,
}
ROLLOUT_FIELDS = TEXT_FIELDS | INTEGER_FIELDS

REFIT = "rl.refit."
REFIT_VERSION = REFIT + "version"
REFIT_BACKEND = REFIT + "backend"
REFIT_COLD_WARM = REFIT + "cold_warm"
REFIT_BYTES = REFIT + "bytes"
REFIT_WIRE_GBPS = REFIT + "wire_gb_per_s"
REFIT_DURATION = REFIT + "duration_s"
REFIT_UNATTRIBUTED = REFIT + "unattributed_s"
REFIT_PAUSED = REFIT + "paused_s"
REFIT_WAITED = REFIT + "waited_s"
REFIT_DROPPED = REFIT + "dropped"
REFIT_DIGEST = REFIT + "digest"
REFIT_STAGE = REFIT + "stage"
REFIT_STATUS = REFIT + "status"
REFIT_COUNT = REFIT + "count"
REFIT_METADATA = REFIT + "metadata."
REFIT_PHASE = REFIT + "phase"
REFIT_POSITION_ESTIMATED = REFIT + "position_estimated"
REFIT_IMPORTED = REFIT + "imported"
REFIT_TIME_ESTIMATED = REFIT + "time_estimated"
REFIT_HIDDEN = REFIT + "hidden_repeats"
