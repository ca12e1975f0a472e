-- What each writer last said of itself, and when it was last heard from. XTuner's writers say nothing.
CREATE OR REPLACE TABLE writers AS
WITH said AS (
    SELECT writer,
        arg_max(data, seq) FILTER (kind = 'resource') AS resource,
        arg_max(data, seq) FILTER (kind IN ('heartbeat', 'close')) AS counts,
        arg_max(data, seq) FILTER (kind = 'mode') AS mode,
        bool_or(kind = 'close') AS closed
    FROM records WHERE kind <> 'heartbeat' OR row_id IN (
        SELECT arg_max(row_id, seq) FROM records WHERE kind = 'heartbeat' GROUP BY writer)
    GROUP BY writer
), heard AS (
    SELECT writer, min(first_s) AS first_s, max(last_s) AS last_s FROM activity GROUP BY writer
)
SELECT writer, attr(attrs, 'rl.run.id') AS run, attr(attrs, 'rl.launch.id') AS launch,
    attr(attrs, 'host.name') AS host, try_cast(attr(attrs, 'process.pid') AS BIGINT) AS pid,
    attr(attrs, 'ray.actor.class') AS actor, attr(attrs, 'ray.actor.id') AS actor_id,
    attr(attrs, 'ray.role') AS role, number(resource, 'heartbeat_interval_s') AS beat_s,
    first_s, last_s, coalesce(closed, false) AS closed, counts, mode, attrs
FROM heard LEFT JOIN (SELECT *, json_extract(resource, '/attrs')::VARCHAR AS attrs FROM said) USING (writer);

CREATE OR REPLACE VIEW all_spans AS
    SELECT p.*, w.run, w.launch, w.host, w.pid, w.actor,
        hash(w.run, p.rollout) AS rollout_key  -- the same over all launches of a run
    FROM paired p LEFT JOIN writers w USING (writer);
CREATE OR REPLACE VIEW all_events AS
    SELECT l.*, w.run, w.launch, w.host, w.pid, w.actor, hash(w.run, l.rollout) AS rollout_key
    FROM good_lines l LEFT JOIN writers w USING (writer) WHERE name IS NOT NULL;
