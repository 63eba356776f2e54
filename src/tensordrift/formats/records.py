"""What every reader yields: a dump is parts, a part is a trace of ops, and an op holds tensors."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.placements import Cut
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Phase, Role

MAX_OPS = 5_000_000
OVERWRITTEN = "it equals its op's output: the op may work in place, and have been recorded after it ran"


class Statistics(NamedTuple):
    """As a dump reports them, which may be rounded to the tensor's own dtype."""

    min: float | None
    max: float | None
    mean: float | None
    norm: float | None


class Checksum(NamedTuple):
    digest: str
    method: str  # digests compare only when made the same way


class CrossCheck(NamedTuple):
    """Marks a pair that tests something other than target against golden, such as a replica against its primary."""

    kind: str  # of the fault, if the two differ
    detail: str
    rank: int | None = None  # to blame


class Maker(NamedTuple):
    """The functions behind a compared tensor that have no partners. `op` is the target's first, if it has any."""

    op: str | None
    source: str | None
    parent: str | None
    detail: str


class Tensor(NamedTuple):
    """A value of an op, with whatever the dump knows of it. With only names and a role, it stands for None."""

    name: str  # the source's own
    slot: str  # its place in the op, such as "input.0"; partners have the same
    role: Role
    dtype: str | None = None
    shape: Shape | None = None
    view: View | None = None
    statistics: Statistics | None = None
    checksum: Checksum | None = None
    scalar: str | None = None  # an argument that is no tensor, as text
    skip: str | None = None  # why it is not to be compared
    damage: str | None = None  # why it cannot be read
    check: CrossCheck | None = None
    cuts: tuple[Cut, ...] | None = None  # how it is spread over ranks, where the dump says; () if all hold copies
    is_unwanted: bool = False  # the user has left it out, so it is not recomputed either
    equals_output: bool = False  # an input that its op hands on as it is, or that was recorded after the op changed it
    identity: int | None = None  # the same wherever this very tensor appears in its trace, unchanged
    maker: Maker | None = None

    @property
    def is_none(self) -> bool:
        return self.shape is None and self.scalar is None and self.skip is None and self.damage is None


class Communication(NamedTuple):
    """How an op exchanges tensors with other ranks."""

    kind: str  # "send", "recv", or the name of a collective
    group: tuple[int, ...] | None = None  # None: all ranks
    peer: int | None = None
    channel: str | None = None  # of a send or a receive: transfers between two ranks keep their order only within one


class Op(NamedTuple):
    name: str
    signature: str  # the name less its call counter: ops that could be partners share it
    tensors: Sequence[Tensor]  # inputs, parameters, outputs
    type: str | None = None
    phase: Phase | None = None
    parent: str | None = None  # the name of the op that encloses it
    source: str | None = None  # the line of the user's code that called it
    forward: str | None = None  # of a backward op, the name of its forward op
    communication: Communication | None = None
    producers: tuple[str, ...] = ()  # the ops that feed it, where a graph says so
    originals: tuple[str, ...] = ()  # the framework's ops that a compiler fused into it
    round_off: float | None = None  # the precision that it computes in, if coarser than its dtypes say
    attributes: Mapping[str, Any] | None = None  # a module's plain settings, such as its epsilon, and its "class"
    # Names may give only a part of the order. An op that is not placed is judged alone, and what is listed before it
    # is not known to feed what is listed after it.
    is_placed: bool = True
    # The first of the ops listed just before it that may really have run after it. An op that is not placed may have
    # run at any time, unless it names one here, or itself.
    may_precede: str | None = None
    is_function: bool = False  # of a capture: it pairs by what feeds it
    hides: bool = False  # something inside it was not recorded
    head_width: int | None = None  # of the attention that it lies in


@dataclass(frozen=True)
class Trace:
    ops: Sequence[Op]
    ordered: bool  # whether the ops are in order of completion
    lone: bool = False  # one unnamed tensor, from a file given by itself: its name is no identity
    notes: Sequence[str] = ()
    # By a tensor's name: other values that the dump has of it, each with a `check`, and beside what it must equal.
    checks: Mapping[str, Sequence[tuple[Tensor, Tensor]]] = field(default_factory=dict, kw_only=True)
    by_names: bool = field(default=False, kw_only=True)  # its order was not recorded, but read from its names
    flat: Set[str] = field(default=frozenset(), kw_only=True)  # the tensors whose files do not give their shapes
    unread: Mapping[str, int] = field(default_factory=dict, kw_only=True)  # the bytes of files that may be tensors
    gap: str | None = field(default=None, kw_only=True)  # a sign that some of its tensors may be lost
    written: Sequence[str] = field(default=(), kw_only=True)  # its tensors' names, if written in another order
    weights: Set[str] = field(default=frozenset(), kw_only=True)  # the loose tensors that are named as weights
    left_out: Set[str] = field(default=frozenset(), kw_only=True)  # the modules and parameters that it does not record
    problems: Sequence[str] = field(default=(), kw_only=True)
    loss_scale: float = field(default=1, kw_only=True)  # its gradients are so many times too large
    is_one_process: bool = field(default=False, kw_only=True)  # as it says itself

    def __post_init__(self) -> None:
        limit_ops(len(self.ops))


def limit_ops(count: int) -> None:
    if count > MAX_OPS:
        raise UnreadableError(f"One step of one rank has over {MAX_OPS:,} ops. Dump fewer layers or iterations.")


@dataclass(frozen=True)
class Part:
    """What one process dumped in one step. A number is None where the dump does not give one."""

    path: str
    step: int | None
    rank: int | None
    read: Callable[[], Trace]  # runs in a worker, so it must pickle
    model: str | None = None
    is_device: bool = False  # its rank is a device's number, which need not count from 0


class Setup(NamedTuple):
    """What a dump says of the run that wrote it."""

    environment: Mapping[str, str]
    labels: Mapping[str, str]
    parallelism: Mapping[str, int]  # each kind, with its number of ranks
    world_size: int


@dataclass(frozen=True)
class Dump:
    path: str
    format: str
    parts: Sequence[Part]
    # The path leads into one step, or one rank: the user chose it, and the others are not missing.
    one_step: bool = False
    one_rank: bool = False
    notes: Sequence[str] = ()
    sharded: bool = False  # its tensors record their `cuts`, so its ranks are joined with no --shards
    missing_ranks: Sequence[int] = ()  # it says that its run had them
    setup: Setup | None = None
