import argparse
import json
import os
import pickle
import random
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import psutil
import pytest

from tensordrift.errors import InputError, UnreadableError
from tensordrift.formats.checkpoints.finding import find
from tensordrift.tensors.boxes import Chunks
from tensordrift.vocabulary import Side
from tests.checkpoints.writers import Box, sharded, write_flex, write_indexed, write_pdparams, write_safetensors
from tests.dumps import BF16, SAMPLES, call, dictionary, normal, plain, tensor, write_pt

A, B = normal(6, 40), normal(5, 3, seed=1)
WEIGHTS = {"a": A, "b": B}
# Written by Paddle 3.3.1 and PyTorch 2.13.
REAL = {
    "dcp": ("dcp_4rank_uneven/target", "dcp_4rank_uneven/golden.pt"),
    "flattened": ("paddle_flattened/target", "paddle_flattened/golden.pdparams"),
    "nested": ("paddle_nested_object/target.pdopt", "paddle_nested_object/golden.pt"),
}


def keys_of(path):
    return find(str(path), Side.TARGET).read().keys


@pytest.fixture
def real(tmp_path):
    """A copy of a real pair, to damage."""
    folder = shutil.copytree(SAMPLES / "checkpoints", tmp_path / "权重 files")
    return lambda name: [folder / path for path in REAL[name]]


@pytest.mark.parametrize(
    ("name", "equal", "planted"),
    [("dcp", 4, ["short_tail"]), ("flattened", 20, ["model.layers.0.up.weight.moment1_0"]), ("nested", 14, [])],
)
def test_what_the_frameworks_wrote_differs_only_where_it_was_changed(check, real, name, equal, planted):
    found = check(*real(name))
    assert (list(found.statuses.values()).count("identical"), list(found.faults)) == (equal, planted)
    assert {row["rank"] for row in found.rows.values()} == {0 if name == "nested" else None}


@pytest.mark.parametrize("name", ["dcp", "flattened"])
@pytest.mark.parametrize(("damage", "cause"), [(os.remove, "is missing"), (lambda f: os.truncate(f, 99), "cut short")])
@pytest.mark.parametrize("flags", [(), ("--keys-only",)])
def test_a_ranks_file_that_is_lost_or_cut_never_passes(check, real, name, damage, cause, flags):
    target, golden = real(name)[0], SAMPLES / "checkpoints" / REAL[name][0]
    damage(file := sorted(target.glob("*.distcp"))[1])
    found = check(target, golden, *flags)
    assert (found.code, file.name in found.text, cause in found.text) == (3, True, True)


def test_boxes_that_moved_under_their_metadata_are_not_misread(check, real):
    target, golden = real("dcp")[0], SAMPLES / "checkpoints" / REAL["dcp"][0]
    (target / "__1_0.distcp").write_bytes(bytes(64) + (target / "__1_0.distcp").read_bytes())
    found = check(target, golden)
    assert (found.code, "stale" in found.text) == (3, True)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_sharding_equals_any_other(check, tmp_path, axis):
    target = write_flex(tmp_path / "t", sharded(WEIGHTS, axis, ranks=4))  # uneven, and some boxes are empty
    assert check(target, write_flex(tmp_path / "g", sharded(WEIGHTS, 0, ranks=3))).code == 0
    assert check(target, write_indexed(tmp_path / "i", {"a": A}, {"b": B[::-1]})).faults.keys() == {"b"}


def test_a_box_that_no_rank_saved_is_named(check, tmp_path):
    ranks = sharded(WEIGHTS, ranks=3)
    del ranks[1]["a"]
    found = check(write_flex(tmp_path / "t", ranks), WEIGHTS)
    assert (found.code, found.statuses) == (3, {"a": "unreadable", "b": "identical"})
    assert "no piece holds [2:4, 0:40]" in found.text


