"""Small files that would take all of a machine's memory or time, each beside a large one that must be read."""

import io
import os
import pickle
import pickletools
import re
import zipfile

import numpy as np
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from tensordrift import InputError, patterns
from tensordrift.files import MAX_TEXT, read_json
from tensordrift.formats import archives, folders, numpy_files, pickles, torch_save
from tensordrift.formats.atb import tensor_files
from tensordrift.formats.pickle_opcodes import has_sane_memo
from tensordrift.formats.records import MAX_OPS, Trace
from tensordrift.formats.sheets import read_sheets
from tensordrift.yaml_files import MAX_BYTES, read_yaml
from tests.dumps import forward, normal, plain, tensor, write_msprobe, write_pt, write_safetensors
from tests.sharding import write_cut

A = normal(2, 3)


@pytest.mark.parametrize(("read", "limit"), [(read_json, MAX_TEXT), (read_yaml, MAX_BYTES)])
def test_an_oversized_text_is_not_read(tmp_path, read, limit):
    (tmp_path / "x").touch()
    os.truncate(tmp_path / "x", limit + 1)
    with pytest.raises(InputError, match=f"may have {limit >> 20:,} MB"):
        read(tmp_path / "x")


@pytest.mark.parametrize("read", [read_json, read_yaml])
def test_nesting(tmp_path, read):
    (tmp_path / "x").write_text("[" * 60 + "]" * 60)
    assert read(tmp_path / "x")
    (tmp_path / "x").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(InputError, match=r"too deeply|64 levels|nesting depth"):
        read(tmp_path / "x")


@pytest.mark.parametrize("level", ["[*a{0}, *a{0}]", "{{<<: [*a{0}, *a{0}]}}"])
def test_aliases(tmp_path, level):
    lines = ["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {level.format(n)}" for n in range(60))]
    (tmp_path / "x").write_text("\n".join(lines[:10]))
    assert len(read_yaml(tmp_path / "x")) == 10
    (tmp_path / "x").write_text("\n".join(lines))
    with pytest.raises(InputError, match="aliases"):
        read_yaml(tmp_path / "x")


def test_ops():
    with pytest.raises(InputError, match="5,000,000 ops"):
        Trace(range(MAX_OPS + 1), ordered=True)


def test_a_pattern_of_many_stars_takes_no_time():
    assert not patterns.matches("*a" * 40 + "*b", "a" * 1000)
    assert patterns.matches("*a" * 40 + "*b", "a" * 1000 + "b")
    assert not patterns.whole_parts("*.".join(f"{{n{k}}}." for k in range(20)) + "b").search("a." * 200)
    with pytest.raises(InputError, match="too many ways"):
        patterns.matches("".join(f"{{n{k}}}" for k in range(20)), "a")


@given(st.lists(st.sampled_from(["*", "{m}", "{n}", "a", "b", "."]), max_size=4).map("*".join), st.data())
def test_a_pattern_matches_what_backtracking_would(pattern, data):
    pattern += data.draw(st.sampled_from(["", ".*", "*{n}.*b", "*{k}.a*"]))
    expression, some = re.sub(r"\*+", "(.*?)", pattern.replace(".", r"\.")), st.text("ab.", max_size=3)
    for word in "kmn":
        expression = expression.replace(f"{{{word}}}", f"(?P<{word}>[^./]+)", 1).replace(f"{{{word}}}", f"(?P={word})")
    name = re.sub(r"\*|\{.\}", lambda _: data.draw(some), pattern)
    try:
        found = patterns.whole_name(pattern).fullmatch(name)
    except InputError:
        assert pattern.count("{") > 1
    else:
        expected = re.fullmatch(expression, name)
        assert (found and found.groups()) == (expected and expected.groups())


def entries(tmp_path, opcodes):
    return list(torch_save.load(str(write_pt(tmp_path / "x.pt", A, opcodes=opcodes))).entries())


