"""How the store beside it was written: `python tests/samples/store-v1-nights/make.py /srv/dumps`, from the root.

It stands for the stores of the second release, which added tables and files to format 1. Never write it again.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, ".")
from tensordrift.cli.main import run
from tests.dumps import normal, write_npy
from tests.nightly.sites import SECOND, write_model
from tests.sharding import write_mlps

HERE, WORK = Path(__file__).resolve().parent, Path(sys.argv[1])
SETTINGS = {"resources": {"workers": 0}}
QUICK = "--direct --config settings.yaml"


def command(code, line):
    assert run([*line.split(), "--store", "store"]) == code


def night(code, commit, scale=None, script='cp -r source/. "$TENSORDRIFT_DUMP"; echo copied'):
    shutil.rmtree("source", ignore_errors=True)
    write_model(WORK / "source", scale)
    job = {"name": "gpt", "command": script, "target": "nights/*", "golden": "golden", "settings": SETTINGS}
    Path("suite.yaml").write_text(json.dumps({"jobs": [job | {"labels": {"commit": commit * 40}}]}))
    command(code, "nightly suite.yaml --direct")


WORK.mkdir(parents=True)
os.chdir(WORK)
os.environ["LOGNAME"] = "someone"
Path("settings.yaml").write_text(json.dumps(SETTINGS))

write_model(WORK / "golden")
night(0, "a")
night(1, "b", {SECOND: 1.5})
command(0, "baseline accept gpt --why intended")
night(2, "c", script="echo out of memory; false")

shutil.copytree(HERE.with_name("capture-v2"), "captures")
command(1, f"compare captures/faulty captures/golden --name training --label device=cpu {QUICK}")

write_mlps(WORK / "tp2", {"tp": 2}, layers=1)
write_mlps(WORK / "tp1", layers=1)
command(0, f"compare tp2 tp1 --shards auto --name sharded {QUICK}")

logits = 3 * normal(2, 6, 50)
write_npy(WORK / "logits", {"logits": logits})
write_npy(WORK / "wrong", {"logits": np.where(np.arange(6)[:, None] == 4, -logits, logits)})
command(1, f"compare wrong logits --name logits {QUICK}")

for folder in ("runs", "baselines", "missed", "jobs", "reports/logs"):
    shutil.copytree(WORK / "store" / folder, HERE / folder)
shutil.rmtree(WORK)
