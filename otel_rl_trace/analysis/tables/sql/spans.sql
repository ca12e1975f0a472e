-- Rules about one span. `selected_spans` and `selected_events` are those that the filters let through.

-- A sampler inside a step is both a phase and a span of each rollout that it returned. Count it once.
CREATE VIEW stage_spans AS FROM selected_spans WHERE rollout IS NOT NULL OR call IS NULL;

-- The spans that Tune's and Train's callbacks make. Others in their traces are the user's phases.
CREATE MACRO is_job(name) AS name IN ('tune.experiment', 'tune.trial', 'train.run', 'train.attempt');

-- A named function's or a hook's, outside any rollout or step. Other libraries' spans have this subject too.
CREATE MACRO is_lone_call(subject, rare) AS subject = 'other' AND attr(rare, 'library') IS NULL;

-- Ray's word to a caller that the process it called is dead.
CREATE MACRO reports_death(error) AS
    coalesce(regexp_matches(error, '^\w*(ActorDied|WorkerCrashed|NodeDied|RayActor|OutOfMemory)')
        AND NOT contains(error, 'Tried to allocate'), false);  -- torch's has the same name

-- What a sample's status says of its rollout. It is an enum for speed.
CREATE TYPE fate AS ENUM ('not done', 'completed', 'aborted', 'failed');
CREATE MACRO fate_of(status) AS CASE
    WHEN status IN ('completed', 'filtered', 'truncated') THEN 'completed'::fate
    WHEN status IN ('aborted', 'expired') THEN 'aborted'::fate
    WHEN status = 'failed' THEN 'failed'::fate
    WHEN status IS NOT NULL THEN 'not done'::fate
END;

-- How a span is shown. One that returned may still have left its sample aborted or failed.
CREATE MACRO ending_of(outcome, status) AS CASE
    WHEN outcome IN ('ok', 'point') AND fate_of(status) IN ('aborted', 'failed') THEN fate_of(status)::VARCHAR
    ELSE outcome
END;

CREATE MACRO given_role(attrs) AS CASE WHEN contains(attrs, '"rl.role"') THEN
    CASE WHEN attr(attrs, 'rl.role') IN (
        'queue', 'generation', 'tool', 'reward', 'training', 'weight_sync', 'validation', 'checkpoint'
    ) THEN attr(attrs, 'rl.role') END
END;

CREATE MACRO role_of(name, attrs) AS coalesce(given_role(attrs), CASE ${ROLES_BY_NAME} END);

-- A span that failed or was cut short says nothing of how long its stage usually takes.
CREATE MACRO went_well(outcome, status) AS
    coalesce(outcome = 'ok', false) AND coalesce(status NOT IN ('failed', 'aborted', 'expired'), true);

-- As `number`, for an attribute that most spans lack. It parses the JSON once, and only where the name occurs.
CREATE MACRO rare_number(attrs, name) AS CASE WHEN contains(attrs, name) THEN
    try_cast(attr(attrs, name) AS DECIMAL(18, 6))::DOUBLE END;

-- An error's message without its numbers and ids. It is cut afterwards, as numbers differ in length.
CREATE MACRO error_kind(error) AS regexp_replace(
    regexp_replace(error[:2000], '(?i)[-+]?(0x)?[0-9a-f]*[0-9][0-9a-f]*|\b[0-9a-f]{8,}\b', '#', 'g'),
    '#([-+.,:_ ]*([a-fA-F]{4}-)*#)+', '#', 'g')[:160];
