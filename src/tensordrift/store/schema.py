"""The tables, in DuckDB's types. Old stores must keep opening: columns may be added, and never changed."""

FORMAT_VERSION = 1

TEXT, INT, FLOAT, BOOL, TIME = "VARCHAR", "BIGINT", "DOUBLE", "BOOLEAN", "TIMESTAMP"
TEXTS, INTS, LABELS = "VARCHAR[]", "BIGINT[]", "MAP(VARCHAR, VARCHAR)"


def _columns(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


def _side(side: str) -> dict[str, str]:
    numbers = {f"{side}_{name}": FLOAT for name in ("min", "max", "mean", "std", "norm")}
    return numbers | {f"{side}_nan": INT, f"{side}_inf": INT, f"{side}_checksum": TEXT, f"{side}_value": TEXT}


RUNS = {
    **_columns(TEXT, "run_id kind"),
    "parent_run_ids": TEXTS,
    "name": TEXT,
    "started_at": TIME,  # UTC
    "seconds": FLOAT,
    **_columns(TEXT, "target golden verdict flow_run_id"),
    "labels": LABELS,
    **_columns(TEXT, "settings arguments"),  # JSON
    **_columns(TEXTS, "problems notes"),
    "format_version": INT,
    "judged_remarks": TEXTS,  # the problems and notes that the judge gave, and that judging again replaces
    **_columns(LABELS, "target_environment golden_environment"),
}

TENSORS = {
    "run_id": TEXT,
    **_columns(INT, "step rank"),
    "model": TEXT,
    "seq": INT,
    **_columns(TEXT, "op op_type phase role name golden_name"),
    **_columns(INT, "golden_step golden_rank"),
    **_columns(TEXT, "evidence dtype golden_dtype"),
    **_columns(INTS, "shape golden_shape"),
    **_columns(TEXT, "status reason failed_check allowance"),
    **_columns(FLOAT, "rel_l2 cosine l2_dist rmse max_abs_err mean_abs_err"),
    "worst_index": INT,
    **_columns(FLOAT, "max_rel_err mean_rel_err sum_rel_err within_1e3 within_5e3 kl_divergence"),
    **_columns(INT, "n n_masked n_diff n_nonfinite_diff"),
    **_side("target"),
    **_side("golden"),
    "overflow": BOOL,  # of a float16 target: it holds Inf, or its largest number
    "formula": TEXT,
    **_columns(FLOAT, "local_rel_l2 local_ratio"),
    **_columns(FLOAT, "update_rel_l2 softmax_kl top_agreement logprob_gap importance_ratio"),
    # What judging needs, so that a run can be judged again without its dumps.
    **_columns(FLOAT, "err_alignment err_concentration mean_row_err max_row_err noise_rel_l2"),
    **_columns(FLOAT, "limit_rel_l2 excess_rtol excess"),
    **_columns(
        FLOAT, "local_once local_rounding local_gain local_token local_channel local_coarse_slice noise_local_rel_l2"
    ),
    **_columns(TEXT, "local_basis local_kind local_cause local_precision"),
    "local_rank": INT,
    "op_seq": INT,
    "ordered": BOOL,
    "may_precede": TEXT,
    **_columns(TEXT, "parent forward_op source communication"),
    "group_ranks": INTS,
    "peer_rank": INT,
    "channel": TEXT,
    **_columns(TEXTS, "producers originals"),
    "round_off": FLOAT,
    **_columns(TEXT, "check_kind check_detail"),
    "check_rank": INT,
    "placement": TEXT,  # of a tensor rebuilt from shards
    # Where some tensors have no partner: a tensor's place in its own side's order, or -1 if that is unknown.
    **_columns(INT, "target_place golden_place"),
    "rank_is_device": BOOL,
    **_columns(FLOAT, "logprob_worst logprob_trend logprob_drift centred_rms centred_rmse"),
    "logprob_count": INT,
    "by_samples": BOOL,
    "hides": BOOL,
    "head_width": INT,
    **_columns(TEXT, "maker_op maker_source maker_parent maker_detail"),
    **_columns(FLOAT, "update_err update_size noise_update_err"),
    "update_from": INT,  # the step in which a weight was last seen, where no optimizer was recorded
    **_columns(TEXT, "update_kind update_cause"),
    "update_noise": FLOAT,
    **_columns(TEXT, "grid grid_cause"),
    "grid_declared": BOOL,
    **_columns(FLOAT, "grid_rel_l2 grid_ratio sqnr_db"),
}

FAULTS = {
    "run_id": TEXT,
    **_columns(INT, "position step rank"),
    **_columns(TEXT, "op tensor kind detail source module model"),
    "seq": INT,
    "kind_detail": TEXT,  # the part of `detail` that may have taken a second look, and that judging again keeps
}

# Of checkpoints: the boxes of the target that a mapping puts into each golden key, and the checks made of a key.
KEY_PIECES = {
    **_columns(TEXT, "run_id name"),
    "position": INT,
    **_columns(INTS, "start stop"),
    "source": TEXT,
    **_columns(INTS, "source_start source_stop"),
    "steps": TEXTS,
}
KEY_CHECKS = {
    "run_id": TEXT,
    "seq": INT,
    **_columns(TEXT, "name kind detail"),
    **_columns(INT, "n n_diff"),
    "damage": TEXT,
}

# Of a nightly run: which dump it took, and what it was held against.
NIGHT_INPUTS = {
    "run_id": TEXT,
    "dump_finished_at": TIME,
    **_columns(TEXT, "dump_fingerprint suite_golden baseline_run_id"),
    "noise_run_ids": TEXTS,
    **_columns(TEXT, "commit log"),  # the log of the job's command, as a path inside the store
    "tensors_fingerprint": TEXT,  # of the files of results alone, which tells a dump that was taken before
}
MISSED_NIGHTS = {"job": TEXT, "started_at": TIME, **_columns(TEXT, "outcome cause commit log")}

# These join `tensors` on run_id, step, rank, model and seq.
_OF_TENSOR = {"run_id": TEXT, **_columns(INT, "step rank"), "model": TEXT, "seq": INT}
OP_MAPPING = {
    **_OF_TENSOR,
    **_columns(INT, "op_group op_id"),
    **_columns(TEXT, "op op_type relation"),
    "originals": TEXTS,
    **_columns(TEXT, "name origin exclusion layout golden_layout"),
    **_columns(INTS, "stored_shape golden_stored_shape"),
    **_columns(INT, "address golden_address"),
    **_columns(TEXT, "path golden_path"),
}
CUSTOM_METRICS = {**_OF_TENSOR, **_columns(TEXT, "name metric"), "value": FLOAT, **_columns(TEXT, "text note")}
TOKENS = {
    **_OF_TENSOR,
    "name": TEXT,
    **_columns(INT, "sequence position token"),
    "kl": FLOAT,
    **_columns(INT, "target_top golden_top"),
    "top_agrees": BOOL,
    **_columns(FLOAT, "target_logprob golden_logprob logprob_gap"),
}
# Its rank is the one that computed the part. The whole, in `tensors`, has none.
RANK_ERRORS = {**_OF_TENSOR, "name": TEXT, "rel_l2": FLOAT}
# Of the first faults: the cells of a grid for each leading axis of the tensor, by its last axis.
ERROR_MAPS = {
    **_OF_TENSOR,
    "name": TEXT,
    **_columns(INT, "row_axis row_start row_stop column_axis column_start column_stop"),
    **_columns(FLOAT, "rel_l2 max_abs_err"),
    **_columns(INT, "n n_nan n_inf"),
}
# Of imported results: the metrics and verdict of each row, as msprobe wrote them.
MSPROBE_ROWS = {**_OF_TENSOR, **_columns(TEXT, "name mode"), "cells": LABELS}

# A night's tensors, summed up by op when it is stored, so that history never reads the tensors of every night.
OP_ERRORS = {**_columns(TEXT, "run_id op"), **_columns(FLOAT, "rel_l2 limit_rel_l2"), **_columns(BOOL, "faulty agrees")}
# A row a decision, and a file each. `run_id` is NULL where a baseline was revoked.
BASELINES = {"job": TEXT, "decided_at": TIME, **_columns(TEXT, "decided_by why run_id path suite_golden decision_id")}

TABLES = {
    "runs": RUNS,
    "tensors": TENSORS,
    "faults": FAULTS,
    "key_pieces": KEY_PIECES,
    "key_checks": KEY_CHECKS,
    "op_mapping": OP_MAPPING,
    "custom_metrics": CUSTOM_METRICS,
    "tokens": TOKENS,
    "rank_errors": RANK_ERRORS,
    "error_maps": ERROR_MAPS,
    "msprobe_rows": MSPROBE_ROWS,
    "night_inputs": NIGHT_INPUTS,
}
OF_EVERY_RUN = ("runs", "tensors", "faults")  # a run has a file of any other table only if it has rows for it
