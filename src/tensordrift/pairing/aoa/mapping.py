"""What an AOA file makes of two checkpoints: the recipe of each golden key, and what is added and removed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensordrift.errors import UnreadableError
from tensordrift.formats.checkpoints.keys import Key
from tensordrift.pairing.aoa.evaluation import Evaluation
from tensordrift.pairing.aoa.macros import Expansion
from tensordrift.pairing.aoa.recipes import Recipe, entire
from tensordrift.pairing.aoa.statements import Line, Statement
from tensordrift.tensors.views import View

# An optimizer's states go through their parameter's statements, but for the counters, which are copied.
_COUNTERS = (".beta1_pow_acc_0", ".beta2_pow_acc_0")
_STATES = (".w_0", ".moment1_0", ".moment2_0", *_COUNTERS)


class Mapped(NamedTuple):
    """The target's value for a golden key."""

    key: Key
    sources: Sequence[str]  # keys of the target
    recipe: Recipe | None = None  # None: the one source as it is, under its own name


class KeyMap:
    """With no statements, each key stands for itself, and an optimizer's states are keys like any other."""

    def __init__(
        self, statements: Sequence[Statement], reverse: bool, target: Mapping[str, Key], golden: Mapping[str, Key]
    ) -> None:
        self._target, self._knows_states = target, bool(statements)
        self._sources, destinations = (_with_parameters(keys) if statements else keys for keys in (target, golden))
        expansion = Expansion(self._sources, destinations, reverse)
        self._result = Evaluation(expansion.of(statements), self._sources, destinations)
        idle = [f"{line.place} matches nothing: {why}." for line, why in self._result.idle()]
        self.notes = [*expansion.notes, *idle]

    def parameter(self, name: str) -> str:
        return _parameter(name) if self._knows_states else name

    def added_by(self, name: str) -> Line | None:
        return self._line(self._result.added, name)

    def removed_by(self, name: str) -> Line | None:
        return self._line(self._result.removed, name)

    def _line(self, lines: Mapping[str, Line], name: str) -> Line | None:
        return (lines.get(name) or lines.get(self.parameter(name))) if lines else None

    def value(self, name: str) -> Mapped | None:
        """None if the target has nothing for this golden key."""
        bound = self._result.bound
        parameter = name if name in bound else self.parameter(name)
        if parameter in bound:
            return self._made(bound[parameter], name[len(parameter) :])
        key = self._target.get(name)
        return Mapped(key, (name,)) if key and not self.added_by(name) else None

    def _made(self, recipe: Recipe, state: str) -> Mapped | None:
        if state in _COUNTERS or self._is_copy(recipe):
            return self._copied([source + state for source in recipe.sources])
        if state:
            recipe = recipe._replace(pieces=[(source + state, portion) for source, portion in recipe.pieces])
        names = recipe.sources
        if not all(map(self._target.__contains__, names)):
            return None
        try:
            view = recipe.view({name: self._view(name, name.removesuffix(state)) for name in names})
            return Mapped(Key(view.dtype, view.shape, view, untyped=self._target[names[0]].untyped), names, recipe)
        except UnreadableError as error:
            return Mapped(Key.damaged(str(error)), names, recipe)
        except ValueError as error:
            return Mapped(Key.damaged(f"{' and '.join(names[:2])} cannot be joined: {error}"), names, recipe)

    def _copied(self, names: Sequence[str]) -> Mapped | None:
        """The first of these keys that the target has."""
        for name in names:
            if key := self._target.get(name):
                return Mapped(key, (name,), Recipe.of(name, key.dtype, key.shape or (), key.degree))
        return None

    def _is_copy(self, recipe: Recipe) -> bool:
        source, portion = recipe.pieces[0]
        is_whole = len(recipe.pieces) == 1 and portion == entire(self._sources[source].shape or ())
        return is_whole and recipe.dtype is not None

    def _view(self, name: str, parameter: str) -> View:
        key, model = self._target[name], self._sources[parameter]
        if key.view is None or model.shape is None:
            raise UnreadableError(key.damage or model.damage)
        if key.shape != model.shape:
            raise UnreadableError(
                f"the target's {name} has shape {list(key.view.shape)} and its parameter {list(model.shape)}, "
                "so the parameter's statements do not fit it. Give it statements of its own."
            )
        return key.view


def _parameter(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(_STATES) else name


def _with_parameters(keys: Mapping[str, Key]) -> Mapping[str, Key]:
    """Also the parameters of which only states were saved, each with the shape of a state."""
    states = sorted((name for name in keys if name.endswith(_STATES)), key=lambda name: not name.endswith(_COUNTERS))
    return {**{_parameter(name): keys[name] for name in states}, **keys} if states else keys
