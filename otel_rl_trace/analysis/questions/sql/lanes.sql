-- For each worker, the stretches in which it was busy between $from_s and $to_s.
WITH leaves AS MATERIALIZED (
    SELECT writer, coalesce(worker_rank, rank) AS rank, name, start_s < $to_s AND end_s > $from_s AS during,
        greatest(start_s, $from_s) - $from_s AS from_s, least(end_s, $to_s) - $from_s AS to_s
    FROM work LEFT JOIN phase_ranks USING (span)
    WHERE job = hash($launch::VARCHAR) AND first_start_s IS NULL AND NOT is_job(name)
        AND (of_rollout OR parent IS NOT NULL OR subject <> 'step') AND role IS DISTINCT FROM 'queue'
        AND name NOT IN (SELECT name FROM name_roles WHERE is_a_wait(name))
), doing AS MATERIALIZED (
    -- In a process that has one rank, a span that does not give it is that rank's too.
    SELECT leaves.* REPLACE (coalesce(rank, only_rank) AS rank) FROM leaves LEFT JOIN (
        SELECT writer, min(rank) AS only_rank FROM leaves GROUP BY writer HAVING min(rank) = max(rank)
    ) USING (writer)
), reached AS (
    SELECT *, max(to_s) OVER (PARTITION BY writer, rank ORDER BY from_s, to_s
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reached_s
    FROM doing WHERE during
), pieces AS (
    -- Each moment goes to one span. Of the pieces too short to draw, the commonest stage in a slice stands for all.
    SELECT writer, rank, name, greatest(from_s, reached_s) AS began_s, to_s, to_s - began_s AS busy_s,
        CASE WHEN busy_s < $gap_s THEN floor(began_s / $gap_s) ELSE -1 - began_s END AS slice
    FROM reached WHERE to_s > reached_s OR reached_s IS NULL
), slices AS (
    SELECT writer, rank, arg_max(name, busy_s) AS name, min(from_s) AS from_s, max(to_s) AS to_s, sum(busy_s) AS busy_s
    FROM (
        SELECT writer, rank, slice, name, min(began_s) AS from_s, max(to_s) AS to_s, sum(busy_s) AS busy_s
        FROM pieces GROUP BY ALL
    ) GROUP BY writer, rank, slice
), stretches AS (
    SELECT writer, rank, name, min(from_s) AS from_s, max(to_s) AS to_s, sum(busy_s) AS busy_s FROM (
        SELECT *, count(*) FILTER (is_new) OVER (PARTITION BY writer, rank ORDER BY from_s) AS stretch FROM (
            SELECT *, name <> lag(name) OVER lane OR from_s > lag(to_s) OVER lane + $gap_s AS is_new FROM slices
            WINDOW lane AS (PARTITION BY writer, rank ORDER BY from_s))
    ) GROUP BY writer, rank, stretch, name
), summed AS (
    -- One that did nothing in this step has a lane too.
    SELECT d.writer, d.rank, coalesce(sum(busy_s), 0) AS busy_s,
        list((name, round(from_s, 4), round(to_s - from_s, 4)) ORDER BY from_s) FILTER (name NOT NULL) AS busy
    FROM (SELECT DISTINCT writer, rank FROM doing) d
    LEFT JOIN stretches s ON d.writer = s.writer AND d.rank IS NOT DISTINCT FROM s.rank GROUP BY ALL
)
SELECT count(*) OVER () AS workers, coalesce(rank, process_rank) AS shown, actor, host, pid,
    summed.busy_s, busy
FROM summed LEFT JOIN writers USING (writer)
WHERE summed.busy_s > 0 OR (first_s < $to_s AND last_s > $from_s)
QUALIFY least(row_number() OVER (ORDER BY summed.busy_s), row_number() OVER (ORDER BY summed.busy_s DESC))
    <= $most // 2
ORDER BY actor NULLS FIRST, shown NULLS FIRST, host, pid;
