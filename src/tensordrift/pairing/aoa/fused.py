"""Fused layouts: q, k and v, or gate and up, packed in turns along one axis."""

from collections.abc import Callable, Sequence

from tensordrift.pairing.aoa.recipes import Recipe, joined, size_along, split
from tensordrift.pairing.aoa.statements import Flaw, Statement

_FORMS = {  # how many names stand on the left and on the right
    "fused_qkv": {(3, 1): "q, k, v -> fused", (1, 3): "fused -> q, k, v"},
    "fused_qkv_old": {(3, 1): "q, k, v -> fused", (1, 3): "fused -> q, k, v", (1, 1): "fused -> fused"},
    "fused_ffn": {(2, 1): "gate, up -> fused", (1, 2): "fused -> gate, up", (1, 1): "fused -> fused"},
}
_MOST_TURNS = 1 << 16


def check_form(statement: Statement) -> None:
    forms = _FORMS[statement.options.fused or ""]
    if (len(statement.left), len(statement.right)) not in forms:
        listed = " or ".join(f"`{form}`" for form in forms.values())
        raise statement.line.error(Flaw.MACRO, f"{statement.options.fused} takes {listed}.")


def repack(statement: Statement, inputs: Sequence[Recipe], degree_of_result: Callable[[], int | None]) -> list[Recipe]:
    """Unpack a fused left side, and pack a fused right side. Raises ValueError if the shapes do not allow it."""
    options = statement.options
    axis, groups = 1 if options.axis is None else options.axis, options.num_key_value_groups
    heads = (options.num_heads, groups, groups) if options.num_heads and groups else (1, 1)

    def turns(degree: Callable[[], int | None], name: str) -> int:
        """fused_qkv has a turn for each group; the others have one for each tensor-parallel rank."""
        count = groups if options.fused == "fused_qkv" else degree()
        if count is None:
            cause = f"the tensor-parallel degree of {name} is unknown: a concat or split lies between it and its key."
            raise statement.line.error(Flaw.MACRO, cause)
        if groups and groups % count:
            raise ValueError(f"{name} is saved in {count} boxes, which does not divide num_key_value_groups={groups}")
        if count > _MOST_TURNS:
            raise ValueError(f"{name} would be cut into over {_MOST_TURNS:,} groups")
        return count

    parts = list(inputs)
    if len(parts) == 1:
        count = turns(lambda: inputs[0].degree, statement.left[0].text)
        cut = split(parts[0], axis, [share // count if groups else share for share in heads] * count)
        parts = [joined(cut[at :: len(heads)], axis) for at in range(len(heads))]
    if len(statement.right) > 1:
        return parts
    _check_sizes([size_along(part, axis) for part in parts], heads)
    count = turns(degree_of_result, statement.right[0].text)
    in_turns = zip(*(split(part, axis, [1] * count) for part in parts), strict=True)
    return [joined([piece for turn in in_turns for piece in turn], axis)]


def _check_sizes(sizes: Sequence[int], heads: Sequence[int]) -> None:
    if any(size % count or size // count != sizes[0] // heads[0] for size, count in zip(sizes, heads, strict=True)):
        wanted = f"{list(heads)} heads of one width" if len(heads) == 3 else "equal"
        raise ValueError(f"the sizes along the axis, {list(sizes)}, are not {wanted}")
