"""How the job stands at one look."""

from collections import Counter
from dataclasses import dataclass, field

from otel_rl_exporters.format.samples import EngineSample, GpuSample, is_loopback
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.engines import has_samples
from otel_rl_trace.analysis.tables.stacks import decoded
from otel_rl_trace.analysis.tables.trace_model import TraceModel

PROCESS_STATES = {
    "alive": ("alive", "late", "mute"),
    "frozen": ("frozen", "stopped"),
    "dead": ("gone", "reported", "restarted", "silent"),
}
OPEN_KINDS = ("rollout", "refit", "step")


@dataclass
class Readings:
    in_flight: int = 0
    oldest_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(OPEN_KINDS, 0.0))
    processes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PROCESS_STATES, 0))
    silence_s: float = 0.0  # 0 once the run has ended
    engines: dict[str, EngineSample] = field(default_factory=dict)  # the latest of each
    gpus: dict[tuple[str, str], GpuSample] = field(default_factory=dict)  # by host and index

    def add(self, model: TraceModel) -> None:
        """Take in one run."""
        db = model.need("rollouts")
        self.in_flight += db.value(
            "SELECT count(*) FROM innermost WHERE rollout IS NOT NULL AND NOT (lost OR retried)"
        )
        if model.liveness.state == "ended":
            return
        self._add_samples(model)
        self.silence_s = max(self.silence_s, model.liveness.silence_s)
        ages = db.tuples(
            """SELECT subject, max(now_s - start_s) FROM open_spans
            WHERE NOT (lost OR abandoned) AND subject IN (SELECT unnest($kinds)) GROUP BY subject""",
            kinds=OPEN_KINDS,
        )
        for kind, age_s in ages:
            self.oldest_s[kind] = max(self.oldest_s[kind], age_s)
        lives = Counter(db.column("SELECT life FROM processes WHERE NOT closed"))
        for state, its_lives in PROCESS_STATES.items():
            self.processes[state] += sum(lives[life] for life in its_lives)

    def _add_samples(self, model: TraceModel) -> None:
        if not (has_samples(model, "engine") or has_samples(model, "gpus")):
            return
        rows = model.need("sampled").tuples(
            """SELECT kind, host, arg_max(data, at_s) FROM sampled WHERE at_s > $from_s
            GROUP BY kind, host, attr(data, 'address') ORDER BY max(at_s) LIMIT 4096""",
            from_s=model.liveness.now_s - thresholds.CASCADE_S,
        )
        for kind, host, text in rows:
            if kind == "gpus":
                for gpu in (decoded(text, dict[str, list[GpuSample]]) or {}).get("gpus", ()):
                    self.gpus[str(host), str(gpu.index)] = gpu
            elif engine := decoded(text, EngineSample):
                self.engines[
                    f"{engine.address} on {host}" if is_loopback(engine.address) else engine.address
                ] = engine
