"""A writer of SGLang's dumps."""

import numpy as np

from tests.dumps import dictionary, plain, tensor, write_pt


class Dumper:
    """Writes as SGLang's does. `axes` give this rank's coordinate and the axis's size."""

    def __init__(self, folder, rank=0, world=1, **axes):
        self.folder, self.rank, self.index = folder, rank, 0
        info = {
            f"{axis}_{key}": n for axis, place in axes.items() for key, n in zip(("rank", "size"), place, strict=True)
        }
        self.meta = {"world_size": world, "sglang_parallel_info": info}

    def __call__(self, name, value, dims=None, recompute_status="disabled", **tags):
        self.index += 1
        place = {"step": 0, "rank": self.rank, "dump_index": self.index}
        tags = {**place, "name": name, "recompute_status": recompute_status, **tags}
        path = self.folder / ("___".join(f"{key}={text}" for key, text in tags.items()) + ".pt")
        path.parent.mkdir(parents=True, exist_ok=True)
        is_array = isinstance(value, np.ndarray)
        held = tensor(value) if is_array else value if isinstance(value, bytes) else plain(value)
        opcodes = dictionary(value=held, meta=plain(tags | self.meta | ({"dims": dims} if dims else {})))
        return write_pt(path, opcodes=opcodes, storages={"0": value} if is_array else {})
