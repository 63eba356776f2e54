-- The history of nightly jobs, as views over runs, faults, night_inputs and op_errors.

-- A row a run that has a fault. tensordrift takes these rows from its index.
CREATE VIEW first_faults AS
FROM faults WHERE position = 1;

-- A row a night. An episode is a stretch of trouble against one golden, with the passing night that ends it.
CREATE VIEW nights AS
WITH in_order AS (
    SELECT name AS job, run_id, started_at, verdict, target, golden, baseline_run_id,
           coalesce("commit", target_environment['commit']) AS "commit",
           row_number() OVER of_job AS night,
           lag(verdict) OVER of_job = 'pass' OR (lag(golden) OVER of_job <> golden AND verdict <> 'pass') AS begins,
           baseline_run_id IS NOT NULL
               AND baseline_run_id IS DISTINCT FROM lag(baseline_run_id) OVER of_job AS has_new_baseline
    FROM runs LEFT JOIN night_inputs USING (run_id)
    WHERE kind = 'nightly'
    WINDOW of_job AS (PARTITION BY name ORDER BY started_at, run_id)
), in_episodes AS (
    SELECT *, 1 + count(*) FILTER (begins) OVER of_job AS episode,
              max(night) FILTER (verdict = 'pass') OVER (of_job ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS good
    FROM in_order
    WINDOW of_job AS (PARTITION BY job ORDER BY night)
), traced AS (
    SELECT *, arg_min(run_id, night) FILTER (verdict = 'fail') OVER so_far AS since_run_id,
              min(started_at) FILTER (verdict = 'fail') OVER so_far AS since
    FROM in_episodes
    WINDOW so_far AS (PARTITION BY job, episode ORDER BY night)
)
SELECT job, night, run_id, started_at, verdict,
       CASE WHEN verdict = 'fail' THEN if(since_run_id = run_id, 'new', 'still failing')
            WHEN verdict = 'pass' AND since_run_id IS NOT NULL THEN if(has_new_baseline, 'accepted', 'fixed')
       END AS change,
       since, since_run_id, op AS first_fault, episode, baseline_run_id, target, golden,
       "commit", last_good_run_id, last_good_commit, first_bad_commit
FROM traced
LEFT JOIN (SELECT run_id, coalesce(op, tensor) AS op FROM first_faults) USING (run_id)
LEFT JOIN (SELECT job, night AS good, run_id AS last_good_run_id, "commit" AS last_good_commit FROM in_order)
    USING (job, good)
LEFT JOIN (SELECT run_id AS since_run_id, "commit" AS first_bad_commit FROM in_order) USING (since_run_id);

-- A row a night and an op that is faulty, or was until then. An op that now inherits an earlier op's error, or was
-- not compared, is hidden: nothing shows that it was fixed.
CREATE VIEW changes AS
WITH faulty AS (
    SELECT run_id, op, min(position) AS position FROM faults WHERE op IS NOT NULL GROUP BY ALL
), suspects AS (
    SELECT job, episode, op, min(night) AS first_night FROM faulty JOIN nights USING (run_id) GROUP BY ALL
), watched AS (
    SELECT job, episode, op, night, run_id, started_at, verdict, change AS of_night, position
    FROM suspects JOIN nights USING (job, episode) LEFT JOIN faulty USING (run_id, op)
    WHERE night >= first_night
), judged AS (
    SELECT *, verdict = 'pass' OR coalesce(agrees, false) AS is_clear FROM watched LEFT JOIN op_errors USING (run_id, op)
), in_streaks AS (
    SELECT *, count(*) FILTER (is_clear) OVER (PARTITION BY job, episode, op ORDER BY night) - is_clear::INT AS streak
    FROM judged
), traced AS (
    SELECT *, arg_min(run_id, night) FILTER (position IS NOT NULL) OVER so_far AS since_run_id,
              min(started_at) FILTER (position IS NOT NULL) OVER so_far AS since
    FROM in_streaks
    WINDOW so_far AS (PARTITION BY job, episode, op, streak ORDER BY night)
)
SELECT job, night, run_id, started_at, op,
       CASE WHEN position IS NOT NULL THEN if(since_run_id = run_id, 'new', 'still failing')
            WHEN of_night = 'accepted' THEN 'accepted'
            ELSE if(is_clear, 'fixed', 'hidden')
       END AS change,
       since, since_run_id, position
FROM traced WHERE since_run_id IS NOT NULL;

-- A row a night and an op: the largest error in what the op holds or gives, over all steps and ranks.
CREATE VIEW op_history AS
SELECT job, night, run_id, started_at, op, rel_l2, limit_rel_l2, faulty
FROM nights JOIN op_errors USING (run_id);

-- A row an op whose error has grown though its job passes. Of the passing nights against the job's present golden,
-- each of the last three is over 1.5 times each of the first three, and above a hundredth of the limit.
CREATE VIEW drift AS
WITH passing AS (
    SELECT job, run_id, started_at,
           row_number() OVER (PARTITION BY job ORDER BY night) <= 3 AS is_early,
           row_number() OVER (PARTITION BY job ORDER BY night DESC) <= 3 AS is_recent,
           count(*) OVER (PARTITION BY job) AS nights
    FROM (FROM nights QUALIFY golden = arg_max(golden, night) OVER (PARTITION BY job))
    WHERE verdict = 'pass'
), ends AS (
    SELECT job, op, min(started_at) AS since,
           max(rel_l2) FILTER (is_early) AS early_rel_l2,
           min(rel_l2) FILTER (is_recent) AS recent_rel_l2,
           arg_max(limit_rel_l2, started_at) AS limit_rel_l2
    FROM passing JOIN op_errors USING (run_id)
    WHERE nights >= 6 AND (is_early OR is_recent)
    GROUP BY job, op HAVING count(rel_l2) = 6
)
SELECT *, recent_rel_l2 / early_rel_l2 AS growth FROM ends
WHERE recent_rel_l2 > 1.5 * early_rel_l2 AND recent_rel_l2 > coalesce(limit_rel_l2, 0) / 100;