@pytest.mark.parametrize("again", [sharded(WEIGHTS, axis=1), sharded({"a": A}), sharded(WEIGHTS | {"c": B})])
def test_metadata_left_from_an_earlier_save_is_stale(check, tmp_path, again):
    write_flex(tmp_path / "t", sharded(WEIGHTS))
    found = check(write_flex(tmp_path / "t", again), WEIGHTS)
    assert (found.code, "the metadata is stale" in found.text) == (3, True)


def test_the_highest_version_counts_and_an_unfinished_one_is_noted(check, tmp_path):
    for version in (9, 10, 11):
        folder = write_flex(tmp_path / "t", sharded({"a": A + (version - 10)}), version)
    (folder / "11.metadata").unlink()
    found = check(folder, {"a": A})
    assert (found.code, "Version 11 has data files but no metadata" in found.text) == (0, True)
    assert check(folder / "9.metadata", {"a": A}).code == 1


@pytest.mark.parametrize("side", list(Side))
@pytest.mark.parametrize(("drift", "faults"), [(0, {}), (1e-6, {"b": "replica_drift"})])
def test_a_replica_must_equal_its_primary(check, tmp_path, side, drift, faults):
    copy = B.copy()
    copy[4, 1] += drift
    folder = write_flex(tmp_path / "r", [{"b": Box(copy, (0, 0), B.shape, 1)}, {"b": Box(B, (0, 0), B.shape, 0)}])
    found = check(folder, {"b": B}) if side is Side.TARGET else check({"b": B}, folder)
    assert (found.faults, found.statuses) == (faults, {"b": "fault" if drift else "identical"})
    assert (f"the {side}'s replica 1 of b[0:5, 0:3] in 0_0.distcp" in found.text) == bool(drift)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_paddle_save_in_every_protocol_with_its_disguised_dtypes(check, tmp_path, protocol):
    arrays = {"wide": normal(700, 800), "half": A.astype(BF16), "eight": A.astype(ml_dtypes.float8_e4m3fn)}
    arrays |= {"codes": np.arange(-3, 3, dtype=np.int8), "lone": np.array(2.0), "none": A[:0], "columns": A.T}
    found = check(write_pdparams(tmp_path / "m.pdparams", arrays, protocol), arrays)
    assert found.statuses == dict.fromkeys(arrays, "identical")


def test_an_array_that_paddle_cut_is_joined(check, tmp_path):
    parts = {"a@@.0": A.ravel()[:99], "a@@.1": A.ravel()[99:]}
    saved = parts | {"UnpackBigParamInfor@@": {"a": {"OriginShape": A.shape, "slices": list(parts)}}}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(saved, 2))
    assert check(tmp_path / "m.pdparams", {"a": A}).statuses == {"a": "identical"}


@pytest.mark.parametrize(("writer", "code"), [("np", 0), ("pt", 1)])
def test_uint16_is_bfloat16_only_from_a_writer_that_lacks_it(check, tmp_path, writer, code):
    target = write_safetensors(tmp_path / "u.safetensors", {"a": A.astype(BF16).view(np.uint16)}, format=writer)
    assert check(target, {"a": A.astype(BF16)}).code == code


@pytest.mark.parametrize("suffix", ["pt", "pdparams"])
def test_foreign_objects_stay_inert_and_block_nothing(check, tmp_path, suffix):
    others = {"args": argparse.Namespace(lr=np.float64(0.1)), "loss": np.float32(2), "step": 7}
    hook, path = call("os.mkdir", plain(str(tmp_path / "made"))), tmp_path / f"m.{suffix}"
    items = {name: plain(value) for name, value in others.items()} | {"hook": hook}
    if suffix == "pt":
        write_pt(path, A, opcodes=dictionary(**items, model=dictionary(a=tensor(A))))
    else:
        path.write_bytes(b"\x80\x02" + dictionary(**items, model=plain({"a": A})) + b".")
    found = check(path, {"model.a": A})
    assert (found.code, found.statuses, (tmp_path / "made").exists()) == (0, {"model.a": "identical"}, False)
    assert "argparse.Namespace" in found.text


