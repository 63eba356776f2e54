"""The Prefect state in which a flow ends. Only a pass is Completed."""

from typing import Any

from prefect import State
from prefect.runtime import deployment
from prefect.states import Completed, Failed

from tensordrift.pipeline.merge.command import Merged
from tensordrift.reports import text
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.reports.nights import Night, Outcome, gravest, tally
from tensordrift.reports.summary import Summary
from tensordrift.vocabulary import Verdict


class NotPassedError(Exception):
    """What the nightly flow raises in a Python caller when a job has not passed. Its `data` holds the nights."""

    def __init__(self, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.data = data


class _Judged(State[Any]):
    def result(self, *_: Any, **__: Any) -> Any:
        """Return the flow's result, though the state is a failed one: a verdict is not an exception."""
        return getattr(self.data, "result", self.data)


def state_of(result: Any) -> State[Any]:
    """Return the state that tells a flow's result. A caller still gets the result itself."""
    match result:
        case Merged(summary=summary) | (Summary() as summary):
            name = {Verdict.PASS: None, Verdict.FAIL: "Fault"}.get(summary.verdict, "Incomplete")
            culprit = summary.first_fault and f", first in {summary.first_fault.op or summary.first_fault.tensor}"
            return _state(name, f"{summary.verdict}: {text.headline(summary)}{culprit or ''}", result)
        case ConversionSummary():
            return _state(None if result.is_complete else "Incomplete", result.tally, result)
        case Night():  # in the plain state Failed, which is what automations listen for
            return _state(_name(result.outcome), f"{result.outcome}: {result.brief}", result)
    name, message = _name(gravest(result)), tally(result)
    if name and not deployment.id:
        return Failed(message=message, data=NotPassedError(message, result))
    return _state(name, message, result)


def _name(outcome: Outcome) -> str | None:
    return None if outcome is Outcome.PASS else "Failed"


def _state(failure: str | None, message: str, result: Any) -> State[Any]:
    if failure:
        return Failed(_Judged, name=failure, message=message, data=result)
    return Completed(message=message, data=result)
