"""Conversions of layout that plug-ins provide. A script takes a tensor whole, and gives it whole."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from tensordrift import plugins
from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend.reading import DeviceTrace, holding, unpacked
from tensordrift.formats.records import Part, Tensor, Trace
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box
from tensordrift.tensors.layouts import ND, ORDERS, Laid
from tensordrift.tensors.views import Array, View

Scripts = Mapping[tuple[str, str], str]  # by the layouts that they convert from and to


@dataclass(frozen=True)
class _Call:
    script: str
    laid: Laid
    to: str
    token: uuid.UUID  # a result is reused for the chunks of one view, and never for another run's


@dataclass(frozen=True)
class _Scripted(View):
    call: _Call

    def read(self, box: Box) -> Array:
        return np.asarray(_result(self.call)[box])

    def paths(self) -> Iterator[str]:
        return self.call.laid.view.paths()


def scripted(laid: Laid, scripts: Scripts, wanted: str | None) -> Laid:
    """The tensor after the script for its layout, if any: that to the wanted layout, or else one that unpacks it."""
    to = next((to for to in (wanted, *ORDERS, ND) if to and (laid.layout, to) in scripts), None)
    if to is None or laid.layout == wanted:
        return laid
    call = _Call(scripts[laid.layout, to], laid, to, uuid.uuid4())
    result = _result(call)  # only running it tells its shape
    return laid._replace(view=_Scripted(result.dtype.name, result.shape, call), layout=to)


def with_scripts(parts: Sequence[Part], paths: Sequence[str], wanted: str | None = None) -> Sequence[Part]:
    """The parts, read through the layout scripts among the plug-ins."""
    scripts = plugins.Plugins.of(paths).layouts
    return [replace(part, read=partial(_read, part.read, scripts, wanted)) for part in parts] if scripts else parts


def _read(read: Callable[[], Trace], scripts: Scripts, wanted: str | None) -> Trace:
    trace = read()
    if not isinstance(trace, DeviceTrace):
        return trace
    placed = dict(trace.placed)

    def converted(tensor: Tensor) -> Tensor:
        if (place := placed.get(tensor.name)) is None:
            return tensor
        try:
            placed[tensor.name] = place._replace(laid=scripted(place.laid, scripts, wanted))
        except UnreadableError as error:
            del placed[tensor.name]
            return tensor._replace(view=None, damage=str(error))
        return holding(tensor, unpacked(placed[tensor.name].laid))

    return replace(
        trace, ops=[op._replace(tensors=list(map(converted, op.tensors))) for op in trace.ops], placed=placed
    )


@lru_cache(maxsize=2)
def _result(call: _Call) -> Array:
    view, _, logical, groups = call.laid
    arguments = list(view.shape), list(logical or ()), view.read_all().flatten(), *[groups] * (call.to == "FRACTAL_Z")
    try:
        result = np.asarray(plugins.function_in(call.script)(*arguments))
        if result.dtype.name not in dtypes.NAMES:
            raise TypeError("it must return an array of numbers")
    except Exception as error:
        raise UnreadableError(f"{next(view.paths())}: the plug-in {call.script} failed: {error!r:.200}") from error
    return result
