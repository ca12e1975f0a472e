-- How long each writer has been silent. `reading` has the time, and liveness.py goes on from here.

-- After this much silence a process is missed.
CREATE MACRO patience(beat_s) AS ${MISSED_HEARTBEATS} * beat_s + ${HEARTBEAT_SLACK_S};

CREATE TABLE heard AS
WITH timed AS (
    -- A line from the future shows that its host's clock is ahead, and says nothing of the other hosts.
    SELECT w.*, max(last_s) OVER (PARTITION BY host) AS host_last_s, greatest(wall_s, host_last_s) AS clock_s,
        concat_ws(' ', attr(identity, 'boot'), attr(identity, 'namespace'), attr(identity, 'pid')) AS own_key,
        concat_ws(' ', attr(identity, 'boot'), attr(identity, 'namespace'), attr(identity, 'parent')) AS parent_key
    FROM selected_writers w, reading
), kin AS (
    SELECT *, max(last_s) OVER of_launch - closed_s AS outlived_s,
        own_key <> '' AND (launch, own_key) IN (SELECT (launch, parent_key) FROM timed) AS is_parent,
        own_key <> '' AND (launch, parent_key) IN (SELECT (launch, own_key) FROM timed) AS is_child,
        own_key <> '' AND count(DISTINCT own_key) OVER (PARTITION BY launch, parent_key) > 1 AS has_siblings,
        first_s = min(first_s) OVER of_launch AS is_first
    FROM timed WINDOW of_launch AS (PARTITION BY launch)
)
SELECT * EXCLUDE (own_key, parent_key, outlived_s, is_parent, has_siblings, is_first),
    NOT closed AND coalesce(clock_s - last_s > patience(beat_s), false) AS has_stopped,
    -- A neighbour that was heard long after it shows that neither their clock nor their files are to blame.
    host_last_s - last_s <= patience(beat_s) OR attr(mode, 'reason') IS NOT DISTINCT FROM 'network disk'
        AS may_be_delayed,
    coalesce(bool_and(closed) FILTER (ray_role = 'driver') OVER of_launch, bool_and(closed) OVER of_launch)
        AS all_closed,
    -- Outside Ray, the driver is the process that started the others, or else the first.
    count(*) FILTER (
        process_rank IS NULL AND ray_role IS DISTINCT FROM 'worker' AND NOT is_child AND (
            is_parent AND outlived_s <= patience(beat_s) + ${FILE_DELAY_S}
            OR is_first AND NOT has_siblings AND outlived_s <= patience(beat_s))
    ) OVER of_launch > 0 AND count(*) FILTER (ray_role = 'driver' AND NOT closed) OVER of_launch = 0
        AS driver_closed
FROM kin WINDOW of_launch AS (PARTITION BY launch);

-- What was seen of those on this machine: that one is gone, frozen, stopped or running.
CREATE TABLE looked (writer VARCHAR, sign VARCHAR, local_pid BIGINT, busy_threads BIGINT[]);
