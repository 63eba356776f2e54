"""Every formula gives what PyTorch does, to its rounding; and finds an error a few times that."""

import re
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordrift.ops.calls import Call
from tensordrift.ops.catalogue import CATALOGUE
from tensordrift.recomputing.jobs import OpJob
from tensordrift.recomputing.own_error import own_error
from tensordrift.tensors.taken import held
from tests.dumps import normal
from tests.recomputing.apis import CALLS, with_noise, write_calls

SIZES = {torch.bfloat16: 0.025, torch.float16: 0.003, torch.float32: 2e-5}  # about six round-offs; more in float32


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return write_calls(tmp_path_factory.mktemp("golden"), torch.float32, CALLS)


def outputs(result):
    return result.tensors.query("role == 'output'")


@pytest.mark.parametrize("dtype", SIZES)
def test_healthy_calls_are_certified_and_cleared(tmp_path, compare, golden, dtype):
    result = compare(write_calls(tmp_path / "t", dtype, CALLS), golden)
    rows = outputs(result)
    assert list(rows.name[(rows.local_basis != "golden") | ~(rows.local_ratio < 2)]) == []
    assert result.verdict == "pass"


@pytest.mark.parametrize("dtype", SIZES)
def test_a_fault_in_each_call_is_found_in_one_run(tmp_path, compare, golden, dtype):
    rows = outputs(compare(write_calls(tmp_path / "t", dtype, CALLS, with_noise(SIZES[dtype])), golden))
    assert list(rows.name[rows.failed_check != "local_error"]) == []


@pytest.mark.parametrize("size", [0, 0.025])
def test_with_no_golden_each_call_is_held_to_its_name(tmp_path, cli, sql, in_process, size):
    assert cli("check", write_calls(tmp_path / "t", torch.bfloat16, CALLS, with_noise(size)), *in_process).code == bool(
        size
    )
    rows = sql("SELECT status, local_basis, list(name) AS names FROM tensors WHERE role = 'output' GROUP BY ALL")
    assert [(row["status"], row["local_basis"]) for row in rows] == [("fault" if size else "ok", "name")], rows


def test_the_script_of_each_call_shows_the_stored_error(tmp_path, compare, cli, capsys):
    for at in range(0, len(CALLS), 8):  # few at a time, as `inspect` plans a whole dump again
        calls, folder = CALLS[at : at + 8], tmp_path / str(at)
        target = write_calls(folder / "t", torch.bfloat16, calls, with_noise(0.025))
        for row in outputs(compare(target, write_calls(folder / "g", torch.float32, calls))).itertuples():
            assert cli("inspect", row.name, "--reproduce", folder / row.name).code == 0
            script = folder / row.name / "reproduce.py"
            runpy.run_path(script)
            [error] = re.findall(r"Relative error (\S+),", capsys.readouterr().out)
            # A product's stored error is an estimate.
            assert float(error) == pytest.approx(row.local_rel_l2, rel=0.25), row.name
            assert "tensordrift" not in script.read_text()


SHAPES = st.lists(st.integers(1, 4), max_size=5).map(tuple)
TENSORS = st.tuples(SHAPES, st.sampled_from(["f4", "f4", "f2", "i8", "?"])).map(
    lambda drawn: held(normal(1024)[: max(1, int(torch.Size(drawn[0]).numel()))].reshape(drawn[0]).astype(drawn[1]))
)
PLAIN = st.one_of(st.integers(-3, 4), st.sampled_from([None, True, 0.5, 1 << 70, float("nan"), "same", "", (), (1, 2)]))


@settings(max_examples=1500)
@given(st.data())
def test_no_arguments_make_a_formula_raise(data):
    spec = data.draw(st.sampled_from([spec for spec in CATALOGUE if spec.formulas]))
    kind = data.draw(st.sampled_from([*(f"Torch.{name}" for name in spec.names.split()), *spec.classes.split()]))
    names, usual = spec.signature.split(), data.draw(TENSORS)
    tensors = st.one_of(st.just(usual), TENSORS)
    arguments = {name: data.draw(st.one_of(tensors, PLAIN) if at else tensors) for at, name in enumerate(names)}
    result, arriving = (held(data.draw(tensors).read_all().astype("f4")) for _ in range(2))
    call = Call(kind, arguments, result, arriving=data.draw(st.sampled_from([None, arriving])))
    found = own_error(OpJob((0, 0), result, {None: call}, data.draw(st.sampled_from([None, call]))))
    assert found is None or found.local_rel_l2 >= 0
