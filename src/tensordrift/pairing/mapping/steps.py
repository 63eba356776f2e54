"""The steps of a mapping, as lazy views. They raise ValueError when a step does not fit a shape."""

from collections.abc import Sequence

from tensordrift.pairing.mapping.entries import Slice, Split, Step
from tensordrift.tensors import transforms
from tensordrift.tensors.boxes import whole
from tensordrift.tensors.views import View


def apply_steps(views: Sequence[View], steps: Sequence[Step]) -> View:
    """Return the one view that the steps make. Several views need a step that joins them."""
    for step in steps:
        if step.concatenate is not None:
            views = [transforms.concatenate(views, step.concatenate)]
        elif step.sum:
            views = [transforms.add(views)]
        else:
            views = [_rearranged(view, step) for view in views]
    return views[0]


def _rearranged(view: View, step: Step) -> View:
    if step.reshape is not None:
        return transforms.reshape(view, step.reshape)
    if step.slice is not None:
        return _sliced(view, step.slice)
    if step.split is not None:
        return _split(view, step.split)
    if step.rotary is not None:
        return _rotary(view, step.rotary.axis, step.rotary.head_width, step.rotary.to == "interleaved")
    return transforms.permute(view, step.transpose or range(len(view.shape))[::-1])


def _sliced(view: View, cut: Slice) -> View:
    axis, box = transforms.normal_axis(cut.axis, view.shape), list(whole(view.shape))
    size = view.shape[axis]
    start, stop = cut.start or 0, size if cut.stop is None else cut.stop
    box[axis] = slice(start + size * (start < 0), stop + size * (stop < 0))
    return transforms.crop(view, tuple(box))


def _split(view: View, split: Split) -> View:
    axis = transforms.normal_axis(split.axis, view.shape)
    before, size, after = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :]
    width, total = size // split.groups, sum(split.sizes)
    if size % split.groups or any(width * share % total for share in split.sizes):
        groups = f"{split.groups} groups, each in " * (split.groups > 1)
        raise ValueError(f"an axis of {size} cannot be split into {groups}parts like {list(split.sizes)}")
    start, stop = (width * sum(split.sizes[:part]) // total for part in (split.part, split.part + 1))
    if split.groups == 1:
        return _sliced(view, Slice(axis=axis, start=start, stop=stop))
    grouped = transforms.reshape(view, (*before, split.groups, width, *after))
    part = _sliced(grouped, Slice(axis=axis + 1, start=start, stop=stop))
    return transforms.reshape(part, (*before, split.groups * (stop - start), *after))


def _rotary(view: View, axis: int, head_width: int, interleave: bool) -> View:
    axis = transforms.normal_axis(axis, view.shape)
    before, size, after = view.shape[:axis], view.shape[axis], view.shape[axis + 1 :]
    if size % head_width:
        raise ValueError(f"an axis of {size} does not hold whole heads of width {head_width}")
    head = (2, head_width // 2) if interleave else (head_width // 2, 2)
    heads = transforms.reshape(view, (*before, size // head_width, *head, *after))
    order = list(range(len(heads.shape)))
    order[axis + 1 : axis + 3] = axis + 2, axis + 1
    return transforms.reshape(transforms.permute(heads, order), view.shape)
