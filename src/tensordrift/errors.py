"""The ways a run can go wrong that are not our bugs."""


class InputError(Exception):
    """The run cannot go ahead. The message says what is wrong, where, and what to do."""


class UnreadableError(InputError):
    """One file is missing, damaged or refused. In a run it becomes a row, and is never retried."""


class NoNewDumpError(Exception):
    """A nightly job has nothing to compare. The message says what was found instead."""


class WorkerLostError(Exception):
    """A worker process died, or was killed for taking too long."""
