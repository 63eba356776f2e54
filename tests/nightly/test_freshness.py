"""A night must not pass on the tensors of an earlier one."""

import os
import shutil

import numpy as np
import pytest

import tensordrift
from tests.dumps import forward, normal, write_msprobe, write_npy
from tests.nightly.sites import write_model

ARRAYS = {"layers.0.mlp": normal(8, 64), "layers.1.mlp": normal(8, 64, seed=1)}


def recorded(folder):
    with tensordrift.record(folder) as run:
        for name, array in ARRAYS.items():
            run.add(name, array)


def statistics(folder):
    write_msprobe(folder, {"Functional.linear.0.forward": forward([normal(8, 64)], normal(8, 64))}, mode="statistics")


@pytest.mark.parametrize("write", [write_model, statistics, recorded, lambda folder: write_npy(folder, ARRAYS)])
@pytest.mark.parametrize("done", ["DONE", None])
def test_a_marker_or_a_log_does_not_make_a_dump_new(site, write, done):
    site.configure(site.job(target="latest", golden="trusted", done=done))
    latest = site.folder / "latest"

    def night():
        for name in ("DONE", "train.log"):
            (latest / name).write_text("finished")
        return site.outcome()

    write(site.folder / "trusted")
    write(latest)
    first, stale = night(), night()
    assert (first["code"], stale["outcome"], first["run_id"] in stale["message"]) == (0, "no new dump", True)
    assert site.outcome("--again")["code"] == 0
    shutil.rmtree(latest)
    write(latest)
    assert night()["code"] == 0, "the same values, written anew"


def test_a_copy_of_an_older_nights_dump_is_not_new(site):
    good = site.dump()
    assert [site.outcome()["code"], site.night({"Functional.linear.1.forward": 2})["code"]] == [0, 1]
    (shutil.copytree(good, site.folder / "dumps/copy") / "DONE").touch()
    assert site.outcome()["outcome"] == "no new dump"


def test_a_command_that_copies_a_capture_from_a_cache_is_an_error(site):
    for name in ("cached", "trusted"):
        recorded(site.folder / name)
    site.configure(site.job(command='cp -r cached/. "$TENSORDRIFT_DUMP"', golden="trusted", done=None))
    first, second = site.outcome(), site.outcome()
    assert (first["code"], second["outcome"], "not been written again" in second["message"]) == (0, "error", True)


def test_results_that_were_not_overwritten_keep_a_night_from_passing(site):
    given = {"input_embeds": normal(4, 4), "layers.0.mlp.weight": normal(4, 4)}
    site.configure(site.job(target="latest", golden="trusted", done=None))
    for name in ("trusted", "latest"):
        write_npy(site.folder / name, ARRAYS | given)
    assert site.outcome()["code"] == 0
    write_npy(site.folder / "latest", ARRAYS)
    assert site.outcome()["code"] == 0, "inputs and weights may stay"
    for _ in range(2):
        write_npy(site.folder / "latest", {"layers.0.mlp": ARRAYS["layers.0.mlp"]})
        output = site.run()
        assert (output.code, "layers.1.mlp.npy" in output.out) == (3, True)


def test_dumps_whose_times_are_blank_are_still_told_apart(site):
    for _ in range(2):
        folder = site.dump(finished=False)
        for file in folder.rglob("*"):
            os.utime(file, (0, 0))
        site.finish(folder)
        assert site.outcome()["code"] == 0


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_packing_the_same_files_again_makes_no_new_dump(site, kind):
    site.configure(site.job(target="packed/*", done=None))

    def night(folder, name):
        shutil.make_archive(site.folder / "packed" / name, kind, folder.parent, folder.name)
        return site.outcome()["outcome"]

    monday = site.dump()
    assert [night(monday, "monday"), night(monday.rename(monday.with_name("b")), "tuesday")] == ["pass", "no new dump"]
    for file in (wednesday := site.dump()).rglob("*"):
        os.utime(file, (file.stat().st_mtime + 86400,) * 2)
    assert night(wednesday, "wednesday") == "pass"


def test_a_dump_of_one_file_is_not_new_under_another_name(site):
    site.configure(site.job(target="*.npz", golden="trusted.npz", done="../{name}.ok"))
    for name in ("trusted", "monday"):
        np.savez(site.folder / name, **ARRAYS)
    (site.folder / "monday.npz.ok").touch()
    assert site.outcome()["code"] == 0
    (site.folder / "monday.npz").rename(site.folder / "tuesday.npz")
    (site.folder / "tuesday.npz.ok").touch()
    assert site.outcome()["outcome"] == "no new dump"
