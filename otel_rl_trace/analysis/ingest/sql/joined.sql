-- Spans and events with their process, on one clock. A Tune trial is a run of its own.
CREATE VIEW all_spans AS
    SELECT p.* REPLACE (start_s - coalesce(ahead_s, 0) AS start_s, end_s - coalesce(ahead_s, 0) AS end_s),
        coalesce(w.run || '/' || trial, w.run) AS run, coalesce(w.launch || '/' || trial, w.launch) AS launch,
        w.host, w.pid, w.actor, w.process_rank,
        hash(w.run, trial, rollout) AS rollout_key  -- the same in every launch
    FROM paired p LEFT JOIN writers w USING (writer);
CREATE VIEW all_events AS
    SELECT l.* REPLACE (at_s - coalesce(ahead_s, 0) AS at_s),
        coalesce(w.run || '/' || trial, w.run) AS run, coalesce(w.launch || '/' || trial, w.launch) AS launch,
        w.host, w.pid, w.actor, w.process_rank, hash(w.run, trial, rollout) AS rollout_key
    FROM good_lines l LEFT JOIN writers w USING (writer) WHERE name IS NOT NULL;
