"""The writer by itself, on the oldest Python, torch and NumPy that it supports. `make .venv-old` builds that."""

import subprocess
from pathlib import Path

import pytest

pytest.importorskip("torch")

from tests.capturing.llama import train
from tests.dumps import rows_of

PYTHON = Path(__file__).parents[2] / ".venv-old/bin/python"
pytestmark = [
    pytest.mark.skipif(not PYTHON.exists(), reason="`make .venv-old` has not been run"),
    pytest.mark.xdist_group("the writer alone"),
]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    command = [PYTHON, "-E", Path(__file__).with_name("alone.py"), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr
    assert "Inside jax.jit, write jax.debug.callback" in done.stdout
    train(folder / "golden", steps=2, level="functions")
    return folder


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("healthy", None),
        ("compiled", None),
        ("rotated", "Tensor.neg.0.forward"),
        ("undecayed", "Module.embed.Embedding.update.0"),
    ],
)
def test_a_capture_of_the_old_torch_compares_with_one_of_the_new(dumps, compare, sql, name, op):
    result = compare(dumps / name, dumps / "golden")
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if op else "pass", op)
    assert "python (3.9." in str(sql("SELECT notes FROM runs"))


@pytest.mark.parametrize(("name", "op"), [("jax", None), ("jax_faulty", "second")])
def test_arrays_of_jax_compare_with_those_of_torch(dumps, compare, name, op):
    result = compare(dumps / name, dumps / "torch")
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if op else "pass", op)
    dtypes = {name: row.dtype for name, row in rows_of(result).items()}
    assert dtypes == {"first": "bfloat16", "second": "bfloat16", "codes": "float8_e4m3fn"}
