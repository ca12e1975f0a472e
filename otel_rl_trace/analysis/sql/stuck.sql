-- One row for each open rollout, refit cycle or step: its innermost open span, and what is known of it.
CREATE OR REPLACE TABLE open_spans AS
WITH opened AS MATERIALIZED (
    SELECT s.span, coalesce(s."within", s.parent) AS parent, s.trace, s.rollout, s.rollout_key, s.run, s.launch,
        coalesce(s.subject, 'rollout') AS subject, s.name, s.start_s, s.status, s.train_step, s.call, s.grp,
        s.loop, s.writer, s.actor, s.host, s.pid, s.worker_rank, s.attrs, p.last_s AS heard_s, p.counts,
        coalesce(p.life, 'unknown') AS life, coalesce(p.now_s, moment.now_s) AS now_s
    FROM chosen s LEFT JOIN processes p USING (writer), moment
    WHERE end_s IS NULL AND coalesce(subject, 'rollout') IN ('rollout', 'refit', 'step')
), caller_told AS (
    -- Ray tells the caller when an actor dies, well before its heartbeats are missed.
    SELECT DISTINCT o.writer FROM opened o JOIN all_spans caller ON o.parent = caller.span
    WHERE caller.outcome = 'error'
        AND regexp_matches(caller.error, '^\w*(ActorDied|WorkerCrashed|NodeDied|RayActor|OutOfMemory)')
        AND o.heard_s <= caller.end_s + 0.5 AND o.writer <> caller.writer
        -- Once the driver has closed, Ray ends the actors, which says nothing of why one was stuck.
        AND NOT EXISTS (FROM writers d WHERE d.role = 'driver' AND starts_with(o.launch, d.launch)
            AND d.closed_s <= caller.end_s)
), judged AS MATERIALIZED (
    SELECT * REPLACE (
        CASE WHEN writer IN (FROM caller_told) AND life <> 'earlier launch' THEN 'reported' ELSE life END AS life)
    FROM opened
), lost AS MATERIALIZED (
    FROM judged WHERE life IN ('earlier launch', 'restarted', 'closed', 'silent', 'reported', 'gone')
), retried AS (
    SELECT DISTINCT lost.span FROM lost JOIN all_spans again ON lost.name = again.name
        AND CASE WHEN lost.rollout IS NULL THEN hash(lost.trace) ELSE lost.rollout_key END
            = CASE WHEN again.rollout IS NULL THEN hash(again.trace) ELSE again.rollout_key END
    WHERE again.start_s > lost.heard_s AND again.writer <> lost.writer
        AND attr(again.attrs, 'rl.refit.rank') IS NOT DISTINCT FROM attr(lost.attrs, 'rl.refit.rank')
), returned AS (
    -- Its caller has since ended well, as when a kill took the end line with the write buffer.
    SELECT lost.trace, lost.writer FROM lost JOIN all_spans caller ON lost.parent = caller.span
    WHERE life <> 'silent' AND caller.outcome = 'ok' AND caller.end_s >= lost.heard_s
        AND caller.writer <> lost.writer
), later_steps AS (
    SELECT run, train_step, min(start_s) AS began_s FROM all_spans
    WHERE train_step IS NOT NULL AND EXISTS (FROM lost) GROUP BY ALL
)
SELECT judged.*, span IN (SELECT span FROM lost) AS lost, span IN (FROM retried) AS retried,
    life = 'earlier launch' OR span IN (SELECT span FROM lost SEMI JOIN returned USING (trace, writer))
        OR span IN (
        SELECT lost.span FROM lost JOIN later_steps later ON later.run IS NOT DISTINCT FROM lost.run
        WHERE later.began_s > lost.start_s AND later.train_step > coalesce(lost.train_step, -1)
    ) AS left_behind
FROM judged;