@pytest.mark.parametrize("put", [b"r\0\0\0\x02", b"p33554432\n", b"p +33554432\n"])
def test_a_memo_out_of_all_proportion(tmp_path, put):
    with pytest.raises(InputError, match="16 million"):
        entries(tmp_path, plain({"a": 1.5, "b": "r\x7f\x7f\x7f\x7f"}) + put)
    (tmp_path / "old.pt").write_bytes(pickle.dumps(torch_save.LEGACY_MAGIC, 2) + b"\x80\x02N" + put + b".")
    with pytest.raises(InputError, match="16 million"):
        torch_save.load(str(tmp_path / "old.pt"))


@pytest.mark.parametrize("protocol", range(6))
def test_the_look_at_a_memo_keeps_in_step_with_the_opcodes(protocol):
    value = [[b"rrrrr" * n, "rrrrr" * n, 114 << n, 1.5 * n, {n}, A] for n in range(0, 3000, 29)]
    content = pickle.dumps(value, protocol)
    assert has_sane_memo(io.BytesIO(content))
    for _, _, at in list(pickletools.genops(content))[::50]:
        assert not has_sane_memo(io.BytesIO(content[:at] + b"rrrrr" + content[at:]))


@pytest.mark.parametrize("opcode", [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.BYTEARRAY8, pickle.FRAME])
def test_a_length_past_the_end(tmp_path, opcode):
    with pytest.raises(InputError, match=r"cut short|damaged"):
        entries(tmp_path, opcode + (1 << 50).to_bytes(8, "little") + b"abc")


