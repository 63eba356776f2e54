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


class Evidence(StrEnum):
    VALUES = "values"
    STATISTICS = "statistics"
    CHECKSUM = "checksum"
    SCALAR = "scalar"
    SHAPE = "shape"
    IMPORTED = "imported"


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Role(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    GRADIENT = "gradient"


class Side(StrEnum):
    TARGET = "target"
    GOLDEN = "golden"


# The statuses that judging gives, and may change. The others are facts about the dumps.
JUDGED = (Status.IDENTICAL, Status.OK, Status.FAULT, Status.INHERITED)
