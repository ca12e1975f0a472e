"""The GPUs, as NVML and torch's allocator saw them."""

from typing import NamedTuple

from otel_rl_trace.analysis.results.engines import GpuLoad, PhaseMemory
from otel_rl_trace.analysis.stats import thresholds
from otel_rl_trace.analysis.tables.engines import has_samples
from otel_rl_trace.analysis.tables.trace_model import TraceModel, once

# A power cap is met by any GPU that works hard.
IS_SLOWED = "coalesce(len(list_filter(throttled, lambda reason: reason <> 'power cap')) > 0, false)"


class Throttled(NamedTuple):
    host: str | None
    number: int
    share: float  # of its busy time
    reasons: list[str]
    clock_mhz: float
    usual_mhz: float | None  # of the other GPUs while they were busy, or else its own highest
    celsius: float | None
    writers: list[str]
    since_s: float


class Fault(NamedTuple):
    host: str | None
    number: int
    at_s: float
    is_lost: bool
    ecc_errors: float
    xids: list[int]
    writers: list[str]


@once
def gpu_loads(model: TraceModel) -> list[GpuLoad]:
    """Those on which some process ran."""
    if not has_samples(model, "gpus"):
        return []
    return model.need("gpu_samples").fetch(
        GpuLoad,
        f"""WITH ranks AS (
            SELECT u.host, index, list(DISTINCT process_rank ORDER BY process_rank) AS ranks
            FROM gpu_users u JOIN selected_writers USING (writer) WHERE process_rank NOT NULL GROUP BY ALL
        )
        SELECT host, index, coalesce(any_value(ranks), []) AS ranks,
            coalesce(sum(length_s) FILTER (busy NOT NULL), 0) / 3600 AS hours,
            coalesce(sum(length_s * (1 - busy)), 0) / 3600 AS idle_hours,
            max(used_bytes) AS peak_bytes, max(total_bytes) AS total_bytes,
            coalesce(sum(busy * {IS_SLOWED}::INT) / nullif(sum(busy), 0), 0) AS throttled_share
        FROM gpu_samples LEFT JOIN ranks USING (host, index) GROUP BY host, index
        HAVING count(processes) > 0 OR max(busy) > 0 ORDER BY host, index""",
    )


def idle_hours_by_phase(model: TraceModel) -> list[tuple[str, float]]:
    """By the phase of a step that had begun last, of those that were open. The most come first."""
    return model.need("gpu_samples").tuples(
        """WITH rounds AS (
            SELECT at_s, sum(length_s * (1 - busy)) / 3600 AS hours FROM gpu_samples
            SEMI JOIN (FROM gpu_samples WHERE processes NOT NULL OR busy > 0) USING (host, index)
            GROUP BY at_s
        ), placed AS (
            SELECT r.at_s, any_value(hours) AS hours, arg_max(name, start_s) AS name FROM rounds r LEFT JOIN (
                SELECT name, start_s, end_s FROM selected_spans
                WHERE subject IN ('step', 'refit') AND end_s NOT NULL
            ) ON r.at_s >= start_s AND r.at_s < end_s GROUP BY r.at_s
        )
        SELECT coalesce(name, 'no step'), sum(hours) FROM placed WHERE hours > 0 GROUP BY 1 ORDER BY 2 DESC"""
    )


