"""From the answers of vLLM, SGLang, llama.cpp or any OpenAI API to a span's attributes. No text is read."""

from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType

from otel_rl_exporters.format import attributes as names
from otel_rl_exporters.format.values import clean_text

Figures = dict[str, Any]

_MAX_REASON_BYTES = 32
_MAX_REASONS = 64


class _Reason(Struct):
    type: str | None = None


class _Choice(Struct):
    finish_reason: str | None = None
    stop_reason: Raw | UnsetType = UNSET  # only vLLM has it
    matched_stop: Raw | UnsetType = UNSET  # only SGLang has it


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    # The Responses API's names
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None


class _VllmTimes(Struct):
    queue_time_ms: float | None = None
    time_to_first_token_ms: float | None = None  # from when it was scheduled
    generation_time_ms: float | None = None


class _LlamaTimes(Struct):
    cache_n: int | None = None
    prompt_n: int = 0
    prompt_ms: float = 0
    predicted_n: int = 0
    predicted_ms: float = 0


class _SglangInfo(Struct):
    finish_reason: _Reason | str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    num_retractions: int | None = None
    queue_time: float | None = None
    forward_entry_time: float | None = None
    prefill_finished_time: float | None = None
    request_finished_ts: float | None = None


class Answer(Struct):
    """A whole body, or one event of a stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    system_fingerprint: str | None = None
    metrics: _VllmTimes | None = None
    timings: _LlamaTimes | None = None
    meta_info: _SglangInfo | None = None
    stop_type: str | None = None
    response: "Answer | str | None" = None  # in the Responses API's last event


def figures_of(answer: Answer, took_s: float) -> Figures:
    """`took_s` is how long the client has waited for it."""
    if isinstance(answer.response, Answer):
        return figures_of(answer.response, took_s)
    choices = answer.choices or []
    reasons = [choice.finish_reason for choice in choices]
    found: Figures = {}
    if usage := answer.usage:
        details = usage.prompt_tokens_details or usage.input_tokens_details
        found[names.INPUT_TOKENS] = _either(usage.prompt_tokens, usage.input_tokens)
        found[names.OUTPUT_TOKENS] = _either(usage.completion_tokens, usage.output_tokens)
        found[names.CACHED_TOKENS] = details and details.cached_tokens
    if times := answer.timings:
        found |= _of_llama(times, took_s)
        reasons = reasons or ["length" if answer.stop_type == "limit" else answer.stop_type and "stop"]
    elif info := answer.meta_info:
        found |= _of_sglang(info)
        reasons = [info.finish_reason.type if isinstance(info.finish_reason, _Reason) else info.finish_reason]
    elif any(choice.matched_stop is not UNSET for choice in choices):
        found[names.ENGINE_KIND] = "sglang"
    elif _is_vllms(answer):
        found[names.ENGINE_KIND] = "vllm"
        if vllm := answer.metrics:
            given = vllm.queue_time_ms, vllm.time_to_first_token_ms, vllm.generation_time_ms
            found |= dict(zip(names.ENGINE_TIMES, (ms and ms / 1000 for ms in given), strict=True))
    return tidied(found, reasons)


def tidied(found: Figures, reasons: list[str | None]) -> Figures:
    """Without what is unknown."""
    known = [clean_text(reason, _MAX_REASON_BYTES) for reason in reasons[:_MAX_REASONS] if reason]
    found[names.FINISH_REASONS] = known or None
    return {key: value for key, value in found.items() if value is not None}


def between(start_s: float | None, end_s: float | None) -> float | None:
    """An engine leaves a time at 0 until it has come."""
    return max(end_s - start_s, 0) if start_s and end_s else None


def _either(first: int | None, second: int | None) -> int | None:
    return second if first is None else first


def _is_vllms(answer: Answer) -> bool:
    is_marked = (answer.system_fingerprint or "").startswith("vllm")
    return is_marked or any(choice.stop_reason is not UNSET for choice in answer.choices or ())


def _of_llama(times: _LlamaTimes, took_s: float) -> Figures:
    prefill_s, decode_s = times.prompt_ms / 1000, times.predicted_ms / 1000
    return {
        names.ENGINE_KIND: "llama.cpp",
        names.INPUT_TOKENS: times.prompt_n + max(times.cache_n or 0, 0),
        names.OUTPUT_TOKENS: times.predicted_n,
        names.CACHED_TOKENS: times.cache_n,
        names.QUEUE_S: max(
            took_s - prefill_s - decode_s, 0
        ),  # it does not say, so this has the network's too
        names.PREFILL_S: prefill_s,
        names.DECODE_S: decode_s,
    }


def _of_sglang(info: _SglangInfo) -> Figures:
    return {
        names.ENGINE_KIND: "sglang",
        names.INPUT_TOKENS: info.prompt_tokens,
        names.OUTPUT_TOKENS: info.completion_tokens,
        names.CACHED_TOKENS: info.cached_tokens,
        names.PREEMPTIONS: info.num_retractions or None,
        names.QUEUE_S: info.queue_time,
        names.PREFILL_S: between(info.forward_entry_time, info.prefill_finished_time),
        names.DECODE_S: between(info.prefill_finished_time, info.request_finished_ts),
    }
