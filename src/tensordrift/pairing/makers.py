"""Functions that only one side has. They are skipped, and answer for the first compared tensor that they lead to.

So does a layer with no partner, such as nn.GELU in place of nn.SiLU: no function inside torch's layers is recorded.
"""

from collections.abc import Collection, Sequence
from functools import cache

from tensordrift.formats.records import Maker, Op, Tensor
from tensordrift.pairing.alignment import Partners
from tensordrift.pairing.functions import action, keeps_values
from tensordrift.vocabulary import Role

_ALONE = "a function that only one side has: what it leads to is compared"
_MOVING = (
    "getitem view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as transpose permute "
    "t T mT chunk split unbind narrow select"
)


def with_makers(target: Sequence[Op], golden: Sequence[Op], partners: Partners) -> tuple[list[Op], list[Op]]:
    """Return both sides' ops. A function with no partner is skipped, and a tensor that such ones made names them."""
    ours, theirs = _Side(target, partners.keys()), _Side(golden, set(partners.values()))

    @cache
    def maker(own: int, other: int | None, is_hidden: bool) -> Maker | None:
        functions = ours.behind(own)
        # What the target did not record may well do what the golden's functions do.
        return _maker(ours, theirs, functions, theirs.behind(other), partners) if functions or not is_hidden else None

    ops, hiding = ours.skipped(), {op.name for op in target if op.hides}
    for t, g in partners.items():
        others = {tensor.slot: tensor.identity for tensor in golden[g].tensors}
        is_hidden = bool({target[t].name, target[t].parent} & hiding)
        tensors = [
            each._replace(maker=maker(each.identity, others[each.slot], is_hidden))
            if each.identity is not None and each.slot in others
            else each
            for each in target[t].tensors
        ]
        ops[t] = target[t]._replace(tensors=tensors)
    return ops, theirs.skipped()


class _Side:
    def __init__(self, ops: Sequence[Op], paired: Collection[int]) -> None:
        self.ops = ops
        self.has_functions = any(op.is_function for op in ops)
        self._alone = {at for at in range(len(ops)) if at not in paired}
        self._compared = {tensor.identity for at in paired for tensor in ops[at].tensors}
        self._made_by: dict[int | None, int] = {}
        for at, op in enumerate(ops):
            given = {None, *(tensor.identity for tensor in op.tensors if tensor.role is not Role.OUTPUT)}
            for identity in {tensor.identity for tensor in op.tensors} - given:
                self._made_by.setdefault(identity, at)

    def skipped(self) -> list[Op]:
        def skipped(tensor: Tensor) -> Tensor:
            return tensor._replace(skip=tensor.skip or _ALONE)

        return [
            op._replace(tensors=list(map(skipped, op.tensors))) if op.is_function and at in self._alone else op
            for at, op in enumerate(self.ops)
        ]

    def behind(self, identity: int | None) -> list[Op]:
        """Return, in order, the ops with no partner that lead to a tensor from the nearest compared ones."""
        found, waiting = set[int](), [identity]
        while waiting:
            if (at := self._made_by.get(waiting.pop(), -1)) in self._alone and at not in found:
                found.add(at)
                waiting += {t.identity for t in self.ops[at].tensors if t.role is not Role.OUTPUT} - self._compared
        return [self.ops[at] for at in sorted(found)]

    def feeders(self, op: Op) -> dict[str, int]:
        """Return the op that computed each operand, past any casts."""
        found = {}
        for tensor in (each for each in op.tensors if each.role is Role.INPUT):
            at = self._made_by.get(tensor.identity)
            while at is not None and self.ops[at].is_function and keeps_values(self.ops[at]):
                earlier = self._made_by.get(self.ops[at].tensors[0].identity)
                at = earlier if earlier is not None and earlier < at else None
            if at is not None:
                found[tensor.slot] = at
        return found


def _maker(ours: _Side, theirs: _Side, own: list[Op], others: list[Op], partners: Partners) -> Maker | None:
    if not own:
        if not others or all(map(keeps_values, others)):
            return None
        return Maker(None, None, None, f"the target lacks what the golden does to it first: {_placed(_first(others))}")
    if not theirs.has_functions:
        return Maker(own[-1].name, own[-1].source, own[-1].parent, _made_it(own[-1]))
    first = _first(own)
    words = _made_it(first) if len(own) == 1 else f"it comes of {len(own)} functions from this one on"
    if not others:
        return Maker(first.name, first.source, first.parent, f"{words}, and the golden records none there")
    other = _first(others)
    instead = f"the golden goes on with {_placed(other)}"
    if action(first) == action(other):
        fed, other_fed = ours.feeders(first), theirs.feeders(other)
        for slot in (slot for slot in fed if slot in other_fed and partners.get(fed[slot]) != other_fed[slot]):
            feeders = _placed(ours.ops[fed[slot]]), _placed(theirs.ops[other_fed[slot]])
            instead = "its {} is made by {}, and the golden's by {}".format(slot, *feeders)
            break
    return Maker(first.name, first.source, first.parent, f"{words}. The runs part here: {instead}")


def _made_it(op: Op) -> str:
    return f"this {'function' if op.is_function else 'module'} made it"


def _first(ops: list[Op]) -> Op:
    """Return the first that computes something; or else that moves values; or else the first."""
    return min(ops, key=lambda op: (keeps_values(op), action(op) in _MOVING.split()))


def _placed(op: Op) -> str:
    """Return an op's type and line, with only the name of the file."""
    file, colon, rest = (op.source or "").partition(":")
    return f"{op.type} [{file.rpartition('/')[2]}{colon}{rest}]" if op.source else str(op.type)
