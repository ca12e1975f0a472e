-- What each writer last said of itself, and when it was last heard from. XTuner's writers say nothing.
CREATE OR REPLACE TABLE all_writers AS
WITH said AS (
    SELECT writer,
        arg_max(data, seq) FILTER (kind = 'resource') AS resource,
        arg_max(data, seq) FILTER (kind IN ('heartbeat', 'close')) AS counts,
        arg_max(data, seq) FILTER (kind = 'mode') AS mode,
        arg_max(data, seq) FILTER (kind = 'monitor') AS monitor,
        -- One that is still held up after its close has not closed after all.
        CASE WHEN coalesce(max(seq) FILTER (kind = 'close')
            > max(seq) FILTER (kind = 'waits' AND contains(data, '"exiting"')), true)
            THEN min(at_s) FILTER (kind = 'close') END AS closed_s
    FROM records WHERE kind IN ('resource', 'close', 'mode', 'monitor') OR row_id IN (
        SELECT arg_max(row_id, seq) FROM records WHERE kind IN ('heartbeat', 'waits') GROUP BY writer, kind)
    GROUP BY writer
), clocks AS (
    -- As `collect` measured them. An offset within its own error is left alone.
    SELECT attr(data, 'node_id') AS node, arg_max(
        CASE WHEN abs(number(data, 'offset_s')) > number(data, 'error_s') THEN number(data, 'offset_s')
            ELSE 0 END,
        at_s) AS offset_s
    FROM records WHERE kind = 'clock' GROUP BY node
), heard AS (
    SELECT writer, min(first_s) AS first_s, max(last_s) AS last_s FROM activity GROUP BY writer
)
SELECT writer, attr(attrs, 'rl.run.id') AS run, attr(attrs, 'rl.launch.id') AS launch,
    attr(attrs, 'host.name') AS host, try_cast(attr(attrs, 'process.pid') AS BIGINT) AS pid,
    try_cast(attr(attrs, 'rl.process.rank') AS BIGINT) AS process_rank,
    attr(attrs, 'ray.actor.class') AS actor, attr(attrs, 'ray.actor.id') AS actor_id,
    attr(attrs, 'ray.role') AS ray_role,
    -- From a bucket, heartbeats come only as often as its node uploads.
    number(resource, 'heartbeat_interval_s') + CASE WHEN EXISTS (FROM pieces WHERE starts_with(writer, 'upload-'))
        THEN coalesce(number(resource, 'upload_interval_s'), 0) ELSE 0 END AS beat_s,
    coalesce(offset_s, apart_s, 0) AS ahead_s,
    first_s - ahead_s AS first_s, last_s - ahead_s AS last_s,
    closed_s IS NOT NULL AS closed, closed_s - ahead_s AS closed_s, counts, mode, attrs,
    json_extract(resource, '/process')::VARCHAR AS identity, try_cast(attr(monitor, 'thread') AS BIGINT) AS thread,
    CASE WHEN offset_s IS NULL THEN number(monitor, 'ahead_of_disk_s') END AS ahead_of_disk_s
FROM heard LEFT JOIN (SELECT *, json_extract(resource, '/attrs')::VARCHAR AS attrs FROM said) USING (writer)
LEFT JOIN disk_clocks USING (writer) LEFT JOIN clocks ON node = attr(attrs, 'ray.node.id');

-- A node's sampler is none of the job's processes.
CREATE OR REPLACE TABLE writers AS FROM all_writers WHERE attr(attrs, 'rl.sampler') IS NULL;
