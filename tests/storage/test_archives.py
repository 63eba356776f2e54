"""Dumps in tar and ZIP archives."""

import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

import tensordrift
from tensordrift.errors import InputError
from tensordrift.store import listings
from tests.conftest import IN_PROCESS
from tests.dumps import normal, rows_of, write_npy, write_pt

ARRAYS = {name: normal(300, seed=seed) for seed, name in enumerate(["a", "b", "层 c"])}
each_kind = pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])


@pytest.fixture
def golden(tmp_path):
    return write_npy(tmp_path / "golden", ARRAYS)


def write_tar(path, *members):
    """Each member is a name with its bytes, or with the kind of a link and where it leads."""
    with tarfile.open(path, "w") as tar:
        for name, *content in members:
            member = tarfile.TarInfo(name)
            if len(content) == 2:
                member.type, member.linkname = content
            else:
                member.size = len(content[0])
            tar.addfile(member, io.BytesIO(content[0]))
    return path


@each_kind
@pytest.mark.parametrize("packed", [".", "dump", "runs/dump"])
def test_an_archive_stands_for_the_folder_that_was_packed(kind, packed, tmp_path, golden, compare, store, sql):
    write_npy(tmp_path / "in" / packed, ARRAYS | {"b": ARRAYS["b"] * 2})
    archive = shutil.make_archive(tmp_path / "night 1", kind, tmp_path / "in", packed)
    result = compare(archive, golden)
    assert (result.counts, result.first_fault.tensor) == ({"identical": 2, "fault": 1}, "b")
    assert not list(store.glob("staging/*/*"))


def test_both_sides_may_be_folders_of_one_archive_and_rows_name_it(tmp_path, golden, compare, sql, s3):
    os.truncate(shutil.copytree(golden, tmp_path / "in/target") / "a.npy", 200)
    shutil.copytree(golden, tmp_path / "in/golden")
    archive = s3.upload(shutil.make_archive(tmp_path / "both", "gztar", tmp_path / "in"), "both.TGZ")
    result = compare(f"{archive}/target", f"{archive}/golden")
    assert result.verdict == "incomplete"
    assert rows_of(result)["a"].reason.startswith(f"{archive}/target/a.npy: the file is cut short")
    assert sql("SELECT target FROM runs") == [{"target": f"{archive}/target"}]
    assert list(listings.listing(f"{archive}/target")) == ["both.TGZ"]
    with pytest.raises(InputError, match=r"both\.TGZ/other does not exist"):
        compare(f"{archive}/other", golden)


def test_an_archive_of_only_the_first_step_lacks_the_others(tmp_path, compare):
    for step in ("step0", "step1"):
        write_npy(tmp_path / "golden" / step, ARRAYS)
    archive = shutil.make_archive(tmp_path / "dump", "tar", tmp_path / "golden", "step0")
    assert compare(archive, tmp_path / "golden").verdict == "incomplete"


@each_kind
def test_a_cut_archive_is_refused_wherever_it_is_cut(kind, tmp_path, golden, compare):
    archive = Path(shutil.make_archive(tmp_path / "dump", kind, golden))
    content = archive.read_bytes()
    end = -(-len(content.rstrip(b"\0")) // 512) * 512 if kind == "tar" else len(content) - 1
    for size in (*range(0, end, 512), 100, end):  # also between two members of a tar
        archive.write_bytes(content[:size])
        with pytest.raises(InputError, match=f"The archive {archive} is cut short or damaged"):
            compare(archive, golden)


@each_kind
def test_a_damaged_archive_is_refused(kind, tmp_path, golden, compare):
    archive = Path(shutil.make_archive(tmp_path / "dump", kind, golden))
    content = bytearray(archive.read_bytes())
    at = content.rindex(b"b.npy") if kind == "tar" else len(content) // 2  # a tar has checksums only of its headers
    content[at] ^= 1
    archive.write_bytes(content)
    with pytest.raises(InputError, match="cut short or damaged"):
        compare(archive, golden)


def test_no_member_is_written_and_no_link_leads_out(tmp_path, golden, compare):
    content, outside = (golden / "a.npy").read_bytes(), tmp_path / "outside"
    outside.mkdir()
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("../../../outside/a.npy", content)
    for path in (tmp_path / "up.zip", write_tar(tmp_path / "up.tar", ("../../../outside/a.npy", content))):
        with pytest.raises(InputError, match=r"has \.\. in its name"):
            compare(path, golden)
    links = write_tar(
        tmp_path / "links.tar",
        (f"{outside}/absolute.npy", content),
        ("door", tarfile.SYMTYPE, str(outside)),
        ("door/through.npy", content),
        ("a.npy", tarfile.LNKTYPE, "door/through.npy"),
        ("b.npy", tarfile.SYMTYPE, str(golden / "b.npy")),
        ("层 c.npy", tarfile.SYMTYPE, "层 c.npy"),
    )
    rows = rows_of(compare(links, golden))
    assert [rows[name].status for name in ARRAYS] == ["identical", "unreadable", "unreadable"]
    assert not list(outside.iterdir())


@pytest.mark.parametrize("name", ["best.pth.tar", "weights.zip"])
def test_a_file_of_torch_save_is_no_archive_whatever_its_name(name, tmp_path):
    write_pt(tmp_path / name, ARRAYS["a"])
    assert tensordrift.checkpoint(tmp_path / name, tmp_path / name, config=IN_PROCESS)
