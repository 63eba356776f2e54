"""Time the aligning of two op sequences, of growing length: `python -m benchmarks.alignment`."""

import random
import time

from tensordrift.formats.records import Op, Tensor
from tensordrift.pairing.alignment import align
from tensordrift.vocabulary import Role


def sequences(length: int) -> list[list[Op]]:
    """A layer of 50 calls, repeated. Each side lacks another call in every hundred or so."""
    rng = random.Random(0)
    layer = [(f"api{rng.randrange(12)}", (rng.choice([64, 256]),)) for _ in range(50)]
    calls = (layer * length)[:length]
    kept = ([call for call in calls if rng.random() > 0.01] for _ in range(2))
    return [
        [Op(f"{api}.{at}", api, [Tensor("", "", Role.OUTPUT, "float32", size)]) for at, (api, size) in enumerate(side)]
        for side in kept
    ]


if __name__ == "__main__":
    for length in 10_000, 100_000, 400_000:
        target, golden = sequences(length)
        began = time.process_time()
        paired = len(align(target, golden))
        print(f"{length:,} ops: {time.process_time() - began:.2f} s, {paired / len(target):.1%} paired")