CREATE OR REPLACE TABLE stuck AS
WITH leaves AS MATERIALIZED (
    FROM open_spans o WHERE span NOT IN (
        SELECT parent FROM open_spans WHERE parent IS NOT NULL AND NOT (lost AND retried))
), innermost AS MATERIALIZED (
    FROM leaves WHERE rollout IS NULL OR span IN (
        SELECT arg_max(span, (NOT retried, NOT left_behind, start_s)) FROM leaves GROUP BY rollout_key)
), done_inside AS MATERIALIZED (
    SELECT coalesce("within", parent) AS span, count(*) AS kids, max(end_s) AS last_end_s,
        arg_max(status, end_s) AS status, arg_max(name, end_s) AS after_stage
    FROM all_spans WHERE end_s IS NOT NULL AND coalesce("within", parent) IN (SELECT span FROM innermost)
    GROUP BY 1
), sibling_keys AS MATERIALIZED (
    -- Siblings share the call over their list; failing that their group, or the smallest call that they were in.
    SELECT o.span, o.name, o.rollout, o.call IS NOT NULL AS by_call,
        coalesce(o.call, CASE WHEN o.grp IS NOT NULL THEN hash(o.launch, o.grp) END, g.call) AS sibling_key,
        o.span IN (SELECT span FROM innermost) AS is_innermost, coalesce(kids, 0) AS kids,
        coalesce(done_inside.status, o.status) IN ('completed', 'failed', 'aborted', 'filtered') AS finished
    FROM open_spans o LEFT JOIN done_inside USING (span) LEFT JOIN (
        SELECT rollout_key, arg_min(call, size) AS call FROM (
            SELECT rollout_key, call, count(*) OVER (PARTITION BY call) AS size FROM all_spans
            WHERE call IS NOT NULL
                AND rollout_key IN (SELECT rollout_key FROM open_spans WHERE grp IS NULL AND call IS NULL)
        ) GROUP BY rollout_key
    ) g USING (rollout_key)
    WHERE o.rollout IS NOT NULL AND NOT o.retried
), groups AS (
    SELECT sibling_key, name,
        min(rollout) FILTER (NOT is_innermost) AS deeper,
        min(rollout) FILTER (is_innermost AND NOT coalesce(finished, false)) AS unfinished,
        min(rollout) FILTER (is_innermost AND kids = 0) AS unstarted
    FROM sibling_keys WHERE sibling_key IS NOT NULL GROUP BY ALL
), waiting AS (
    SELECT span, CASE
        WHEN finished AND kids > 0 THEN coalesce(deeper, unfinished)
        WHEN by_call AND kids > 0 THEN coalesce(deeper, unstarted)
        WHEN by_call AND finished THEN deeper
    END AS waits_for
    FROM sibling_keys JOIN groups USING (sibling_key, name) WHERE is_innermost
), finished AS MATERIALIZED (
    SELECT span, name, duration_s, writer, start_s FROM all_spans
    WHERE outcome = 'ok' AND name IN (SELECT name FROM innermost)
), usual AS (
    SELECT name, count(*) AS seen, quantile_cont(duration_s, [0.5, 0.95]) AS times FROM finished GROUP BY name
), examples AS MATERIALIZED (
    SELECT unnest(max_by({span: span, name: name, writer: writer}, start_s, 200), recursive := true)
    FROM finished GROUP BY name
), usual_next AS (
    -- What a span of this name usually starts next, and whether in another process.
    SELECT name, kids, mode(next_stage) AS next_stage FROM (
        SELECT examples.name, kid.name AS next_stage, kid.writer <> examples.writer AS remote,
            row_number() OVER (PARTITION BY examples.span ORDER BY kid.start_s) - 1 AS kids
        FROM examples JOIN paired kid ON coalesce(kid."within", kid.parent) = examples.span
    ) JOIN (SELECT name, count(*) AS cases FROM examples GROUP BY name) USING (name)
    GROUP BY name, kids HAVING count(*) FILTER (remote) >= 0.8 * any_value(cases)
), blocked AS (
    SELECT writer, number(loop, 'loop') AS loop, number(loop, 'lag_s') AS lag_s,
        from_json(json_extract(loop, '/at'), '["VARCHAR"]') AS stack
    FROM (SELECT writer, unnest(json_extract(counts, '$.blocked[*]')) AS loop FROM processes)
), step_activity AS (
    SELECT launch, train_step, max(at_s) AS active_s FROM chosen_events
    WHERE train_step IN (SELECT train_step FROM innermost WHERE subject = 'step') GROUP BY ALL
), facts AS (
    SELECT i.* EXCLUDE (counts, status), coalesce(d.status, i.status) AS status, d.after_stage, waits_for,
        greatest(now_s - start_s, 0) AS age_s,
        greatest(now_s - greatest(start_s, d.last_end_s, CASE WHEN subject = 'step' THEN active_s END), 0)
            AS idle_s,
        CASE WHEN seen >= 3 THEN times[1] END AS usual_s, CASE WHEN seen >= 3 THEN times[2] END AS usual_p95_s,
        CASE WHEN waits_for IS NULL AND NOT lost THEN n.next_stage END AS queued_for,
        b.lag_s AS blocked_s, b.stack AS blocked_at
    FROM innermost i LEFT JOIN done_inside d USING (span) LEFT JOIN waiting USING (span)
    LEFT JOIN usual USING (name)
    LEFT JOIN usual_next n ON n.name = i.name AND n.kids = coalesce(d.kids, 0)
    LEFT JOIN blocked b ON b.writer = i.writer AND b.loop = i.loop
    LEFT JOIN step_activity a ON a.launch IS NOT DISTINCT FROM i.launch AND a.train_step = i.train_step
    -- A step is only listed when nothing inside it explains the wait.
    WHERE subject <> 'step' OR NOT EXISTS (
        FROM innermost inside WHERE inside.subject <> 'step' AND NOT (inside.retried OR inside.left_behind)
            AND inside.launch IS NOT DISTINCT FROM i.launch AND coalesce(inside.train_step = i.train_step, true))
)
SELECT *,
    CASE
        WHEN life = 'earlier launch' THEN 'lost in an earlier launch'
        WHEN lost THEN 'process dead'
        WHEN blocked_s IS NOT NULL THEN 'event loop blocked'
        WHEN waits_for IS NOT NULL THEN 'waiting for its group'
        WHEN life IN ('unknown', 'late') THEN 'slow or dead'
        ELSE 'slow but alive'
    END AS verdict,
    -- Whether it can be what holds the run up.
    NOT (retried OR left_behind) AND (lost OR blocked_s IS NOT NULL OR waits_for IS NULL) AS blamed,
    coalesce(lost OR blocked_s IS NOT NULL OR idle_s > greatest(3 * usual_p95_s, 1) AND usual_p95_s IS NOT NULL
        OR usual_p95_s IS NULL AND idle_s > 600, false) AS overdue
FROM facts;
