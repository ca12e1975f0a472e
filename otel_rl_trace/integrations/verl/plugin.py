"""The `verl.plugins` entry point, which verl has from 0.9. With tracing off, importing it changes nothing."""

from otel_rl_trace.integrations import registry, verl

registry.add(verl.INTEGRATION)
# A worker is killed and never exits, and verl's modules cannot turn up later.
registry.warn_of_missing("verl.")
