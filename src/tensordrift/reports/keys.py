"""The report of a checkpoint run: counts first, then each list that is not empty, short however many keys it has."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, flags
from tensordrift.diagnosis.quantised_keys import GRID, SEARCHED
from tensordrift.diagnosis.wide_keys import NARROWED
from tensordrift.pairing.keys import KeyClass
from tensordrift.reports import text
from tensordrift.reports.console import counted, printable, show
from tensordrift.reports.key_lists import capped, grouped, indented
from tensordrift.reports.key_mappings import mapping_lines
from tensordrift.reports.summary import Summary
from tensordrift.reports.terminal import show_facts, show_results, show_verdict, sql_command
from tensordrift.store import parquet
from tensordrift.vocabulary import JUDGED, Evidence, Kind, Status, Verdict

_MOST_LINES, _MOST_DETAILED, _MOST_SKIPPED = 500, 20, 5
_LISTED_APART = (Kind.MISSING, Kind.UNEXPECTED, Kind.SHAPE, Kind.REPLICA_DRIFT)  # all other kinds are "differing"


class _Report(NamedTuple):
    headline: str
    facts: list[tuple[str, str]]
    lines: list[str]  # a title begins at the margin, and its lines are indented


class _Key(NamedTuple):
    name: str
    op_type: str
    status: str
    dtype: str | None
    golden_dtype: str | None
    allowance: str | None


class _Fault(NamedTuple):
    tensor: str
    kind: str
    detail: str
    seq: int


def print_keys(summary: Summary) -> None:
    report = _report(summary)
    show_verdict(summary, report.headline)
    show_facts(report.facts)
    for line in report.lines:
        show((line, "" if line.startswith(" ") else "bold"))
    query = f"SELECT name, status, reason FROM tensors WHERE run_id = '{summary.run_id}' AND status != 'identical'"
    show_results(summary, [sql_command(summary, query)])


def keys_as_markdown(summary: Summary) -> str:
    """An indented block, in which nothing is markup."""
    report = _report(summary)
    lines = [*(f"{label:<13}{value}" for label, value in report.facts), *report.lines]
    return f"# {summary.verdict.upper()}: {report.headline}\n\n" + "".join(f"    {printable(line)}\n" for line in lines)


def _report(summary: Summary) -> _Report:
    tensors, faults = (parquet.read(summary.store, summary.run_id, name) for name in ("tensors", "faults"))
    plain = flags(among(tensors["status"], *JUDGED)) & flags(pc.equal(tensors["dtype"], tensors["golden_dtype"]))
    keys = list(map(_Key, *(tensors[name].filter(~plain).to_pylist() for name in _Key._fields)))
    kinds, names = defaultdict(list), _names(tensors.filter(pc.is_in(tensors["seq"], faults["seq"].combine_chunks())))
    for fault in map(_Fault, *(faults[name].to_pylist() for name in _Fault._fields)):
        kinds[fault.kind if fault.kind in _LISTED_APART else ""].append(fault._replace(tensor=names[fault.seq]))
    sections = [section for section in _sections(keys, kinds) if section[1]]
    lines = [line for title, count, body in sections for line in ("", f"{title} ({count:,})", *indented(body))]
    if mapping := _mapping(summary, tensors):
        lines += ["", "Mapping", *indented(mapping)]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more lines"]
    facts = [
        *text.paths(summary),
        ("Keys", _key_counts(tensors, sections)),
        ("Values", _value_counts(summary, len(kinds[""]))),
        *summary.grids,
        *(("Incomplete", problem) for problem in summary.problems),
        *(("Note", note) for note in capped(summary.notes[:_MOST_DETAILED], len(summary.notes))),
    ]
    return _Report(_headline(summary), facts, lines)


def _names(rows: pa.Table) -> dict[int, str]:
    """Return each row's name, and its partner's where that is another."""
    named = zip(*(rows[column].to_pylist() for column in ("seq", "name", "golden_name")), strict=True)
    return {seq: name if other in (None, name) else f"{name} (against {other})" for seq, name, other in named}


_Section = tuple[str, int, list[str]]  # its title, how many keys it is about, and its lines


def _sections(keys: Sequence[_Key], kinds: Mapping[str, Sequence[_Fault]]) -> Iterator[_Section]:
    yield "Differing", len(kinds[""]), _detailed(kinds[""], lambda f: f"{f.tensor}: {f.kind}: {f.detail}")
    for title, kind in (("Differing replicas", Kind.REPLICA_DRIFT), ("Shape mismatches", Kind.SHAPE)):
        yield title, len(kinds[kind]), _detailed(kinds[kind], lambda fault: f"{fault.tensor}: {fault.detail}")
    for title, kind in (("Missing", Kind.MISSING), ("Unexpected", Kind.UNEXPECTED)):
        yield title, len(kinds[kind]), grouped([fault.tensor for fault in kinds[kind]])
    narrowed = [f"{key.name}: {key.golden_dtype} to {key.dtype}" for key in keys if key.allowance == NARROWED]
    yield "Narrowed", len(narrowed), _first(narrowed)
    unreadable = [key.name for key in keys if key.status == Status.UNREADABLE]
    yield "Unreadable", len(unreadable), grouped(unreadable)
    dtypes = defaultdict(list)
    for key in keys:
        if key.dtype and key.golden_dtype and key.dtype != key.golden_dtype and key.allowance not in (GRID, SEARCHED):
            dtypes[f"{key.dtype} against {key.golden_dtype}"].append(key.name)
    lines = [line for pair, names in sorted(dtypes.items()) for line in (pair, *indented(_first(names)))]
    yield "Dtype mismatches", sum(map(len, dtypes.values())), lines
    skipped = {"Removed": KeyClass.REMOVED, "Initialised": KeyClass.INITIALISED, "Unpaired states": KeyClass.STATE}
    for title, how in skipped.items():
        names = [key.name for key in keys if key.op_type == how]
        yield title, len(names), _first(names)


def _detailed(faults: Sequence[_Fault], line: Callable[[_Fault], str]) -> list[str]:
    return capped([line(fault) for fault in faults[:_MOST_DETAILED]], len(faults))


def _first(names: Sequence[str]) -> list[str]:
    return capped(heapq.nsmallest(_MOST_SKIPPED, names), len(names))


def _mapping(summary: Summary, tensors: pa.Table) -> list[str]:
    if "key_pieces" not in parquet.stored_tables(summary.store, summary.run_id):
        return []
    return mapping_lines(tensors, parquet.read(summary.store, summary.run_id, "key_pieces"))


def _headline(summary: Summary) -> str:
    if summary.verdict is not Verdict.PASS:
        return counted(summary.fault_count, "fault") if summary.fault_count else "not everything could be checked"
    agrees = "the target agrees with the golden" if Evidence.VALUES in summary.evidence else "the keys and shapes agree"
    agrees += " as far as its quantisation allows" * bool(_on_grids(summary))
    narrowed = summary.excused.get(NARROWED)
    return f"{agrees}, but it narrows {counted(narrowed, 'key')} that the golden keeps wide" if narrowed else agrees


def _on_grids(summary: Summary) -> int:
    return summary.excused.get(GRID, 0) + summary.excused.get(SEARCHED, 0)


def _key_counts(tensors: pa.Table, sections: Sequence[_Section]) -> str:
    total = pc.count_distinct(
        tensors["golden_name"].filter(~flags(among(tensors["op_type"], KeyClass.REMOVED)))
    ).as_py()
    matched = total - flags(among(tensors["op_type"], KeyClass.MISSING)).sum()
    listed = [f"{title.lower()} {count:,}" for title, count, _ in sections if not title.startswith("Differing")]
    return "; ".join([f"{matched:,} of the golden's {total:,} matched", *listed])


def _value_counts(summary: Summary, differing: int) -> str:
    if Evidence.VALUES not in summary.evidence:
        return "none were read"
    identical, close, faulty = (summary.counts.get(s, 0) for s in (Status.IDENTICAL, Status.OK, Status.FAULT))
    counts = {
        "identical": identical,
        "equal after rounding or within the tolerance": close - _on_grids(summary),
        "off by no more than quantisation explains": _on_grids(summary),
        "differing": differing,
        "with replicas that differ": faulty - differing,
    }
    return ", ".join(f"{counted(count, 'key')} {words}" for words, count in counts.items() if count)
