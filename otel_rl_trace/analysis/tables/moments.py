"""The Unix times at which findings begin and end."""

from otel_rl_trace.analysis.tables.trace_model import TraceModel


def step_start_s(
    model: TraceModel, step: int | None, *, run: int | None = None, job: int | None = None
) -> float | None:
    """When the step's first span began. `run` and `job` are keys of the table `work`."""
    start_s: float | None = model.need("work").value(
        """SELECT min(start_s) FROM work WHERE train_step = $step
        AND coalesce(run_key = $run::UBIGINT, true) AND coalesce(job = $job::UBIGINT, true)""",
        step=step,
        run=run,
        job=job,
    )
    return start_s


def step_end_s(model: TraceModel, step: int, *, run: int) -> float | None:
    """When the step's last span ended."""
    query = "SELECT max(end_s) FROM work WHERE train_step = $step AND run_key = $run"
    end_s: float | None = model.need("work").value(query, step=step, run=run)
    return end_s


def over_since_s(model: TraceModel, stretches: list[tuple[float, float]]) -> float | None:
    """The end of the last of these, each a start and an end. None if they recur, and more are to be expected.

    What recurs is over once it has stayed away for twice as long as it ever did before.
    """
    (_, last_s), *later = sorted(stretches)
    longest_gap_s = 0.0
    for start_s, end_s in later:
        longest_gap_s = max(longest_gap_s, start_s - last_s)
        last_s = max(last_s, end_s)
    return last_s if max(model.liveness.now_s - last_s, 0) >= 2 * longest_gap_s else None


def last_heard_s(model: TraceModel, writer: str | None) -> float | None:
    """The time of a process's last line."""
    last_s: float | None = model.db.value(
        "SELECT last_s FROM processes WHERE writer = $writer", writer=writer
    )
    return last_s


def relaunched_s(model: TraceModel, after_s: float | None) -> float | None:
    """When the first launch that began after this moment did so."""
    start_s: float | None = model.db.value(
        """SELECT min(first_s) AS began_s FROM selected_writers WHERE launch NOT NULL
        GROUP BY launch HAVING began_s >= $after_s::DOUBLE ORDER BY began_s LIMIT 1""",
        after_s=after_s,
    )
    return start_s
