"""Writes dumps.tar.xz: dumps from our own writer, and what msprobe makes of them.

Run `python -m tests.samples.atb.make PATH/TO/msprobe` in the repository's root.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.dumps import BF16
from tests.formats.atb_dumps import model, write_round

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for task in "tensor", "statistics":
            folder = Path(scratch, task)
            target = write_round(folder / "target", model(BF16, wrong=2), task=task, process="0_77")
            golden = write_round(folder / "golden", model(np.float32), task=task)
            subprocess.run(
                [sys.argv[1], "compare", "-m", "atb", "-tp", target, "-gp", golden, "-o", folder], check=True
            )
        shutil.make_archive(Path(__file__).with_name("dumps"), "xztar", scratch, owner="root", group="root")
