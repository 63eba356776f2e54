"""The words that fill the result tables. Users' queries depend on every value here."""

from enum import StrEnum


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCOMPLETE = "incomplete"


class Status(StrEnum):
    IDENTICAL = "identical"
    OK = "ok"
    FAULT = "fault"
    INHERITED = "inherited"
    SHAPE_MISMATCH = "shape_mismatch"
    ONLY_TARGET = "only_target"
    ONLY_GOLDEN = "only_golden"
    SKIPPED = "skipped"
    UNREADABLE = "unreadable"


class Check(StrEnum):
    OVERRIDE = "override"
    SHAPE = "shape"
    NONFINITE = "nonfinite"
    LOCAL_ERROR = "local_error"
    GROWTH = "growth"
    STATISTICS = "statistics"
    ARGUMENT = "argument"
    BOUND = "bound"
    PARAMETER = "parameter"
    REPLICA = "replica"
    EXACT = "exact"
    NOISE_RUN = "noise_run"
    BIAS = "bias"
    WORST_TOKEN = "worst_token"
    WORST_ELEMENT = "worst_element"
    DISTRIBUTION = "distribution"
    SAMPLES = "samples"
    UPDATE = "update"
    SETTINGS = "settings"
    FINAL_GRADIENT = "final_gradient"
    GRID = "grid"
    PASSED_ON = "passed_on"


class Kind(StrEnum):
    SCALED = "scaled"
    OFFSET = "offset"
    CONSTANT = "constant"
    TRANSPOSED = "transposed"
    REORDERED = "reordered"
    LOCALISED = "localised"
    NONFINITE = "nonfinite"
    PARAMETER = "parameter"
    ARGUMENT = "argument"
    INPUTS_DIFFER = "inputs_differ"
    SHAPE = "shape"
    REPLICA_DRIFT = "replica_drift"
    MISSING_REDUCTION = "missing_reduction"
    MISSING = "missing"
    UNEXPECTED = "unexpected"
    PRECISION = "precision"
    FORMULA = "formula"
    OPTIMIZER = "optimizer"
    UNEXPLAINED = "unexplained"


class Evidence(StrEnum):
    VALUES = "values"
    STATISTICS = "statistics"
    CHECKSUM = "checksum"
    SCALAR = "scalar"
    SHAPE = "shape"
    IMPORTED = "imported"
    FORMULA = "formula"


class Basis(StrEnum):
    """Why a formula is taken to be an op's."""

    GOLDEN = "golden"  # it gives the golden's result from the golden's operands
    NAME = "name"  # the op's name promises it, or the golden certifies it only in part
    SHAPES = "shapes"  # it is the guess that fits best


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"  # from the end of a backward pass to the end of the optimizer's step


class Role(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    GRADIENT = "gradient"


class Side(StrEnum):
    TARGET = "target"
    GOLDEN = "golden"


AUTO = "auto"  # in place of a file of --mapping or --shards

# The statuses that judging gives, and may change. The others are facts about the dumps.
JUDGED = (Status.IDENTICAL, Status.OK, Status.FAULT, Status.INHERITED)

# The words of `reason` that the judge knows, in stored runs too: never reword them.
UNREAD = "paired, but not read: --pairs-only"
IGNORED = "ignored by the mapping: "  # and then the pattern
NOTHING_LIKE = "the other side has no tensor like it"  # of two runs that are dumped at different grain
NO_COMMON_DATA = "the two dumps have no values, statistics or checksums of it in common"
NO_OWN_DATA = "the dump has no values or statistics of it"
NO_DATA = (NO_COMMON_DATA, NO_OWN_DATA)
HOLDS_NONE = {side: f"the {side} holds None here" for side in Side}
