"""Running statements: each reads the recipes of its left names, and binds those of its right names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from tensordrift.formats.checkpoints.keys import Key
from tensordrift.pairing.aoa import fused, recipes
from tensordrift.pairing.aoa.recipes import Recipe
from tensordrift.pairing.aoa.statements import NOTHING, Flaw, Line, Name, Options, Statement

MOST_PIECES = 3_000_000  # a few lines that each double a tensor would otherwise never end
_NO_OPTIONS = Options()


class Evaluation:
    """What statements with no macros leave behind."""

    def __init__(
        self, statements: Sequence[Statement], sources: Mapping[str, Key], destinations: Mapping[str, Key]
    ) -> None:
        self._statements, self._sources, self._destinations = statements, sources, destinations
        self._pieces = 0
        self.bound: dict[str, Recipe] = {}
        self.added: dict[str, Line] = {}
        self.removed: dict[str, Line] = {}
        for position, statement in enumerate(statements):
            self._run(position, statement)

    def idle(self) -> Iterator[tuple[Line, str]]:
        """The lines that have no bearing on any key, each with the reason."""
        for name, line in self.removed.items():
            if name not in self._sources and name not in self.bound:
                yield line, f"the target has no key {name}"
        for name, line in self.added.items():
            if name not in self._destinations:
                yield line, f"the golden has no key {name}"
        for line, statements in groupby(self._statements, attrgetter("line")):
            made = [name.text for each in statements for name in each.right if each.left[0].text != NOTHING]
            used = (
                NOTHING in made or any(n in self._destinations for n in made) or any(n in self._readers for n in made)
            )
            if made and not used:
                yield line, f"the golden has no key {made[0]}, and no line reads it"

    def _run(self, position: int, statement: Statement) -> None:
        left, right, options, line = statement
        if left[0].text == NOTHING:
            self.added[right[0].text] = line
        elif right[0].text == NOTHING:
            self.removed[left[0].text] = line
        elif len(left) == len(right) == 1 and options == _NO_OPTIONS:  # as most statements are
            recipe = self.bound[right[0].text] = _turned(right[0], self._read(left[0], line))
            self._count(len(recipe.pieces), line)
        else:
            _check_form(statement)
            inputs = [self._read(name, line) for name in left]
            self._count(sum([len(recipe.pieces) for recipe in inputs]), line)
            try:
                results = self._apply(position, statement, inputs)
            except ValueError as error:
                raise line.error(Flaw.SHAPE, f"{_spelled(left)}: {error}.") from error
            self._count(sum([len(recipe.pieces) for recipe in results]), line)
            self.bound |= {name.text: _turned(name, result) for name, result in zip(right, results, strict=True)}

    def _read(self, name: Name, line: Line) -> Recipe:
        recipe = self.bound.get(name.text)
        if recipe is None:
            key = self._sources.get(name.text)
            if key is None:
                raise line.error(Flaw.UNDEFINED, self._undefined(name.text))
            recipe = Recipe.of(name.text, key.dtype, key.shape or (), key.degree)
        return _turned(name, recipe)

    def _undefined(self, name: str) -> str:
        from rapidfuzz import fuzz, process

        cause = f"{name} is not a key of the target, and no earlier line makes it."
        if name in self._destinations:
            return f"{cause} The golden has it: if the file maps the golden to the target, toggle --aoa-reverse."
        nearest = process.extractOne(name, list(self._sources), scorer=fuzz.ratio, score_cutoff=70)
        return f"{cause} The nearest key is {nearest[0]}." if nearest else cause

    def _apply(self, position: int, statement: Statement, inputs: Sequence[Recipe]) -> list[Recipe]:
        _, right, options, line = statement
        if any(recipe.dtype is None for recipe in inputs):
            sources = {source: None for recipe in inputs for source in recipe.sources}
            return [Recipe(None, (), [(source, recipes.entire(())) for source in sources], 1)] * len(right)
        if len(dtypes := {str(recipe.dtype) for recipe in inputs}) > 1:
            cause = f"{_spelled(statement.left)}: {' and '.join(sorted(dtypes))} cannot be joined. Cast them first."
            raise line.error(Flaw.DTYPE, cause)
        if options.fused:
            return fused.repack(statement, inputs, lambda: self._degree_ahead(right[0].text, position))
        if len(inputs) > 1:
            return [recipes.joined(inputs, options.axis or 0)]
        if len(right) > 1:
            return recipes.split(inputs[0], options.axis or 0, [1] * len(right))
        if options.permute is not None:
            return [recipes.permuted(inputs[0], options.permute)]
        return [recipes.with_cast(inputs[0], options.dtype) if options.dtype else inputs[0]]

    def _degree_ahead(self, name: str, position: int) -> int | None:
        """The degree of the destination that a name is copied to: 1 if there is none, None if it is cut or joined."""
        pending, seen, blocked = [(name, position)], set(), False
        while pending:
            name, position = pending.pop()
            if name in self._destinations:
                return self._destinations[name].degree
            for later in self._readers.get(name, ()):
                if later > position and later not in seen:
                    seen.add(later)
                    left, right, options, _ = self._statements[later]
                    if len(left) == len(right) == 1 and not options.fused:
                        pending.append((right[0].text, later))
                    else:
                        blocked = True
        return None if blocked else 1

    @cached_property
    def _readers(self) -> Mapping[str, list[int]]:
        readers = defaultdict(list)
        for position, statement in enumerate(self._statements):
            for name in statement.left:
                readers[name.text].append(position)
        return readers

    def _count(self, pieces: int, line: Line) -> None:
        self._pieces += pieces
        if self._pieces > MOST_PIECES:
            raise line.error(Flaw.MACRO, f"the file cuts its tensors into over {MOST_PIECES:,} pieces. Simplify it.")


def _check_form(statement: Statement) -> None:
    left, right, options, line = statement
    if len(left) > 1 and len(right) > 1:
        hint = " * lists keys; to repeat a statement, use $LAYER_ID." if "*" in line.text else ""
        raise line.error(Flaw.SYNTAX, f"one side must have exactly one name.{hint}")
    if options.fused:
        fused.check_form(statement)
    elif len(left) + len(right) > 2 and (options.axis is None or options != Options(options.axis)):
        raise line.error(Flaw.ATTRIBUTE, "a concat or a split takes axis=, and no other option.")


def _turned(name: Name, recipe: Recipe) -> Recipe:
    return recipes.permuted(recipe) if name.transposed else recipe


def _spelled(names: Sequence[Name]) -> str:
    return ", ".join(name.text for name in names[:3]) + ", ..." * (len(names) > 3)
