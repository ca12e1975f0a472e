"""The `verl.plugins` entry point. verl only imports it; with tracing off, that changes nothing."""

from otel_rl_trace.integrations import attach, patching

patching.refresh()
# A worker is killed and never exits, and verl's modules cannot turn up later.
attach.warn_of_moved("verl")
