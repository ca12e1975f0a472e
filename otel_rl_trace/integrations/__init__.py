"""Ties tracing to threads and to Ray. Nothing is patched until tracing is on."""

from otel_rl_trace.integrations import ray, threads
from otel_rl_trace.tracing import hooks


def register() -> None:
    hooks.on_start += [threads.start, ray.start]
    hooks.on_stop += [threads.stop, ray.stop]
    hooks.agree_on_ids.append(ray.job.agree_on_ids)
    hooks.resource_attributes.append(ray.job.attributes)
    ray.arm_if_enabled()
