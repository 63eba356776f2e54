"""Ops that repeat an outline are planned from it, and get the rows that planning each of them would give."""

import json
import random
import shutil

import pandas as pd
import pytest

from tensordrift.formats.msprobe import layout
from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.stages.pair import plan_rank_step
from tensordrift.runtime.plans import Plan

RANKS = 3
ODD = float("nan"), float("-inf"), True, None, "1.5", -3, 0, 5e-324, 1e-05


def tensor(draw, shape=(2, 3), **more):
    low, high, mean, norm = -draw.random(), draw.random(), draw.random() / 9, draw.random()
    described = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": list(shape)}
    return described | {"Max": high, "Min": low, "Mean": mean, "Norm": norm, "requires_grad": True} | more


def transfer(op, held):
    return {"class_type": "torch.distributed.P2POp", "op": op, "peer": 1, "tag": 0, "tensor": held}


def records(draw, rank):
    group, found = {"type": "torch.ProcessGroup", "group_ranks": [rank // 2 * 2, rank // 2 * 2 + 1]}, {}
    for call in range(4):
        x, y, z = tensor(draw), tensor(draw), tensor(draw)
        ids = tensor(draw, Max=draw.randrange(99), Min=0, Mean=None, Norm=None)
        found |= {
            f"Module.层 100%.ReLU.forward.{call}": {"input_args": [x, None], "output": [y], "parameters": {"w": z}},
            f"Torch.sum.{call}.forward": {
                "input_args": [ids, {"type": "int", "value": 1}],
                "output": [tensor(draw, ())],
            },
            f"Torch.empty.{call}.forward": {},
            f"Distributed.all_reduce.{call}.forward": {
                "input_args": [y],
                "input_kwargs": {"group": group, "async_op": {"type": "bool", "value": True}},
                "output": [dict(draw.choice([y, z]))],
            },
            f"Distributed.batch_isend_irecv.{call}.forward": {
                "input_args": [[transfer("irecv", x), transfer("isend", z)]],
                "output": [[transfer("irecv", draw.choice([y, y | {"Max": x["Max"]}])), transfer("isend", y)]],
            },
            f"Module.fc.Linear.parameters_grad.{call + 5}": {"weight": [tensor(draw)]},
        }
    return found


def disturb(draw, data):
    """Change one record as some rank might."""
    module, api = (
        data[f"Module.层 100%.ReLU.forward.{draw.randrange(4)}"],
        data[f"Torch.sum.{draw.randrange(4)}.forward"],
    )
    match draw.randrange(6):
        case 0:
            module["input_args"][0] = module["output"][0]
        case 1:
            module["output"][0] = module["output"][0] | {draw.choice(["Max", "Min", "Mean", "Norm"]): draw.choice(ODD)}
        case 2:
            api["output"][0]["Norm"] *= -1
        case 3:
            module["input_args"][1] = tensor(draw)
        case 4:
            api["input_args"][0] |= {"dtype": "torch.int64", "shape": [3, 2]}
        case 5:
            data["Module.fc.Linear.parameters_grad.7"]["weight"][0]["requires_grad"] = False


def write(folder, seed, indent, last_rank=lambda data: data):
    draw = random.Random(seed)
    for side in "target", "golden":
        for rank in range(RANKS):
            data = records(draw, rank)
            for _ in range(draw.randrange(6)):
                disturb(draw, data)
            data = last_rank(data) if (side, rank) == ("target", RANKS - 1) else data
            (own := folder / side / f"step0/rank{rank}").mkdir(parents=True)
            (own / "dump.json").write_text(json.dumps({"task": "statistics", "data": data}, indent=indent))
            (own / "construct.json").write_text(json.dumps({"Torch.sum.0.forward": "Module.fc.Linear.forward.0"}))
    return folder / "target", folder / "golden"


@pytest.fixture
def both_ways(tmp_path, compare, monkeypatch):
    """Compares dumps with no indentation, and then in msprobe's. Returns how many of those were read whole."""

    def check(seed, **options):
        whole, read, ordinary = compare(*write(tmp_path / "dumps", seed, None, **options)), [], layout.read_json
        shutil.rmtree(tmp_path / "dumps")
        monkeypatch.setattr(layout, "read_json", lambda path: read.append(path) or ordinary(path))
        repeated = compare(*write(tmp_path / "dumps", seed, 1, **options))
        pd.testing.assert_frame_equal(*(each.tensors.drop(columns="run_id") for each in (repeated, whole)))
        assert (repeated.verdict, repeated.notes) == (whole.verdict, whole.notes)
        return len(set(read))

    return check


@pytest.mark.parametrize("seed", range(3))
def test_ops_get_the_same_rows_without_being_read_whole(both_ways, seed):
    assert both_ways(seed) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda data: dict(list(data.items())[1:]),
        lambda data: {name.replace("sum.2", "mean.0"): record for name, record in data.items()},
        lambda data: data | {"Torch.sum.1.forward": {"input_args": []}},
        lambda data: data | {"Torch.empty.1.forward": {"output": [tensor(random.Random(0), Max="many")]}},
    ],
)
def test_a_rank_with_other_ops_or_tensors_or_with_damage_is_read_whole(both_ways, change):
    assert both_ways(0, last_rank=change) == 2


def test_numbers_that_only_look_like_statistics_are_compared_as_they_are(both_ways, monkeypatch):
    monkeypatch.setitem(globals(), "transfer", lambda op, held: tensor(random.Random(f"{op}{held}"), type=None))
    assert both_ways(0) == 2 * RANKS


def planned(folder, may_repeat):
    """Return the rows that are planned for the first rank, less the columns that are empty."""
    parts = [layout.find(f"{folder}/{side}/step0/rank0", side, None).parts[0] for side in ("target", "golden")]
    plan_rank_step(RankStep(0, 0, None, *parts, may_repeat=may_repeat), plan := Plan(folder, 0), last_attempt=True)
    rows = plan.rows().tables["tensors"]
    return {name: repr(rows[name].to_pylist()) for name in rows.column_names if rows[name].null_count < len(rows)}


def test_a_damaged_file_gives_the_same_rows_either_way(tmp_path):
    path = write(tmp_path, 1, 1)[0] / "step0/rank0/dump.json"
    sound, draw = path.read_bytes(), random.Random(0)
    for _ in range(60):
        at, new = (
            draw.randrange(len(sound)),
            draw.choice([b"", b"0", b"-", b"e", b'"', b"\0", b"\n", b" ", b"%", b"\\"]),
        )
        path.write_bytes(sound[:at] + new + sound[at + draw.randrange(3) :])
        assert planned(tmp_path, may_repeat=True) == planned(tmp_path, may_repeat=False), (at, new)
