"""Which ops and metrics to put side by side: from flags, or from msprobe's YAML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from tensordrift import patterns
from tensordrift.files import StrPath
from tensordrift.formats.msprobe import result_columns
from tensordrift.formats.msprobe.result_columns import Mode
from tensordrift.store.side_by_side import known_metric
from tensordrift.yaml_files import Strict, read_yaml, validate

_DEFAULTS = {Mode.TENSOR: "rel_l2", Mode.STATISTICS: "NormRelativeErr"}
_Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else [] if given is None else given),
]


class MergeFile(Strict):
    """msprobe's own. Either list may be empty, for all."""

    api: _Names = ()
    compare_index: _Names = ()

    def selects(self, name: str) -> bool:
        return not self.api or any(f"{api}." in name for api in self.api)

    def idle(self, names: Sequence[str]) -> list[str]:
        return [api for api in self.api if not any(f"{api}." in name for name in names)]


def read_merge_file(path: StrPath) -> MergeFile:
    return validate(MergeFile, read_yaml(path), path)


def is_merge_file(document: Any) -> bool:
    return isinstance(document, dict) and any(str(key).lower() in MergeFile.model_fields for key in document)


@dataclass(frozen=True)
class Selection:
    """Flags come before the file."""

    ops: Sequence[str] = ()
    names: Sequence[str] = ()  # of metrics
    steps: Sequence[int] = ()
    file: MergeFile | None = None

    def __post_init__(self) -> None:
        self.metrics(Mode.TENSOR)  # an unknown one is refused before any work is done

    @property
    def is_narrow(self) -> bool:
        return bool(self.ops or (self.file and self.file.api))

    def wants(self, name: str) -> bool:
        if self.file and not self.ops:
            return self.file.selects(name)
        return any(patterns.whole_parts(op).search(name) for op in self.ops)

    def idle(self, names: Sequence[str]) -> list[str]:
        """Return the patterns that select none of these."""
        if self.file and not self.ops:
            return self.file.idle(names)
        return [op for op in self.ops if not any(map(patterns.whole_parts(op).search, names))]

    def metrics(self, mode: Mode) -> list[str]:
        given = self.names or (self.file and (self.file.compare_index or result_columns.METRICS[mode]))
        # The store does not hold requires_grad.
        kept = [known_metric(name) for name in given or () if name != result_columns.GRADIENTS_AGREE]
        return list({name.lower(): name for name in kept}.values()) or [_DEFAULTS[mode]]
