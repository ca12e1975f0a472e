"""From the `/metrics` of vLLM, SGLang or llama.cpp to one set of figures."""

import math
import re
from collections import defaultdict

from otel_rl_exporters.format.samples import EngineSample

# For each field its metrics, of which the first that is there counts. Later ones are older names.
_METRICS = {
    "vllm": {
        "running": "num_requests_running",
        "waiting": "num_requests_waiting",
        "kv_usage": "kv_cache_usage_perc gpu_cache_usage_perc",
        "preemptions": "num_preemptions_total",
        "prefix_queries": "prefix_cache_queries_total gpu_prefix_cache_queries_total",
        "prefix_hits": "prefix_cache_hits_total gpu_prefix_cache_hits_total",
        "input_tokens": "prompt_tokens_total",
        "output_tokens": "generation_tokens_total",
        "progress": "iteration_tokens_total_count",
        "finished": "request_success_total",
        "queue_s": "request_queue_time_seconds_sum",
        "prefill_s": "request_prefill_time_seconds_sum",
        "decode_s": "request_decode_time_seconds_sum",
    },
    "sglang": {
        "running": "num_running_reqs",
        "waiting": "num_queue_reqs",
        "kv_usage": "token_usage",
        "kv_tokens": "max_total_num_tokens",
        "block_tokens": "page_size",
        "preemptions": "num_retracted_requests_total",
        "prefix_queries": "prompt_tokens_total",
        "prefix_hits": "cached_tokens_total",
        "input_tokens": "prompt_tokens_total",
        "output_tokens": "generation_tokens_total",
        "progress": "realtime_tokens_total",
        "finished": "num_requests_total",
        "queue_s": "queue_time_seconds_sum",
    },
    "llamacpp": {
        "running": "requests_processing",
        "waiting": "requests_deferred",
        "input_tokens": "prompt_tokens_total",
        "output_tokens": "tokens_predicted_total",
        "progress": "n_decode_total",
        "prefill_s": "prompt_seconds_total",
        "decode_s": "tokens_predicted_seconds_total",
    },
}
_NOT_SUMS = ("kv_usage", "block_tokens")
_NAMES = {name for table in _METRICS.values() for names in table.values() for name in names.split()}
_NAMES |= {"cache_config_info", "engine_sleep_state"}
# A whole parser takes twenty times as long, on the histograms that we have no use for.
_LINE = re.compile(rf"\n({'|'.join(_METRICS)})[:_]({'|'.join(_NAMES)})(\{{.*\}})? (\S+)")
_LABEL = re.compile(r'[{,](num_gpu_blocks|block_size|enable_prefix_caching)="(\w+)"')
# Each rank of one SGLang replica may repeat its figures, and each priority has its part of them.
_REPEATS = re.compile(r'[{,]((tp|pp)_rank="[1-9]|priority="[^"])')


def read(text: str, sample: EngineSample) -> None:
    """Fill `sample` in. Its `kind` stays None if the text is no engine's."""
    values: dict[str, list[float]] = defaultdict(list)
    kind = None
    for kind, name, labels, value in _LINE.findall(f"\n{text}"):  # noqa: B007
        if name == "cache_config_info":
            _read_settings(dict(_LABEL.findall(labels)), sample)
        elif name == "engine_sleep_state":
            sample.asleep |= '"awake"' in labels and float(value) == 0
        elif not _REPEATS.search(labels) and math.isfinite(number := float(value)):
            values[name].append(number)
    if kind is None:
        return
    sample.kind = "llama.cpp" if kind == "llamacpp" else kind
    for field, names in _METRICS[kind].items():
        found = next(filter(None, map(values.get, names.split())), None)
        if found is not None:
            setattr(sample, field, round(max(found) if field in _NOT_SUMS else sum(found), 4))
            sample.replicas = len(found) if field == "running" else sample.replicas
    if kind == "sglang":  # it lists a counter only once that has counted
        sample.preemptions = sample.preemptions or 0
        sample.prefix_hits = sample.prefix_hits or 0


def _read_settings(labels: dict[str, str], sample: EngineSample) -> None:
    blocks, size = labels.get("num_gpu_blocks", ""), labels.get("block_size", "")
    if blocks.isdecimal() and size.isdecimal():
        sample.block_tokens = int(size)
        sample.kv_tokens = int(blocks) * int(size)
    sample.caches_prefixes = {"True": True, "False": False}.get(labels.get("enable_prefix_caching", ""))
