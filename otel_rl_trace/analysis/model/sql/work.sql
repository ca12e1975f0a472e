-- Needs: children
-- The little of each span that the statistics of stages need, so that they share one pass over the lines.
CREATE TABLE work AS
SELECT name, subject, hash(launch) AS launch_key, hash(launch, train_step) AS step_key, train_step, task,
    writer, worker_rank, start_s, duration_s, self_s, work_s, dispatch_s, kids IS NOT NULL AS has_kids,
    call IS NOT NULL AS over_list, outcome = 'error' AS is_error, outcome = 'cancelled' AS is_cancelled,
    went_well(outcome, status) AS went_well, rare_number(attrs, 'gen_ai.usage.output_tokens') AS tokens
FROM once_each;

-- What one worker did in one stage, task and step. Most diagnoses look here first, and at spans only on a lead.
CREATE TABLE cells AS
SELECT name, subject, launch_key, step_key, train_step, task, writer, worker_rank, count(*) AS calls,
    count(*) FILTER (has_kids) AS with_kids, count(*) FILTER (over_list) AS over_lists,
    sum(work_s) AS work_s, sum(dispatch_s) AS dispatch_s, sum(duration_s) AS total_s,
    sum(ln(greatest(work_s - dispatch_s, 1e-6))) AS log_work, sum(tokens) AS tokens,
    count(*) FILTER (tokens > 0) AS with_tokens, sum(ln(greatest(tokens, 1))) AS log_tokens,
    min(start_s) AS start_s, max(start_s + duration_s) AS end_s
FROM work WHERE went_well GROUP BY ALL;

-- How long the stretch from `from_s` to `to_s` is, if it lies within a span. Hosts' clocks differ a little.
CREATE MACRO inside(start_s, end_s, from_s, to_s) AS
    CASE WHEN least(end_s, to_s) - greatest(start_s, from_s) >= 0.9 * (to_s - from_s) THEN to_s - from_s ELSE 0 END;

CREATE MACRO is_a_wait(name) AS coalesce(role_of(name, NULL::VARCHAR) = 'queue', false)
    OR regexp_matches(name, '(?i)all_?(reduce|gather|to_?all)|reduce_?scatter|barrier|broadcast');
