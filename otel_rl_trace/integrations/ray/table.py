"""What we wrap in Ray. Each feature stands alone, so a changed Ray costs only those that it touches."""

from otel_rl_trace.integrations import ray
from otel_rl_trace.integrations.ray import deaths, marker, parent, private, trials, waits, workers
from otel_rl_trace.integrations.table import Integration, Known

INTEGRATIONS = (
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers={private.CONNECT: ray.connect, private.DISCONNECT: ray.disconnect},
        without="a job's processes may not share a run id, and its driver does not wait for their spans",
    ),
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers=parent.SENDING,
        needs=list(parent.RECEIVING),
        without=parent.WITHOUT,
        wanted=lambda config: config.propagate_ray,
    ),
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers={private.SERIALIZE: marker.serialize_once},
        without=marker.WITHOUT_SHORTCUT,
        wanted=lambda config: config.propagate_ray,
    ),
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers={Known("ray:init"): workers.init},
        without="workers get the config only from trace_runtime_env()",
        wanted=lambda config: config.configure_workers,
    ),
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers={deaths.ACTOR_DIED: deaths.made, deaths.OUT_OF_MEMORY: deaths.made},
        without=deaths.WITHOUT,
    ),
    Integration(
        "Ray",
        private.VERSIONS,
        module="ray",
        wrappers=dict.fromkeys(private.SUBMISSIONS, waits.submitted),
        without=waits.WITHOUT,
    ),
    Integration(
        "Ray Tune",
        private.VERSIONS,
        module=private.TRAINABLE_MODULE,
        wrappers={private.TRAIN_TRAINABLE: trials.train},
        without="the rollouts of its trials are not told apart",
    ),
)
