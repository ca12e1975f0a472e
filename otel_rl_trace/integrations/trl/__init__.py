"""The table of TRL's GRPO and RLOO trainers. It never imports TRL."""

from otel_rl_trace.integrations import rows
from otel_rl_trace.integrations.table import Integration, Known
from otel_rl_trace.integrations.trl import asynchronous, completions, training, weights

_GRPO = "trl.trainer.grpo_trainer:GRPOTrainer"
_RLOO = "trl.trainer.rloo_trainer:RLOOTrainer"
_VLLM = "trl.generation.vllm_generation:VLLMGeneration"
_TIMER = "trl.extras.profiling:ProfilingContext"
# What they inherit is named where it is defined, or a class that comes between would be skipped.
_BASE = "transformers.trainer:Trainer"
_IS_TRAINING = "training.trainer.model.training"  # the loss of a validation batch is a part of `validation`


def _of_a_trainer(name: str) -> tuple[rows.Row, ...]:
    return (
        rows.Rollout(
            f"{name}._generate_and_score_completions",
            keep={"batch": completions.Batch},
            sample=lambda batch: batch.samples,
            validation=lambda trainer, /: not trainer.model.training,
            staleness=0,
            after="batch.outcomes",
        ),
        # With its tool calls. It is one span only if the job's `rollout_func` does it.
        rows.Generate(
            f"{name}._generate",
            around=completions.Generating,
            when="batch.has_rollout_func",
            sample=lambda batch: batch.samples,
            after=completions.tokens_of_rollout_func,
        ),
        rows.Generate(
            f"{name}._generate_single_turn",
            when=lambda trainer, /, batch: not trainer.use_vllm and batch.has_turns,  # or it also syncs
            sample=lambda batch, prompt_ids: batch.samples_asking(prompt_ids),
            after=completions.tokens_of_the_model,
        ),
        rows.Row(
            f"{name}._calculate_rewards", before=completions.offer_transcripts, around=completions.Scoring
        ),
        # Of the old and the reference policy. In the loss they are a part of `train.forward`.
        rows.Phase(f"{name}._get_per_token_logps_and_entropies", "train.log_probs", when="batch"),
        rows.Phase(f"{name}.compute_loss", "train.forward", when=_IS_TRAINING),
    )


_ROWS = (
    *_of_a_trainer(_GRPO),
    *_of_a_trainer(_RLOO),
    rows.Row(f"{_GRPO}._tool_call_loop", "tool", role="tool", around=completions.ToolLoop),
    # TRL times each reward function, be it plain, asynchronous or a model.
    rows.Row(f"{_TIMER}.__enter__", "reward", role="reward", before=completions.begin_reward),
    rows.Row(f"{_TIMER}.__exit__", before=completions.end_reward),
    rows.Generate(
        f"{_VLLM}.generate",
        when="batch.has_turns",
        sample=lambda batch, prompts: batch.samples_asking(prompts),
        after=completions.tokens_of_vllm,
    ),
    rows.WeightTransfer(
        f"{_VLLM}.sync_weights",
        backend="trl.vllm",
        transport="self.mode",
        work=completions.stage_of_sync,
        version="batch.trainer.state.global_step",
        rank="batch.trainer.accelerator.process_index",
        bytes=weights.bytes_sent,
    ),
    rows.Row(f"{_BASE}.train", "train.step", keep={"training": training.start}, around="training"),
    rows.Wait(f"{_BASE}.get_batch_samples", "train.load_batch", before=training.begin_step),
    rows.Row(f"{_BASE}._maybe_log_save_evaluate", "train.step", around=training.StepEnd),
    rows.Row(
        f"{_BASE}.training_step", "train.backward", before=training.end_backward, after=training.add_loss
    ),
    rows.Row(
        "accelerate.accelerator:Accelerator.backward",
        "train.backward",
        role="training",
        before=training.begin_backward,
    ),
    rows.Phase(
        "accelerate.optimizer:AcceleratedOptimizer.step",
        "train.update",
        when=_IS_TRAINING,
        before=training.end_backward,
    ),
    rows.Row(
        "accelerate.utils.operations:_gpu_gather",
        "train.wait_for_ranks",
        role="queue",
        before=completions.begin_wait,
    ),
    rows.Metrics(
        f"{_BASE}.log",
        when=lambda training: training.step.is_open,
        logged=training.logged,
        loss="loss",
        grad_norm="grad_norm",
        entropy="entropy",
        kl="kl",
        clip_share="clip_ratio/region_mean",
        logprob_gap="sampling/sampling_logp_difference/mean",
        learning_rate="learning_rate",
        importance_ratio="sampling/importance_sampling_ratio/mean",
    ),
    rows.Validation(f"{_BASE}.evaluate", when=training.generates, always=True),
    rows.Checkpoint(f"{_BASE}._save_checkpoint", when=training.generates, always=True),
)

_WALK = Known(f"{_VLLM}._iter_named_params")

INTEGRATION = Integration(
    "trl",
    ">=1.4.0,<=1.20.0",
    rows=_ROWS,
    module=_VLLM.partition(":")[0],
    wrappers={_WALK: weights.counted},
    optional=[_WALK],
    without="its refits have no bytes",
)
ASYNCHRONOUS = Integration("trl[vllm]", "==1.20.0", rows=asynchronous.ROWS)
