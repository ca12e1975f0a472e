"""The `verl.plugins` entry point. verl only imports it; with tracing off, that changes nothing.

verl finds us, and not we it, so that `VERL_USE_EXTERNAL_PLUGINS` has its say.
"""

from otel_rl_trace.integrations import registry, verl

registry.add(verl.INTEGRATION)
# A worker is killed and never exits, and verl's modules cannot turn up later.
registry.warn_of_missing("verl.")
