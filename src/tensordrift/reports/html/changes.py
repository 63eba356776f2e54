"""What differs between a night and its job's last good one: how it ran, and what its ops gave."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensordrift.store import sql

_SHOWN = 8  # ops
_RUNS = "FROM runs WHERE run_id IN ($good, $run) ORDER BY run_id = $run"
# An error counts as changed if it has doubled or halved, and is above a hundredth of its limit.
_OPS = f"""
WITH states AS (
    SELECT *, CASE WHEN faulty THEN 'fault' WHEN agrees THEN 'agrees' WHEN rel_l2 > 0 THEN 'off' ELSE 'not compared'
              END AS state
    FROM op_errors
), places AS (SELECT op, min((step, seq)) AS place FROM tensors WHERE run_id = $run GROUP BY op)
SELECT op, coalesce(good.state, 'absent') AS state_then, good.rel_l2 AS error_then,
       coalesce(this.state, 'absent') AS state_now, this.rel_l2 AS error_now, count(*) OVER () AS count
FROM (FROM states WHERE run_id = $good) good FULL JOIN (FROM states WHERE run_id = $run) this USING (op)
LEFT JOIN places USING (op)
WHERE good.state IS DISTINCT FROM this.state OR greatest(good.rel_l2, this.rel_l2)
    > greatest(2 * least(good.rel_l2, this.rel_l2), this.limit_rel_l2 / 100)
ORDER BY this.faulty IS TRUE DESC, place, op LIMIT {_SHOWN}
"""


def since_last_good(store: Path, night: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the good night's time, the facts that differ as (what, then, now), and the first ops that differ."""
    ids = {"good": night["last_good_run_id"], "run": night["run_id"]}
    if len(runs := sql.records(store, _RUNS, ids, [*ids.values()])) < 2:  # just pruned, or found damaged
        return None
    good, this = runs
    then, now = _facts(good, night["last_good_commit"]), _facts(this, night["commit"])
    facts = [(key, then.get(key), now.get(key)) for key in now | then]
    then, now = _settings(good), _settings(this)
    facts += [(key, then[key], now[key]) for key in now if key in then]  # a new release has more of them
    return {
        "started_at": good["started_at"],
        "facts": [fact for fact in facts if fact[1] != fact[2]],
        "ops": sql.records(store, _OPS, ids, [*ids.values()]),
    }


def _facts(run: Mapping[str, Any], commit: str | None) -> dict[str, str | None]:
    labels, ours, theirs = (run[key] or {} for key in ("labels", "target_environment", "golden_environment"))
    return {
        "commit": commit,
        **{key: value for key, value in ours.items() if key not in ("commit", *labels)},
        **{f"label {key}": value for key, value in labels.items()},
        "golden": run["golden"],
        **{f"golden's {key}": value for key, value in theirs.items()},
    }


def _settings(run: Mapping[str, Any]) -> dict[str, str | None]:
    """Return what bears on the verdict: the job's options, such as its mapping, and the rules."""
    rules = json.loads(run["settings"] or "{}").get("rules", {})
    values = json.loads(run["arguments"] or "{}") | {f"rules.{key}": value for key, value in rules.items()}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