def test_shared_containers(tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_REPEATED", 20_000)
    row = [0.5] * 1000
    assert len(entries(tmp_path, plain([row] * 3))) == 3000
    for _ in range(60):
        row = [row] * 10
    with pytest.raises(InputError, match="repeats over"):
        entries(tmp_path, plain(row))


def test_an_expanded_view(tmp_path):
    [mask] = entries(tmp_path, tensor(A, shape=(1 << 30, 3), strides=(0, 1)))
    [endless] = entries(tmp_path, tensor(A, shape=(1 << 45, 3), strides=(0, 1)))
    assert mask.view
    assert "expanded too far" in endless.damage


def test_a_member_that_inflates_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_INFLATED", 1 << 20)
    write_pt(tmp_path / "x.pt", A, opcodes=b"N0" * (1 << 20), compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(InputError, match="inflates to over 1 MB"):
        torch_save.load(str(tmp_path / "x.pt"))
    write_pt(tmp_path / "x.pt", A, compression=zipfile.ZIP_BZIP2)
    with pytest.raises(InputError, match="not compressed by deflate"):
        torch_save.load(str(tmp_path / "x.pt"))


def test_a_workbook_that_inflates_past_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/worksheets/sheet1.xml", "")
        book.infolist()[0].file_size = MAX_TEXT + 1
    with pytest.raises(InputError, match="inflates"):
        read_sheets(str(tmp_path / "x.xlsx"), "NPU Name")


def test_a_workbook_with_a_cell_far_from_its_table(tmp_path):
    for name, far in (("near", "Z1000"), ("far", "XFD1048576")):
        with xlsxwriter.Workbook(tmp_path / f"{name}.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write("A1", "Name"), sheet.write(far, "x")
    assert len(read_sheets(str(tmp_path / "near.xlsx"), "Name")[0].rows) == 1
    with pytest.raises(InputError, match="as far as XFD1048576"):
        read_sheets(str(tmp_path / "far.xlsx"), "Name")


def test_compressed_members_keep_no_file_open_and_read_in_any_order(tmp_path):
    large = np.concatenate([normal(200_000), np.zeros(3_000_000, np.float32)])
    np.savez_compressed(tmp_path / "x.npz", large, *[normal(100)] * 50)
    before = len(os.listdir("/dev/fd"))
    view, *others = (entry.view for entry in numpy_files.npz_entries(str(tmp_path / "x.npz"), None))
    for part in (slice(10, 90_000), slice(150_000, 2_000_000), slice(5, 9), slice(199_990, len(large))):
        np.testing.assert_array_equal(view.read((part,)), large[part])
    assert len(os.listdir("/dev/fd")) <= before
    np.testing.assert_array_equal(others[-1].read_all(), normal(100))


def test_a_compressed_member_with_a_wrong_checksum(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("a.npy", "w") as member:
            np.save(member, normal(1000))
        archive.infolist()[0].CRC ^= 1
    [entry] = numpy_files.npz_entries(str(tmp_path / "x.npz"), None)
    with pytest.raises(InputError, match="checksum"):
        entry.view.read_all()


def test_folders_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_LINKS", 50)
    for name in "abcdefghijkl":
        (tmp_path / "linked" / name).mkdir(parents=True)
        for other in "abcdefghijkl":
            (tmp_path / "linked" / name / other).symlink_to(f"../{other}")
    (tmp_path / ("deep/" * 70)).mkdir(parents=True)
    for name in ("linked", "deep"):
        with pytest.raises(InputError, match="Give the dump's own folder"):
            list(folders.walk(str(tmp_path / name)))
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop" / "x").symlink_to("x")
    assert [folder.files for folder in folders.walk(str(tmp_path / "loop"))] == [("x",)]


def test_a_rank_far_beyond_the_others(tmp_path, compare):
    target, golden = write_cut(tmp_path / "t", {"a": (A, [])}, {"dp": 2}), write_cut(tmp_path / "g", {"a": (A, [])})
    near = (target / "step0/rank1").rename(target / "step0/rank7")
    assert compare(target, golden, shards="auto").verdict == "incomplete"
    near.rename(target / "step0/rank720719")
    with pytest.raises(InputError, match="only rank 0, 720719"):
        compare(target, golden, shards="auto")


def with_header(path, length):
    path.write_bytes(length.to_bytes(8, "little"))
    os.truncate(path, length + 16)


def npy_header(path, shape, padding=0):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode() + b" " * padding + b"\n"
    path.write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + bytes(4))


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize(
    ("name", "write", "limit"),
    [
        ("x.npy", lambda path: np.save(path, np.ones((1,) * 33)), "33 axes, and may have 32"),
        ("x.npy", lambda path: npy_header(path, (1 << 24, 1 << 24)), "under 2^48 elements"),
        ("x.npy", lambda path: npy_header(path, (1,), 10_000), "may have 10,000"),
        ("x.safetensors", lambda path: with_header(path, 100_000_001), "may have 100 MB"),
        ("x.safetensors", lambda path: write_safetensors(path, {"a": np.ones((1,) * 33, "f4")}), "may have 32"),
        ("x.safetensors", lambda path: path.write_bytes((9000).to_bytes(8, "little") + b"[" * 9000), "000 levels"),
        ("x.pt", lambda path: write_pt(path, A, opcodes=plain(nested(102))), "over 100 levels"),
        ("x.pt", lambda path: write_pt(path, A, opcodes=b"Nr\0\0\0\x02"), "limit of 16 million"),
        ("x.pt", lambda path: write_pt(path, A, opcodes=tensor(A, shape=(1 << 45,), strides=(0,))), "68,719,476,736"),
        ("Conv.conv.1.1.1600000000000000", lambda path: with_header(path, 17 << 20), "may have 16 MB"),
        ("dump.json", lambda path: write_msprobe(path.parent, {"a": forward([], np.ones((1,) * 33))}), "may have 32"),
    ],
)
def test_a_refusal_names_its_limit(tmp_path, cli, in_process, name, write, limit):
    write(tmp_path / name)
    output = cli("compare", tmp_path / name, tmp_path / name, *in_process)
    assert (output.code, limit in output.out, "damaged" in output.out.replace(str(tmp_path), "")) == (3, True, False)


def test_a_header_just_within_its_limit_is_read(tmp_path, compare):
    npy_header(path := tmp_path / "x.npy", (1,) * 32, 9800)
    assert compare(path, path).verdict == "pass"


def test_other_limits_are_named(tmp_path):
    (tmp_path / "x.bin").write_text("$Version=1.0\n" + "key=value\n" * 500)
    with pytest.raises(InputError, match="a header may have 4,096 bytes"):
        tensor_files.read_file(str(tmp_path / "x.bin"))
    (tmp_path / "x.csv").write_text("Name\n" + "a" * (17 << 20))
    with pytest.raises(InputError, match="a cell may have 16 MB"):
        read_sheets(str(tmp_path / "x.csv"), "Name")
    with pytest.raises(InputError, match="over 4,096 characters"):
        patterns.matches("*" + "a" * 5000, "a")