@once
def throttled(model: TraceModel) -> list[Throttled]:
    """Those of the job's that were slowed for much of their work."""
    if not has_samples(model, "gpus"):
        return []
    found = model.need("gpu_samples").fetch(
        Throttled,
        f"""WITH at_work AS MATERIALIZED (
            SELECT *, throttled NOT NULL AS is_slowed FROM gpu_samples WHERE busy >= 0.5 AND clock_mhz > 0
        ), each AS MATERIALIZED (
            SELECT host, index, avg(is_slowed::INT) AS share, bool_or({IS_SLOWED}) AS is_faulty,
                list_sort(list_distinct(flatten(list(throttled) FILTER (is_slowed)))) AS reasons,
                median(clock_mhz) FILTER (is_slowed) AS clock_mhz, median(at_work.clock_mhz) AS mean_mhz,
                max(max_clock_mhz) AS max_mhz, max(celsius) AS celsius,
                count(*) FILTER (is_slowed) AS samples, min(at_s) FILTER (is_slowed) AS since_s
            FROM at_work GROUP BY ALL
        )
        SELECT host, index AS number, share, reasons, clock_mhz, coalesce(
                (SELECT median(mean_mhz) FROM each other
                    WHERE (other.host, other.index) <> (own.host, own.index)),
                CASE WHEN is_faulty THEN max_mhz END) AS usual_mhz, celsius, writers,
            since_s
        FROM each own JOIN (SELECT host, index, list(writer) AS writers FROM gpu_users GROUP BY ALL)
            USING (host, index)
        WHERE share >= {thresholds.WASTEFUL_SHARE} AND samples >= {thresholds.MIN_SAMPLES}
        ORDER BY clock_mhz""",
    )
    return [each for each in found if (each.usual_mhz or 0) >= thresholds.THROTTLE_RATIO * each.clock_mhz]


@once
def faults(model: TraceModel) -> list[Fault]:
    """Errors that one of the job's GPUs had during the run."""
    if not has_samples(model, "gpus"):
        return []
    return model.need("gpu_samples").fetch(
        Fault,
        """SELECT host, index AS number, min(at_s) AS at_s, coalesce(bool_or(is_lost), false) AS is_lost,
            max(new_errors) AS ecc_errors, coalesce(list_distinct(flatten(list(xids))), []) AS xids,
            any_value(writers) AS writers
        FROM (
            SELECT *, coalesce(ecc_errors, 0)
                - first(coalesce(ecc_errors, 0)) OVER (PARTITION BY host, index ORDER BY at_s) AS new_errors
            FROM gpu_samples
        ) JOIN (SELECT host, index, list(writer) AS writers FROM gpu_users GROUP BY ALL) USING (host, index)
        WHERE is_lost OR new_errors > 0 OR len(xids) > 0 GROUP BY host, index ORDER BY at_s""",
    )


def holders(model: TraceModel, writer: str | None, at_s: float) -> list[tuple[int, float]]:
    """The pids and their bytes on a process's GPU, as last seen before then."""
    if not has_samples(model, "gpus"):
        return []
    return model.need("gpu_samples").tuples(
        """SELECT pid, bytes FROM (
            SELECT try_cast(key AS BIGINT) AS pid, number(processes, key) AS bytes FROM (
                SELECT processes, unnest(json_keys(processes)) AS key FROM (
                    FROM gpu_samples JOIN gpu_users USING (host, index)
                    WHERE writer = $writer AND at_s <= $at_s ORDER BY at_s DESC, used_bytes DESC LIMIT 1))
        ) WHERE pid NOT NULL AND bytes > 0 ORDER BY bytes DESC""",
        writer=writer,
        at_s=at_s,
    )


def kept_by_step(model: TraceModel, writer: str | None) -> list[tuple[int, float]]:
    """The least that torch had allocated at the end of any phase of each step."""
    return model.db.tuples(
        """SELECT train_step, min(number(attrs, 'rl.gpu.allocated_bytes')) AS bytes FROM selected_spans
        WHERE writer = $writer AND train_step NOT NULL AND contains(attrs, '"rl.gpu.allocated_bytes"')
            AND outcome = 'ok' GROUP BY train_step HAVING bytes > 0 ORDER BY train_step""",
        writer=writer,
    )


def phase_memory(model: TraceModel) -> list[PhaseMemory]:
    return model.db.fetch(
        PhaseMemory,
        """SELECT name AS stage, max(number(attrs, 'rl.gpu.peak_bytes')) AS peak_bytes,
            max(number(attrs, 'rl.gpu.allocated_bytes')) AS allocated_bytes,
            max(number(attrs, 'rl.gpu.reserved_bytes')) AS reserved_bytes
        FROM selected_spans WHERE rollout IS NULL AND contains(attrs, '"rl.gpu.allocated_bytes"')
        GROUP BY name HAVING allocated_bytes NOT NULL
        ORDER BY coalesce(peak_bytes, allocated_bytes) DESC, name LIMIT 50""",
    )
