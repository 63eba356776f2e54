import os
import shutil

import numpy as np
import pytest

from tests.conftest import IN_PROCESS
from tests.dumps import normal
from tests.nightly.sites import SECOND, write_model

BAD = {SECOND: 2}


@pytest.fixture
def accepted(site, cli):
    """The dump of a failed night, which has been accepted."""
    folder = site.dump(BAD)
    assert cli("baseline", "accept", site.outcome()["run_id"], "--why", "it's meant").code == 0
    return folder


def overwrite_unnoticed(folder):
    """With the same size and modification time."""
    path = folder / "dump_tensor_data" / f"{SECOND}.output.0.pt"
    before = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "has vanished"),
        (lambda folder: (folder / "dump.json").unlink(), "has lost dump.json"),
        (lambda folder: (folder / "more.npy").touch(), "has gained more.npy"),
        (overwrite_unnoticed, "has changed in"),
    ],
)
def test_a_baseline_that_changed_is_an_error(site, accepted, damage, message):
    damage(accepted)
    night = site.night(BAD)
    assert (night["code"], message in night["message"]) == (2, True), night


def test_a_baseline_may_be_restored_from_a_copy(site, accepted, tmp_path):
    shutil.copytree(shutil.move(accepted, tmp_path / "backup"), accepted, copy_function=shutil.copy)
    assert site.outcome()["outcome"] == "no new dump", "a baseline is never its own target"
    assert site.night(BAD)["code"] == 0


def test_revoking_goes_back_and_every_decision_is_kept(site, accepted, cli):
    assert cli("baseline", "revoke", "gpt", "--why", "a mistake").code == 0
    assert site.night(BAD)["code"] == 1
    assert cli("baseline", "revoke", "gpt", "--why", "twice").code == 2
    decisions = cli("baseline", "list", "--json").json
    assert [(row["why"], row["path"]) for row in decisions] == [("a mistake", None), ("it's meant", str(accepted))]


def test_a_new_golden_in_the_suite_sets_the_baseline_aside(site, accepted):
    write_model(site.folder / "golden2")
    site.configure(site.job(golden="golden2"))
    night = site.night(BAD)
    assert (night["code"], night["change"]) == (1, "new")


def test_only_a_whole_and_unchanged_night_is_accepted(site, cli, compare):
    def refusal(run, why="why"):
        output = cli("baseline", "accept", run, "--why", why)
        assert output.code == 2
        return output.err

    folder = site.dump()
    night = site.outcome()["run_id"]
    assert "not a night" in refusal(compare(folder, folder).run_id)
    assert "--why is empty" in refusal(night, " ")
    (folder / "construct.json").write_text("{ }")
    assert "has changed" in refusal(night)
    (site.dump() / "dump_tensor_data" / f"{SECOND}.output.0.pt").unlink()
    assert "not complete" in refusal(site.outcome()["run_id"])


def test_what_bridged_target_and_golden_is_dropped_against_a_baseline(site, cli):
    def write(folder, name, array):
        (site.folder / folder).mkdir(parents=True)
        array.tofile(site.folder / folder / f"{name}.bin")

    values = normal(256)
    write("trusted", "theirs", values)
    (site.folder / "names.yaml").write_text("rename: [{target: ours, golden: theirs}]")
    raw_files = [{"side": "target", "dtype": "float16"}, {"side": "golden", "dtype": "float32"}]
    settings = IN_PROCESS | {"raw_files": raw_files}
    site.configure(site.job(target="raw/*", done=None, golden="trusted", mapping="names.yaml", settings=settings))
    write("raw/1", "ours", values.astype(np.float16))
    assert site.outcome()["code"] == 0
    assert cli("baseline", "accept", "gpt", "--why", "like against like").code == 0
    write("raw/2", "ours", values.astype(np.float16))
    assert site.outcome()["counts"] == {"identical": 1}
