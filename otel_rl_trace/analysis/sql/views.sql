-- What each writer last said of itself. XTuner's writers say nothing, and so are not here.
CREATE OR REPLACE TABLE writers AS
WITH latest AS (
    SELECT writer, min(at_s) AS first_s, max(at_s) AS last_record_s,
        arg_max(data, seq) FILTER (kind = 'resource') AS resource,
        arg_max(data, seq) FILTER (kind IN ('heartbeat', 'close')) AS counts,
        bool_or(kind = 'close') AS closed
    FROM records GROUP BY writer
)
SELECT writer, attr(attrs, 'rl.run.id') AS run, attr(attrs, 'rl.launch.id') AS launch,
    attr(attrs, 'host.name') AS host, try_cast(attr(attrs, 'process.pid') AS BIGINT) AS pid,
    attr(attrs, 'ray.actor.class') AS actor, attr(attrs, 'ray.actor.id') AS actor_id,
    number(resource, 'heartbeat_interval_s') AS beat_s, first_s, last_record_s, closed, counts, attrs
FROM (SELECT *, json_extract(resource, '/attrs')::VARCHAR AS attrs FROM latest);
