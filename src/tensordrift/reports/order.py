"""Whether the first fault is known to be the first."""

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, flags, numbers
from tensordrift.diagnosis.faults import Fault
from tensordrift.vocabulary import Status

COLUMNS = ["step", "rank", "model", "seq", "op_seq", "op", "name", "status", "ordered", "may_precede"]
_OFF = Status.FAULT, Status.INHERITED, Status.SHAPE_MISMATCH


def in_doubt(tensors: pa.Table, first: Fault) -> pa.Table:
    """Return those of a piece's rows that `rival` needs: the first fault's rank-step, and what is off in its step."""
    rows = tensors.select(COLUMNS).filter(numbers(tensors["step"]) == first.step)
    is_own = numbers(rows["rank"], -1) == (-1 if first.rank is None else first.rank)
    is_sure = pc.all(rows["ordered"]).as_py() and rows["may_precede"].null_count == len(rows)
    return rows.filter(is_own if is_sure else is_own | flags(among(rows["status"], *_OFF)))


def rival(tensors: pa.Table, first: Fault) -> str | None:
    """Return a tensor that is off as well, and that may have been computed before the first fault; or None."""
    if pc.all(tensors["ordered"]).as_py() and tensors["may_precede"].null_count == len(tensors):
        return None
    rows = tensors.select(COLUMNS).filter(pc.field("step") == first.step)
    candidates = rows.filter(pc.field("seq") == first.seq).to_pylist()
    own = next((row for row in candidates if (row["rank"], row["model"]) == (first.rank, first.model)), None)
    if own is None:
        return None
    off = rows.filter(among(rows["status"], *_OFF))
    off = off.filter(pc.invert(among(off["op"], own["op"])))
    if own["ordered"] or own["may_precede"]:
        anywhere = pc.and_(pc.invert(off["ordered"]), pc.is_null(off["may_precede"]))
        up_to_it = rows.filter(pc.field("op_seq") <= own["op_seq"])["op"].unique().to_pylist()
        off = off.filter(pc.or_(anywhere, among(off["may_precede"], *up_to_it)))
    return str(off["name"][0].as_py()) if len(off) else None
