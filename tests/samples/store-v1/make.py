"""How the store beside it was written: `python tests/samples/store-v1/make.py /srv/dumps`, from the repository's root.

It stands for the stores that users have. Never write it again; a new format gets a new folder.
"""

import getpass
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, ".")
from tensordrift.cli.main import run
from tests.ascend.networks import compiled, framework
from tests.dumps import normal, write_safetensors
from tests.nightly.sites import SECOND, write_model
from tests.sharding import write_mlps

HERE, WORK = Path(__file__).resolve().parent, Path(sys.argv[1])
SETTINGS = {"resources": {"workers": 0}}


def command(code, line):
    assert run([*line.split(), "--store", "store"]) == code


def night(code, name, scale):
    (write_model(WORK / "nights" / name, scale) / "DONE").touch()
    command(code, "nightly suite.yaml --direct")


WORK.mkdir(parents=True)
os.chdir(WORK)
os.environ["LOGNAME"] = "someone"
assert getpass.getuser() == "someone"
Path("settings.yaml").write_text(json.dumps(SETTINGS))

write_model(WORK / "golden")
write_model(WORK / "target", {SECOND: 1.5})
command(1, "compare target golden --name scaled --direct --config settings.yaml")

q, k = normal(8, 8), normal(8, 8, seed=1)
write_safetensors(WORK / "target.safetensors", {"q": q, "k": k})
write_safetensors(WORK / "golden.safetensors", {"qk": np.concatenate([q, k])})
Path("fuse.aoa").write_text("q, k -> qk, axis=0\n")
command(0, "checkpoint target.safetensors golden.safetensors --aoa fuse.aoa --name fused --direct")

job = {"name": "gpt", "target": "nights/*", "done": "DONE", "golden": "golden", "settings": SETTINGS}
Path("suite.yaml").write_text(json.dumps({"jobs": [job]}))
night(1, "1", {SECOND: 1.5})
command(0, "baseline accept gpt --why intended")
night(0, "2", {SECOND: 1.5})

compiled(WORK / "device", gain=1.05).rules()
framework(WORK / "framework")
command(1, "compare device framework --fusion-rules device.json --name graph --direct --config settings.yaml")

write_mlps(WORK / "tp2", {"tp": 2}, layers=1)
write_mlps(WORK / "tp1", layers=1)
command(0, "compare tp2 tp1 --shards auto --name sharded --direct --config settings.yaml")

for folder in ("runs", "baselines"):
    shutil.copytree(WORK / "store" / folder, HERE / folder)
shutil.rmtree(WORK)
