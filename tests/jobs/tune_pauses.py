"""A class trainable under a scheduler that pauses. It fails, and is then restored with `Tuner.restore`."""

import os
import sys

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

import otel_rl_trace as rl

storage = sys.argv[1]


class PauseOnce(FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE if result["training_iteration"] == 1 else self.CONTINUE


class Learner(tune.Trainable):
    def step(self):
        rl.trace_event({"uid": self.iteration}, "rollout")
        if self.iteration == 1 and not os.path.exists(f"{storage}/mended"):
            raise RuntimeError("not yet")
        return {"done": self.iteration == 2}

    def save_checkpoint(self, folder):
        return {}

    def load_checkpoint(self, state):
        pass


ray.init(runtime_env=rl.trace_runtime_env())
config = tune.RunConfig(
    name="e",
    storage_path=storage,
    verbose=0,
    checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
)
tune.Tuner(Learner, tune_config=tune.TuneConfig(scheduler=PauseOnce()), run_config=config).fit()
open(f"{storage}/mended", "w").close()
assert not tune.Tuner.restore(f"{storage}/e", Learner, resume_errored=True).fit().errors
