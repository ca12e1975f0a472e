-- A run's clock is that of its host which is nearest to the disk's. The processes of a host stay in step.
CREATE OR REPLACE TABLE disk_clocks AS
FROM (
    SELECT writer, coalesce(
        median(ahead_of_disk_s) OVER (PARTITION BY run, host, round(ahead_of_disk_s / 7)),
        median(ahead_of_disk_s) OVER (PARTITION BY run, host)
    ) - arg_min(ahead_of_disk_s, abs(ahead_of_disk_s)) OVER (PARTITION BY run) AS apart_s
    FROM writers WHERE ahead_of_disk_s IS NULL OR abs(ahead_of_disk_s) < 9e9
) WHERE abs(apart_s) >= $agree_s;