def test_tensors_hidden_in_an_object_do_not_go_unseen(check, tmp_path):
    (path := tmp_path / "m.pdparams").write_bytes(pickle.dumps({"a": A, "ema": argparse.Namespace(a=A)}))
    assert check(path, {"a": A}).statuses == {"a": "identical", "ema": "unreadable"}
    assert check(path, {"a": A}, aoa="ema -> _").code == 0


def test_eval_is_never_the_real_one(check, tmp_path):
    code = plain(f"__import__('os').mkdir({str(tmp_path / 'made')!r})")
    (path := tmp_path / "m.pdparams").write_bytes(b"\x80\x02" + dictionary(a=call("builtins.eval", code)) + b".")
    found = check(path, {"a": A})
    assert (found.code, "refused" in found.text, (tmp_path / "made").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        ({"a": "../i/model-1.safetensors"}, "is refused"),
        ({"a": "model-2.safetensors"}, "does not hold 'a'"),
        ({"a": "model-3.safetensors"}, "is missing"),
    ],
)
def test_an_index_that_misleads(check, tmp_path, places, cause):
    folder = write_indexed(tmp_path / "i", {"a": A}, {"b": B})
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places | {"b": "model-2.safetensors"}})
    )
    found = check(folder, WEIGHTS)
    assert (found.code, found.statuses["b"], cause in found.text) == (3, "identical", True)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"iter_0000010/x": b""}, "Try a folder inside it: iter_0000010"),
        ({"__0_0.distcp": b""}, "no .metadata"),
        ({"a.pt": b"", "b.pt": b""}, "Give one of: a.pt, b.pt"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"m.pt": b""}, "the file is empty"),
        ({"m.pdparams": pickle.dumps({"step": 1})}, "holds no tensors"),
        ({".metadata": pickle.dumps([1])}, "the metadata is damaged"),
        ({"model.safetensors.index.json": b"{}"}, "weight_map"),
    ],
)
def test_a_path_that_holds_no_checkpoint_gets_its_cause(check, tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "t" / name).write_bytes(content)
    found = check(tmp_path / "t", WEIGHTS)
    assert found.code == 2
    assert cause in found.text


def test_planning_leaves_the_values_in_their_files_and_reading_streams_them(tmp_path):
    folder = write_flex(tmp_path / "t", sharded({"w": np.ones((2048, 4096), np.float32)}, axis=1))
    keys_of(folder)  # imports are reads too
    before = psutil.Process().io_counters().read_chars
    view = keys_of(folder)["w"].view
    assert psutil.Process().io_counters().read_chars - before < 100_000
    tracemalloc.start()
    total = sum(int(view.read(box).sum()) for box, _ in Chunks.of(view.shape))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, peak < view.nbytes / 4) == (2048 * 4096, True)


@pytest.mark.parametrize(
    ("name", "side", "file"),
    [
        ("dcp", 0, ".metadata"),
        ("dcp", 0, "__0_0.distcp"),
        ("dcp", 1, ""),
        ("flattened", 0, "0.metadata"),
        ("flattened", 0, "1_0.distcp"),
        ("nested", 0, ""),
        ("nested", 1, ""),
    ],
)
def test_damage_anywhere_gives_values_or_a_message(real, name, side, file):
    path, dice = real(name)[side], random.Random(0)
    clean, messages = (path / file).read_bytes(), set()
    for _ in range(60):
        content, at = bytearray(clean), dice.randrange(len(clean))
        content[at : at + dice.choice([1, 1, 1, 9, len(clean)])] = [dice.randrange(256)]
        (path / file).write_bytes(content)
        try:
            for key in keys_of(path).values():
                if key.view is None:
                    raise UnreadableError(key.damage)
                assert key.view.read_all().shape == key.shape
        except InputError as error:
            messages.add(str(error))
    assert messages
    assert all(path.name in message for message in messages)
