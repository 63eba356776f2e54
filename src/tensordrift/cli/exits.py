"""Exit codes. Scripts depend on them."""

from enum import IntEnum

from tensordrift.vocabulary import Verdict


class Exit(IntEnum):
    PASS = 0
    FAIL = 1
    CANNOT_RUN = 2
    INCOMPLETE = 3
    BUG = 4
    SKIP_COMMIT = 125  # these two are those of `git bisect run`
    STOP_BISECTING = 128
    INTERRUPTED = 130
    BROKEN_PIPE = 141

    @classmethod
    def of(cls, verdict: Verdict) -> "Exit":
        return cls[verdict.name]
