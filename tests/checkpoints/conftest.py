from dataclasses import dataclass

import pytest

from tensordrift.store import parquet
from tests.checkpoints.writers import write_safetensors


@dataclass
class Checked:
    code: int
    text: str
    rows: dict  # of `tensors`, by name
    faults: dict  # their kinds, by key

    @property
    def statuses(self):
        return {name: row["status"] for name, row in self.rows.items()}


@pytest.fixture
def check(cli, in_process, store, tmp_path):
    """Runs `tensordrift checkpoint` on paths, or on dicts of arrays. `aoa` and `mapping` are the texts of files."""

    def call(target, golden, *flags, aoa=None, mapping=None, config=in_process[-1]):
        sides = [
            write_safetensors(tmp_path / f"{name}.safetensors", side) if isinstance(side, dict) else side
            for name, side in (("target", target), ("golden", golden))
        ]
        if aoa is not None:
            (tmp_path / "m.aoa").write_bytes(aoa.encode() if isinstance(aoa, str) else aoa)
            flags += ("--aoa", tmp_path / "m.aoa")
        if mapping is not None:
            (tmp_path / "m.yaml").write_text(mapping)
            flags += ("--mapping", tmp_path / "m.yaml")
        before = set(store.glob("runs/*"))
        output = cli("checkpoint", *sides, *flags, "--direct", "--config", config)
        assert output.code != 4, output.err
        rows, faults = (
            [
                row
                for run in set(store.glob("runs/*")) - before
                for row in parquet.read(store, run.name, table).to_pylist()
            ]
            for table in ("tensors", "faults")
        )
        kinds = {fault["tensor"]: fault["kind"] for fault in faults}
        return Checked(output.code, output.out + output.err, {row["name"]: row for row in rows}, kinds)

    return call
