"""TRL's GRPO and RLOO trainers. It never imports TRL."""

from collections.abc import Iterator

from otel_rl_trace.integrations.table import Hook, Integration
from otel_rl_trace.integrations.trl import completions, training

_GRPO = "trl.trainer.grpo_trainer:GRPOTrainer"
_RLOO = "trl.trainer.rloo_trainer:RLOOTrainer"
_VLLM = "trl.generation.vllm_generation:VLLMGeneration"
_TIMER = "trl.extras.profiling:ProfilingContext"
# What they inherit is hooked where it is defined, or a class that comes between would be skipped.
_BASE = "transformers.trainer:Trainer"


def _of_a_trainer(name: str) -> Iterator[Hook]:
    yield Hook(f"{name}._generate_and_score_completions", "rollout", completions.Batch, ("inputs",))
    yield Hook(f"{name}._generate", "generate", completions.all_turns, role="generation")
    yield Hook(f"{name}._generate_single_turn", "generate", completions.turn, ("prompt_ids",), "generation")
    yield Hook(f"{name}._calculate_rewards", "reward", completions.Scoring)
    log_probs = f"{name}._get_per_token_logps_and_entropies"
    yield Hook(log_probs, "train.log_probs", completions.log_probs, role="training")
    yield Hook(f"{name}.compute_loss", "train.forward", training.phase, role="training")


_HOOKS = (
    *_of_a_trainer(_GRPO),
    *_of_a_trainer(_RLOO),
    Hook(f"{_GRPO}._tool_call_loop", "tool", completions.ToolLoop, ("prompt_ids", "completion_ids"), "tool"),
    # TRL times each reward function, be it plain, asynchronous or a model.
    Hook(f"{_TIMER}.__enter__", "reward", completions.reward_begins, role="reward"),
    Hook(f"{_TIMER}.__exit__", "reward", completions.reward_ends, ("exc_val",)),
    Hook(f"{_VLLM}.generate", "generate", completions.vllm_turn, ("prompts",), "generation"),
    Hook(f"{_VLLM}.sync_weights", "refit.cycle", completions.sync),
    Hook(f"{_BASE}.train", "train.step", training.Training),
    Hook(f"{_BASE}.get_batch_samples", "train.load_batch", training.step_begins),
    Hook(f"{_BASE}._maybe_log_save_evaluate", "train.step", training.StepEnds),
    Hook("accelerate.accelerator:Accelerator.backward", "train.backward", training.phase, role="training"),
    Hook("accelerate.optimizer:AcceleratedOptimizer.step", "train.update", training.phase, role="training"),
    Hook(f"{_BASE}.evaluate", "validation", training.aside, role="validation", always=True),
    Hook(f"{_BASE}._save_checkpoint", "checkpoint", training.aside, role="checkpoint", always=True),
)

INTEGRATION = Integration("trl", ">=1.4,<2", hooks=_HOOKS)
