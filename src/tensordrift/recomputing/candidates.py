"""The formulas to try for a call, from the catalogue."""

from collections.abc import Iterable, Iterator

from tensordrift.ops import lookup
from tensordrift.ops.calls import Call
from tensordrift.ops.catalogue import FAMILIES
from tensordrift.ops.formula import Formula, Gradient, Offer
from tensordrift.recomputing.measuring import unless_unfit

_FRAMEWORKS = ("Torch", "Tensor", "Functional", "NPU", "Mint", "MintFunctional", "Distributed")
_LIBRARIES = ("torch.nn.", "transformers.activations.", "transformers.pytorch_utils.")
_SET_UP = ("out", "dtype")  # arguments that any API may have


def by_name(call: Call) -> list[Formula]:
    """Return what the op's exact name stands for, given its arguments and attributes."""
    spec = lookup.named(call.type)
    return list(_offered(call, [spec.formulas])) if spec and spec.formulas else []


def is_promised(call: Call) -> bool:
    """Return whether the op can be held to `by_name` with no golden: nothing in its record hints at more."""
    spec = lookup.named(call.type)
    if spec is None or call.attributes.get("sharded"):
        return False
    if call.is_api:
        known = {*(spec.signature.split() or call.tensors), *_SET_UP}  # with none, it takes any number of tensors
        # An API's backward record is of its last autograd node, which may be only a part of it.
        is_known = call.type.partition(".")[0] in _FRAMEWORKS or call.type in spec.names.split()
        is_plain = is_known and call.arriving is None
        return is_plain and all(name in known for name, value in call.arguments.items() if value is not None)
    defined = call.attributes.get("class", _LIBRARIES[0])
    # A parameter's gradient may hold those of other calls too.
    return call.type in spec.classes.split() and str(defined).startswith(_LIBRARIES) and call.operand in (None, "input")


def candidates(call: Call) -> Iterator[Formula]:
    """Yield all that the op may compute, the likeliest first. A class, known or not, may compute anything."""
    seen = set(named := by_name(call))
    yield from named
    if not (named and call.is_api):
        own = [spec.guesses for spec in lookup.specs(call.type) if spec.guesses]
        others = [] if call.is_api else [family.guesses for family in FAMILIES]
        for formula in _offered(call, dict.fromkeys([*own, *others])):
            if formula not in seen:
                seen.add(formula)
                yield formula


def neighbours(formula: Formula, call: Call) -> list[Formula]:
    """Return what a faulty kernel might compute in the formula's place."""
    found = [*_offered(call, [spec.guesses for spec in lookup.specs(call.type) if spec.guesses]), *candidates(call)]
    with unless_unfit():
        found += formula.neighbours(call)
    return [each for each in dict.fromkeys(found) if each != formula]


def _offered(call: Call, offers: Iterable[Offer]) -> Iterator[Formula]:
    for offer in offers:
        with unless_unfit():
            for formula in offer(call):
                yield from [formula] if call.arriving is None else _gradients(formula, call)


def _gradients(formula: Formula, call: Call) -> Iterator[Formula]:
    if call.operand is not None:
        yield Gradient(formula, call.operand)
        return
    for transposed in False, True:
        shape = call.result.shape[:: -1 if transposed else 1]
        if not transposed or len(shape) == 2:
            yield from (
                Gradient(formula, name, transposed) for name, view in call.tensors.items() if view.shape == shape
            )
