"""Time pairing by samples: `python -m benchmarks.decoding`. SmolLM2-135M decodes 8 sequences, against one pass."""

import os
import subprocess
import tempfile
from functools import partial

from benchmarks import timing
from benchmarks.peer import peer_python
from benchmarks.timing import DATA, ROOT, TENSORDRIFT, time_command

TOKENS = 128, 512


def main() -> None:
    timing.compile_bytecode()
    for tokens in TOKENS:
        if not (pair := DATA / f"decoding{tokens}").exists():
            make = [peer_python(), "-m", "benchmarks.make_decoding", pair, str(tokens)]
            subprocess.run(make, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": "src"})
        with tempfile.TemporaryDirectory() as store:
            command = [*TENSORDRIFT, "compare", pair / "target", pair / "golden", "--direct", "--store", store]
            contenders = {
                "compare": partial(time_command, command),
                "--no-recompute": partial(time_command, [*command, "--no-recompute"]),
                "only reading": partial(timing.read_files, pair),
            }
            print(f"\n{tokens} tokens, {sum(each.stat().st_size for each in pair.rglob('*.*')) / 1e9:.1f} GB")
            timing.print_table(timing.side_by_side(contenders, [pair]))


if __name__ == "__main__":
    main()
