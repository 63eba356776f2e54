"""Why a run that shows no fault still cannot pass: too much of it, or its results, were not compared."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tensordrift import columns
from tensordrift.diagnosis.arrays import Flags, Indices, changes, looked_up
from tensordrift.diagnosis.faults import Remarks
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.verdict import absent_parts
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.diagnosis.verdict.results import Results
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.ops import lookup
from tensordrift.ops.spec import Trait
from tensordrift.settings import Rules
from tensordrift.vocabulary import IGNORED, NO_DATA, NOTHING_LIKE, UNREAD, Role, Side, Status

NOTHING = "Nothing was compared: neither side holds a tensor. Check the paths."

_SHOWN = 3
_ALONE = {Side.TARGET: Status.ONLY_TARGET, Side.GOLDEN: Status.ONLY_GOLDEN}
_DUMP_VALUES = "Dump the tensors' values, which need no statistics"


def of_comparison(rows: Rows, calls: Calls, rules: Rules, asked: Asked, whole: Whole) -> Remarks:
    """Return a problem for each way in which a comparison falls short, and notes on what a pass leaves out."""
    run, ranks = _Run(rows, calls, rules, asked), _absent_ranks(rows, asked, whole)
    # Each of these would follow from the one before, and say less.
    problems = [*unreadable(rows), *absent_parts.of_one_side(rows)] or run.nothing()
    problems, waived = problems or [*run.too_little(), *run.lacks_data()], list[str]()
    if not (problems or rows.among("reason", UNREAD).any()):
        problems += run.results_lack_data()
        (problems if rules.max_unpaired < 1 else waived).extend(run.unpaired_results())
    problems += [*run.lone_gradients(), *run.unpaired_nan(), *ranks.problems]
    return Remarks(problems, [*waived, *run.ignored(), *run.few_lack_data(), *ranks.notes])


def of_one_dump(rows: Rows, calls: Calls, rules: Rules, asked: Asked) -> Remarks:
    """Return the same for a dump with no golden."""
    run, ranks = _Run(rows, calls, rules, asked), _absent_ranks(rows, asked, AT_ONCE)
    return Remarks([*unreadable(rows), *run.lacks_data(), *ranks.problems], [*run.few_lack_data(), *ranks.notes])


def unreadable(rows: Rows) -> list[str]:
    """Return a problem for each of the first files that cannot be read."""
    reasons = list(dict.fromkeys(rows.take("reason", np.flatnonzero(rows.among("status", Status.UNREADABLE)))))
    more = [f"{len(reasons) - _SHOWN:,} more files cannot be read."] if len(reasons) > _SHOWN else []
    return [f"Unreadable: {reason}" for reason in reasons[:_SHOWN]] + more


def _absent_ranks(rows: Rows, asked: Asked, whole: Whole) -> Remarks:
    return Remarks([], []) if asked.chose_ranks else absent_parts.of_both_sides(rows, whole)


class _Run:
    def __init__(self, rows: Rows, calls: Calls, rules: Rules, asked: Asked) -> None:
        self._rows, self._calls, self._rules, self._asked = rows, calls, rules, asked
        self._judged = (rows.compared | rows.misshapen) & ~rows.is_cross_check
        self._outputs = rows.among("role", Role.OUTPUT, Role.GRADIENT) & ~rows.is_cross_check
        self._lacking = rows.among("reason", *NO_DATA) & ~rows.is_cross_check
        if self._lacking.any():
            axes, sizes = rows.flattened("shape")
            self._lacking[np.repeat(np.arange(len(rows)), axes)[columns.numbers(sizes) == 0]] = False  # it is empty
        self._ignored = rows.mapped("reason", lambda reason: (reason or "").startswith(IGNORED), bool)

    @cached_property
    def _results(self) -> Results:
        return Results(self._rows, self._calls)

    def nothing(self) -> list[str]:
        """Return a problem if no tensor at all was compared."""
        rows = self._rows
        if (self._judged & ~rows.is_scalar).any() or any(self.lacks_data()) or rows.among("reason", UNREAD).any():
            return []
        if self._ignored.any() and not rows.is_alone.any():
            return ["Nothing was compared: the mapping ignores every tensor. Narrow its `ignore`."]
        sides = [(side, rows.among("status", status)) for side, status in _ALONE.items()]
        examples = "".join(f" The {side} has {self._some(chosen)}." for side, chosen in sides if chosen.any())
        advice = f"Check the paths, or {self._asked.how_to_pair}."
        return [f"Nothing was compared: the two sides have no tensor in common.{examples} {advice}"]

    def too_little(self) -> Iterator[str]:
        """Yield a problem if too many outputs have no partner: in the run, or else in a rank-step."""
        rows, most = self._rows, self._rules.max_unpaired
        if not rows.is_alone.any() or rows.among("reason", UNREAD).any():  # as the user asked, and was told
            return
        outputs, starts = (
            self._outputs & ~self._fused_away(),
            np.flatnonzero(changes(rows["step"], rows.codes("rank")[0])),
        )
        is_inner = rows.among("reason", NOTHING_LIKE)
        if is_inner.any() and most < 1:
            yield from self._coarser_side_uncovered(outputs, is_inner, starts)
        for side, status in _ALONE.items():
            is_alone = outputs & rows.among("status", status) & ~is_inner
            alone, total = (
                np.add.reduceat(each, starts, dtype=int) for each in (is_alone, is_alone | outputs & self._judged)
            )
            if alone.sum() > most * total.sum():
                thin = [("", 0, alone.sum(), total.sum())]
            else:
                where = np.flatnonzero(alone > most * total)[:_SHOWN]
                thin = [(f" in {self._place(starts[at])}", starts[at], alone[at], total[at]) for at in where]
            for place, start, count, of in thin:
                [name] = rows.take("name", start + np.flatnonzero(is_alone[start:])[:1])
                yield (
                    f"Too little was paired{place}: {count:,} of the {side}'s {of:,} outputs have no partner, "
                    f"such as {name} (rules.max_unpaired is {most:g}). If the other side stopped early, dump it again; "
                    f"if not, {self._asked.how_to_pair}."
                )

    def _coarser_side_uncovered(self, outputs: Flags, is_inner: Flags, starts: Indices) -> Iterator[str]:
        """Yield a problem if, in runs of different code, most outputs of both sides have no partner."""
        rows = self._rows
        alone = [outputs & is_inner & rows.among("status", status) for status in _ALONE.values()]
        paired, *counts = (np.add.reduceat(each, starts, dtype=int) for each in (outputs & self._judged, *alone))
        for at in np.flatnonzero(np.minimum(*counts) > paired)[:1]:
            yield (
                f"Too little was paired in {self._place(starts[at])}: {paired[at]:,} outputs have partners, and "
                f"{counts[0][at]:,} of the target's and {counts[1][at]:,} of the golden's have none. "
                "Check that both runs are of one model and had the same inputs, and dump the same places of it."
            )

    def lacks_data(self) -> Iterator[str]:
        """Yield a problem if most outputs were skipped for lack of data."""
        lacking, judged = (np.count_nonzero(self._outputs & each) for each in (self._lacking, self._judged))
        if lacking > judged:
            yield (
                f"{lacking:,} of {lacking + judged:,} outputs were skipped for lack of data, such as "
                f"{self._first(self._lacking & self._outputs)}. {_DUMP_VALUES}."
            )

    def few_lack_data(self) -> Iterator[str]:
        if self._lacking.any() and not any(self.lacks_data()):
            yield f"Skipped for lack of data: {self._some(self._lacking)}."

    def results_lack_data(self) -> Iterator[str]:
        if self._lacking.any() and (lacking := self._results.among(self._lacking, Side.TARGET).results).any():
            yield (
                f"The model's results were skipped for lack of data: {self._some(lacking)}. "
                f"{_DUMP_VALUES}, or {self._asked.how_to_leave_out}."
            )

    def unpaired_results(self) -> Iterator[str]:
        """Yield a problem for each side of which a loss, or the end of a pass, has no partner."""
        rows, leave_out = self._rows, self._asked.how_to_leave_out
        for side, other in zip(Side, reversed(Side), strict=True) if rows.is_alone.any() else ():
            found = self._results.among(rows.among("status", _ALONE[side]), side)
            if found.at_end.any():
                cause = f"The model's results were not checked. The {other} ends before the {side}, or in other ops: it"
            elif found.named.any():
                cause = f"The model's results were not checked: the {other}"
            elif found.unplaced.any():
                cause = f"The model's results may be unchecked: the {side} gives no order of execution, and the {other}"
            else:
                continue
            yield (
                f"{cause} has nothing for {self._some(found.results if found.results.any() else found.unplaced)}. "
                f"If it stopped early, dump or copy it again. If not, pair what it lacks, or {leave_out}."
            )

    def lone_gradients(self) -> Iterator[str]:
        """Yield a problem if only one side trains a parameter, though both ran its module and a backward pass."""
        rows, calls = self._rows, self._calls
        if not (lone := rows.is_gradient & rows.is_alone).any():
            return
        sides = [lone & rows.among("status", status) for status in _ALONE.values()]
        ran = looked_up(calls.any(rows.compared), calls.forward) & ~(calls.any(sides[0]) & calls.any(sides[1]))
        # Where a dump does not say whose a gradient is, only the other side's lone ones can be its partners.
        is_unowned = ~rows.has("forward_op") & ~(calls.in_rank_step_of(sides[0]) & calls.in_rank_step_of(sides[1]))
        lone &= (ran[calls.of_row] | is_unowned) & calls.in_rank_step_of(rows.compared & rows.is_backward)
        if lone.any():
            yield (
                f"Only one side has a gradient for {self._some(lone)}. "
                f"Look for a frozen parameter or a detach, or {self._asked.how_to_leave_out}."
            )

    def unpaired_nan(self) -> Iterator[str]:
        rows = self._rows
        for side, status in _ALONE.items() if rows.is_alone.any() else ():
            has_nan = (rows[f"{side}_nan"] > 0) | (rows.has(f"{side}_max") & np.isnan(rows[f"{side}_max"]))
            if (chosen := has_nan & rows.among("status", status)).any():
                yield (
                    f"The {side} holds NaN in what has no partner: {self._some(chosen)}. "
                    f"`tensordrift check` finds where it arises. If it does no harm, {self._asked.how_to_leave_out}."
                )

    def ignored(self) -> Iterator[str]:
        """Yield a note if the mapping ignores most outputs, or results. The user asked for it, so it is no problem."""
        rows, ignored = self._rows, self._ignored & self._outputs
        if not ignored.any():
            return
        if (count := np.count_nonzero(ignored)) > (judged := np.count_nonzero(self._judged & self._outputs)):
            yield f"The mapping ignores {count:,} of {count + judged:,} outputs. The verdict is only of the others."
        results, has_target = self._results, rows.has("dtype")
        found = results.among(ignored & has_target, Side.TARGET).results
        if (found := found | results.among(ignored & ~has_target, Side.GOLDEN).results).any():
            yield f"The mapping ignores results of the model, so they were not checked: {self._some(found)}."

    def _fused_away(self) -> Flags:
        """Return the unpaired APIs of a fused attention against a plain one. Their module is compared as a whole."""
        rows = self._rows
        lone: Flags = rows.is_alone & rows.is_api
        if not lone.any():
            return lone
        compared = rows.words("parent", lone) & rows.words("op", self._judged)
        modules = {name for name in compared if lookup.is_listed(name, Trait.ATTENDS, self._rules.ops.attending)}
        return lone & rows.among("parent", *modules)

    def _first(self, chosen: Flags) -> str:
        """Return the first chosen row's name, with its place if the run has several."""
        where = np.flatnonzero(chosen)[:1]
        [name] = self._rows.take("name", where)
        return f"{name} ({self._place(where[0])})" if len(self._calls.first_op) > 1 else str(name)

    def _some(self, chosen: Flags) -> str:
        """Return the chosen rows in words: the first, how many more, and the last."""
        where = np.flatnonzero(chosen)
        last = self._rows.take("name", where[-1:])[0]
        more = (
            ""
            if len(where) == 1
            else f" and {last}"
            if len(where) == 2
            else f" and {len(where) - 1:,} more, up to {last}"
        )
        return self._first(chosen) + more

    def _place(self, row: int) -> str:
        [step], [rank] = (self._rows.take(name, np.array([row])) for name in ("step", "rank"))
        return f"step {step}" + ("" if rank is None else f", rank {rank}")
