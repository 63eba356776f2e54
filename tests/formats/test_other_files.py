"""Files beside loose tensors, checksums, and what NumPy pickles."""

import pickle
import zipfile

import numpy as np
import pytest

from tests.dumps import normal, rows_of, write_npy, write_pt

A, B = normal(8, 16), normal(4, 4, seed=1)


@pytest.fixture
def sides(tmp_path):
    return [write_npy(tmp_path / side, {"a": A}) for side in ("target", "golden")]


def test_logs_settings_and_markers_are_named_and_do_no_harm(sides, cli, in_process):
    for number, side in enumerate(sides):
        texts = {
            "README.txt": f"Run {number}\n",
            "train.log": f"{number} 2.5\n" * 1000,
            "output.txt": f"step {number}\nloss 2.5\n",
            "metrics.csv": f"step,seconds\n1,{number}.5\n2,1.5\n",
            "config.json": f'{{"lr": {number}.5}}',
            "elapsed_ms.txt": f"{number}.5\n",
            "latest_checkpointed_iteration.txt": f"{number}",
            "a.txt": f"8 16 {number}\n",
            "_SUCCESS": "",
        }
        for name, text in texts.items():
            (side / name).write_text(text)
        for name in "model.onnx", "events.out.tfevents.1.host", "args.pkl":
            (side / name).write_bytes(normal(1000, seed=number).tobytes())
    output = cli("compare", *sides, *in_process)
    assert (output.code, "1 identical\n" in output.out) == (0, True)
    assert "files of the target were not read as tensors: README.txt, _SUCCESS" in output.out


WRITERS = {
    "b.raw": lambda path, array: array.tofile(path),
    "time_embed": lambda path, array: array.tofile(path),
    "b.pkl": lambda path, array: path.write_bytes(pickle.dumps(array)),
    "b.dat": np.savetxt,
    "b.json": lambda path, array: path.write_text(str(array.tolist())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_unread_tensors_of_both_sides_make_a_run_incomplete(sides, tmp_path, compare, name):
    WRITERS[name](sides[0] / name, B)
    assert compare(*sides).verdict == "pass"
    WRITERS[name](sides[1] / name, -B)
    result = compare(*sides)
    assert (result.verdict, name in result.problems[0]) == ("incomplete", True)
    (mapping := tmp_path / "m.yaml").write_text("ignore: [b, time_embed]")
    assert compare(*sides, mapping=mapping).verdict == "pass"


def test_an_unread_file_does_not_excuse_its_partner(sides, compare):
    B.tofile(sides[0] / "b.raw")
    assert compare(sides[0], write_npy(sides[1], {"b": B})).verdict == "incomplete"
    for dtype, verdict in ("float32", "pass"), ("int32", "fail"):
        assert compare(*sides, {"raw_files": [{"match": "*.raw", "dtype": dtype}]}).verdict == verdict


def test_unread_files_may_not_outweigh_the_rest(sides, compare):
    (sides[1] / "layers.h5").write_bytes(normal(1000).tobytes())
    assert "outweigh" in compare(*sides).problems[0]


def flip(path, content):
    """Changes a last bit, which no limit would notice."""
    whole = bytearray(path.read_bytes())
    whole[whole.index(content)] ^= 1
    path.write_bytes(whole)


@pytest.mark.parametrize("shape", [(8, 16), (3, 400_000)])
@pytest.mark.parametrize("name", ["x.npz", "fortran.npz", "x.pt"])
def test_a_stored_member_is_held_against_its_checksum(tmp_path, compare, shape, name):
    array, path = normal(*shape), tmp_path / name
    stored = np.asfortranarray(array) if name == "fortran.npz" else array
    write_pt(path, array) if name == "x.pt" else np.savez(path, x=stored)
    np.save(tmp_path / "x.npy", array)
    assert compare(path, tmp_path / "x.npy").counts == {"identical": 1}
    flip(path, stored.ravel("K")[20:24].tobytes())
    assert "checksum is wrong" in compare(path, tmp_path / "x.npy").problems[0]


def test_a_file_saved_without_checksums_is_read(tmp_path, compare):
    torch = pytest.importorskip("torch")
    from torch.utils.serialization import config

    with config.patch({"save.compute_crc32": False}):
        torch.save(torch.from_numpy(A), tmp_path / "a.pt")
    assert not any(member.CRC for member in zipfile.ZipFile(tmp_path / "a.pt").infolist())
    assert compare(tmp_path / "a.pt", write_npy(tmp_path, {"a": A}) / "a.npy").counts == {"identical": 1}


SAVERS = {
    "run.npy": np.save,
    "run.npz": lambda path, held: np.savez(path, **held),
    "run.NPZ": lambda path, held: np.savez_compressed(path.open("wb"), **held),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(("scale", "op"), [(1, None), (2, "run/layers.mlp.1")])
def test_a_dict_that_numpy_pickled(tmp_path, compare, name, scale, op):
    ragged = np.empty(2, object)
    ragged[:] = A, B * scale
    (target := tmp_path / "t").mkdir()
    SAVERS[name](target / name, {"layers": {"attn": A.T, "mlp": ragged}, "loss": np.float32(2.5)})
    arrays = {"layers.attn": A.T, "layers.mlp.0": A, "layers.mlp.1": B, "loss": np.float32(2.5)}
    result = compare(target, write_npy(tmp_path / "g/run", arrays).parent)
    assert (result.first_fault and result.first_fault.op, result.counts["identical"]) == (op, 3 if op else 4)


def test_a_pickled_dict_runs_no_code_and_shows_a_cut(tmp_path, compare):
    class Touching:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.save(path := tmp_path / "x.npy", {"a": A, "other": Touching()})
    assert (rows_of(compare(path, path))["other"].status, (tmp_path / "ran").exists()) == ("skipped", False)
    path.write_bytes(path.read_bytes()[:500])
    assert "cut short" in compare(path, path).problems[0]


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_float4_is_read_as_its_values(tmp_path, compare, name):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    pairs = torch.tensor([[0x10, 0x32, 0x54, 0x76], [0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8).repeat(8, 1)
    (torch.save if name == "x.pt" else save_file)({"x": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / name)
    values = np.tile(np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]), (8, 1)).astype(np.float32)
    for golden, verdict in (values, "identical"), (values * 1.1, "ok"), (values[:, ::-1], "fault"):
        assert compare(tmp_path / name, write_npy(tmp_path, {"x": golden}) / "x.npy").counts == {verdict: 1}
