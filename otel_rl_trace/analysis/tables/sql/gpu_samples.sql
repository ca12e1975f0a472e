-- Needs: sampled
-- A sample stands for the time since the one before, unless the sampler was away.
CREATE TABLE gpu_samples AS
WITH rounds AS (
    SELECT host, at_s, data, at_s - lag(at_s) OVER (PARTITION BY writer ORDER BY at_s) AS apart_s
    FROM sampled WHERE kind = 'gpus'
)
SELECT host, at_s, CASE WHEN apart_s < ${CASCADE_S} THEN apart_s ELSE 0 END AS length_s, unnest(gpu)
FROM (
    SELECT *, unnest(from_json(json_extract(data, '/gpus'), '[{
        "index": "INTEGER", "uuid": "VARCHAR", "busy": "DOUBLE", "used_bytes": "DOUBLE", "total_bytes": "DOUBLE",
        "processes": "JSON", "clock_mhz": "DOUBLE", "max_clock_mhz": "DOUBLE", "celsius": "DOUBLE",
        "throttled": ["VARCHAR"], "ecc_errors": "DOUBLE", "xids": ["BIGINT"], "is_lost": "BOOLEAN"}]')) AS gpu
    FROM rounds
) WHERE gpu.index NOT NULL;

-- The job's processes on each GPU. In a container NVML gives the host's pids, so torch's word counts too.
CREATE TABLE gpu_users AS
SELECT DISTINCT host, index, writer FROM (
    SELECT DISTINCT host, index, try_cast(unnest(json_keys(processes)) AS BIGINT) AS pid FROM gpu_samples
) JOIN selected_writers USING (host, pid)
UNION SELECT host, index, writer FROM (SELECT DISTINCT host, index, uuid FROM gpu_samples) JOIN (
    SELECT DISTINCT host, writer, attr(attrs, 'rl.gpu.uuid') AS uuid FROM selected_spans
    WHERE contains(attrs, '"rl.gpu.uuid"') AND EXISTS (FROM gpu_samples)
) USING (host, uuid);
