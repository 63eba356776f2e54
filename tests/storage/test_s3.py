"""Objects in S3: listing, reading and writing them, and what is said when that fails."""

import os
import sys
from pathlib import Path

import pytest

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.paths import absolute, location
from tensordrift.stamps import stamp
from tensordrift.storage import s3 as objects
from tensordrift.storage.clients import client


def test_an_object_is_written_read_and_deleted(s3):
    url = f"{s3.url}/a b/中文 [1]#%41?.bin"
    objects.put(url, b"0123456789")
    assert s3.keys() == ["a b/中文 [1]#%41?.bin"]
    assert (objects.read(url), bytes(objects.read_range(url, 2, 3))) == (b"0123456789", b"234")
    with pytest.raises(FileExistsError):
        objects.put(url, b"", overwrite=False)
    objects.delete(f"{s3.url}/a b", ["中文 [1]#%41?.bin", "never there"])
    with pytest.raises(FileNotFoundError):
        objects.read(url)


def test_an_object_that_is_replaced_within_a_second_has_a_new_stamp(s3):
    before = stamp(url := s3.put("a", b"12"))
    s3.put("a", b"34")
    assert stamp(url).etag != before.etag
    with pytest.raises(OSError, match="replaced"):
        objects.read_range(url, 0, 1, before.etag)


def test_a_listing_of_over_a_thousand_keys_is_whole(s3):
    names = [f"{number:04}" for number in range(1100)]
    for name in ["", *names, "sub/x"]:
        s3.put(f"dump/{name}")
    s3.put("dump2/other")
    assert sorted(storage.names(f"{s3.url}/dump")) == [*names, "sub"]
    assert list(objects.below(f"{s3.url}/dump", after="0049")) == [*names[50:], "sub/x"]


@pytest.mark.parametrize("where", ["local", "s3"])
def test_only_a_star_is_special_in_a_pattern(s3, tmp_path, where):
    for name in ("n[1]/run-1/dump/x", "n[1]/run-2/log", "n[1]/.run-3/dump/x", "n1/run-4/dump/x"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    root = s3.upload(tmp_path, "root") if where == "s3" else str(tmp_path)
    assert storage.glob(f"{root}/n[1]/*/dump") == [f"{root}/n[1]/run-1/dump"]
    assert storage.glob(f"{root}/n[1]/r*-*") == [f"{root}/n[1]/run-1", f"{root}/n[1]/run-2"]
    assert storage.glob(f"{root}/none/*") == []


@pytest.mark.parametrize("status", [500, 503])
def test_errors_and_throttling_are_tried_again_and_never_taken_for_absence(s3, status):
    url = s3.put("a", b"1")
    s3.fail(status, times=2)
    assert objects.read(url) == b"1"
    s3.fail(status)
    with pytest.raises(OSError, match=f"S3 answers {status}"):
        storage.exists(url)


def test_a_missing_bucket_and_a_denial_are_named(s3):
    with pytest.raises(InputError, match="bucket of s3://no-such/a does not exist"):
        storage.exists("s3://no-such/a")
    s3.fail(403)
    with pytest.raises(PermissionError, match="AccessDenied"):
        storage.names(s3.url)


def test_a_profile_gives_the_keys_and_the_endpoint(s3, tmp_path, monkeypatch):
    url, endpoint = s3.put("a", b"1"), os.environ["AWS_ENDPOINT_URL"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"no credentials.*AWS_PROFILE"):
        objects.read(url)
    monkeypatch.setenv("AWS_PROFILE", "team")
    with pytest.raises(InputError, match=r"profile \(team\) could not be found"):
        objects.read(url)
    config = f"[profile team]\naws_access_key_id = theirs\naws_secret_access_key = x\nendpoint_url = {endpoint}"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert client(s3.name).config["endpoint"] == endpoint  # before any request, which must not leave this machine
    assert (objects.read(url), s3.requests[-1].signed_by) == (b"1", "theirs")


def test_a_missing_extra_is_named(s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match=r"pip install '\.\[s3\]'"):
        storage.exists(s3.url)


def test_a_url_is_never_taken_for_a_local_path():
    assert location(Path("s3://b/k/")) == location("S3://b//x/../k") == "s3://b/k"
    for url in ("gs://b/k", Path("https://host/k"), "file:///tmp", "s3://", "s3:///k"):
        with pytest.raises(InputError, match="Give a local path, or a URL such as s3://"):
            location(url)
    with pytest.raises(InputError, match="Cannot use the URL s3://b/k here"):
        absolute(Path("s3://b/k"))
