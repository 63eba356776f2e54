"""Time `tensordrift checkpoint` on a large pair and on one of many keys: `python -m benchmarks.checkpoints`.

In both, the target is a Paddle checkpoint of two ranks with its weights as [in, out], and the golden is safetensors.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks import timing
from benchmarks.timing import DATA, TENSORDRIFT, time_command
from tests.checkpoints.writers import sharded, write_flex, write_indexed

EXPERTS = 250
AOA = {
    "large": "layers.$LAYER_ID.weight^T -> layers.$LAYER_ID.weight\n",
    "many": "layers.$LAYER_ID.experts.$EXPERT_ID.weight^T -> layers.$LAYER_ID.experts.$EXPERT_ID.weight\n",
}


def weights(pair: str) -> dict[str, np.ndarray]:
    """Overlapping windows of one random run, so that all differ and take no memory of their own."""
    if pair == "large":  # 4 GiB a side; the embedding alone is 1 GiB
        shapes = {"embedding": (131072, 4096)} | {f"layers.{n}.weight": (4096, 4096 * 4) for n in range(24)}
    else:
        shapes = {f"layers.{n // EXPERTS}.experts.{n % EXPERTS}.weight": (16, 32) for n in range(100_000)}
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(ml_dtypes.bfloat16)
    run = np.resize(noise, max(rows * columns for rows, columns in shapes.values()) + len(shapes))
    return {name: run[at : at + r * c].reshape(r, c) for at, (name, (r, c)) in enumerate(shapes.items())}


def write(folder: Path, pair: str) -> None:
    golden = weights(pair)
    names = list(golden)
    write_indexed(folder / "golden", *({name: golden[name] for name in names[part::4]} for part in range(4)))
    turned = {name: np.ascontiguousarray(a.T) if name.endswith("weight") else a for name, a in golden.items()}
    # Large tensors are cut in two, as in tensor parallelism; experts are dealt out whole.
    ranks = [sharded(dict(list(turned.items())[rank::2]), ranks=1)[0] for rank in range(2)]
    write_flex(folder / "target", sharded(turned) if pair == "large" else ranks)
    (folder / "mapping.aoa").write_text(AOA[pair])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", choices=list(AOA), action="append")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    timing.compile_bytecode()
    for pair in arguments.pair or AOA:
        folder = DATA / "checkpoints" / pair
        if not (folder / "mapping.aoa").exists():
            write(folder, pair)
        with tempfile.TemporaryDirectory() as scratch:
            target, golden = folder / "target", folder / "golden"
            ours = [*TENSORDRIFT, "checkpoint", "--store", Path(scratch, "store")]
            mapped, same = [*ours, target, golden, "--aoa", folder / "mapping.aoa"], [*ours, golden, golden]
            timed = partial(time_command, env={"PREFECT_HOME": f"{scratch}/prefect", "PREFECT_API_URL": ""})
            timed([*same, "--keys-only"])  # creates Prefect's database
            contenders = {
                " ".join([name, *flags]): partial(timed, [*command, *flags])
                for name, command in (("mapped", mapped), ("the golden against itself", same))
                for flags in ([], ["--direct"], ["--direct", "--keys-only"])
            } | {"only reading the files": partial(timing.read_files, folder)}
            print(f"\n{pair}\n")
            timing.print_table(timing.side_by_side(contenders, [folder], arguments.rounds), "mapped")


if __name__ == "__main__":
    main()
