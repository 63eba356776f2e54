"""What the user asked for, as far as it bears on what counts as missing and on the advice."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class Asked(NamedTuple):
    has_mapping: bool = False
    has_fusion_rules: bool = False  # which take the place of a mapping
    chose_ranks: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any] | None) -> Self:
        """Return what `runs.arguments` says. A merged run has none: its parts may have had a mapping."""
        if arguments is None:
            return cls(has_mapping=True, chose_ranks=True)  # merging has checked its ranks
        rules = arguments.get("fusion_rules") or arguments.get("quant_rules")
        return cls(bool(arguments.get("mapping")), bool(rules), bool(arguments.get("ranks")))

    @property
    def how_to_pair(self) -> str:
        if self.has_fusion_rules:
            return "check that the rules are this model's, or choose ops with --op"
        return "add rules for them to the mapping" if self.has_mapping else "give --mapping auto, which pairs by values"

    @property
    def how_to_leave_out(self) -> str:
        if self.has_fusion_rules:
            return "choose the other ops with --op"
        return f"`ignore` it in {'the mapping' if self.has_mapping else 'a --mapping'}"


NOTHING_ASKED = Asked()
