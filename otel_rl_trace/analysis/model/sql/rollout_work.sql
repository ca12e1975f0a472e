-- Needs: children
-- Ranks that nothing gave a common launch id are one launch all the same, if they ran side by side.
CREATE TABLE rank_launches AS
WITH ranked AS (
    SELECT run, launch, min(first_s) AS first_s, max(last_s) AS last_s FROM selected_writers
    GROUP BY ALL HAVING bool_and(process_rank IS NOT NULL) AND count(DISTINCT process_rank) = 1
)
SELECT a.launch, min(b.launch) AS shared FROM ranked a JOIN ranked b
    ON a.run = b.run AND a.first_s < b.last_s AND b.first_s < a.last_s
GROUP BY a.launch HAVING count(*) > 1;

-- The named table of spans, with such launches joined. `job` stands for the launch, and is quick to join on.
CREATE MACRO by_job(spans) AS TABLE
    SELECT s.* REPLACE (coalesce(shared, s.launch) AS launch), hash(coalesce(shared, s.launch)) AS job
    FROM query_table(spans) s LEFT JOIN rank_launches r ON s.launch = r.launch;

CREATE TYPE span_role AS ENUM (
    'queue', 'generation', 'tool', 'reward', 'training', 'weight_sync', 'validation', 'checkpoint');
CREATE TABLE name_roles AS
SELECT name, role_of(name, NULL)::span_role AS role FROM (SELECT DISTINCT name FROM lines);

-- The few columns of the rollouts' spans that the budget needs, since it reads them several times.
CREATE TABLE rollout_work AS
SELECT job, train_step, trace, span, coalesce("within", parent) AS parent, call, worker_rank, start_s,
    end_s, end_s IS NULL AS open, first_start_s, last_end_s,
    first_writer <> hash(writer) AS calls_away,
    -- Inside one rollout, a name such as `update_memory` or `evaluate_answer` is not the trainer's.
    coalesce(given_role(attrs)::span_role,
        CASE WHEN role < 'training'::span_role OR call NOT NULL OR parent IS NULL THEN role END) AS role,
    CASE WHEN contains(attrs, 'output_tokens') THEN number(attrs, 'gen_ai.usage.output_tokens') END AS tokens,
    coalesce(contains(attrs, '"rl.validation":true'), false) AS validation,
    coalesce(status IN ('aborted', 'expired') OR outcome = 'cancelled', false) AS aborted
FROM by_job('selected_spans') LEFT JOIN children USING (span) LEFT JOIN name_roles USING (name)
WHERE rollout IS NOT NULL;
