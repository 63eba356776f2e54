import json
import random

import numpy as np
import pytest

from tensordrift import InputError
from tensordrift.pairing.fusion.rule_files import read_rules
from tests.ascend import networks
from tests.ascend.graphs import Dumped, Model, laid, output, write_golden, write_op
from tests.ascend.networks import IMAGE, SHAPE, compiled, framework
from tests.dumps import normal, rows_of, write_npy


@pytest.fixture
def golden(tmp_path):
    return framework(tmp_path / "金 标准")


@pytest.fixture
def ruled(compare):
    return lambda model, golden, **more: compare(model.folder, golden, fusion_rules=model.rules(), **more)


@pytest.fixture
def one_op(tmp_path, ruled):
    """The row of a graph's only tensor."""

    def run(dump, golden, rule=None):
        model = Model(tmp_path / "t").add("op", "Identity", outputs=[rule or output()], dump=dump)
        return rows_of(ruled(model, write_golden(tmp_path / "g", {"op": golden})))["op:output:0"]

    return run


def test_a_healthy_graph_passes_and_every_tensor_has_a_row(tmp_path, golden, ruled, sql):
    result = ruled(compiled(tmp_path / "t"), golden)
    rows = rows_of(result)
    assert result.verdict == "pass"
    assert {name: row.golden_name for name, row in rows.items() if name.startswith(("conv1relu1", "trans"))} == {
        **dict.fromkeys(["trans:input:0", "trans:output:0", "conv1relu1:input:0"], "image:output:0"),
        **{"conv1relu1:input:1": "w:output:0", "conv1relu1:output:0": "relu1:output:0"},
    }
    assert rows["net_conv.1:output:0"].reason == "fused into conv1relu1"
    assert {rows[name].status for name in ("conv2:input:1", "w:output:0", "out:output:0")} == {"skipped"}
    query = "SELECT relation, m.originals, layout, stored_shape, shape FROM op_mapping m JOIN tensors USING (seq, name)"
    assert list(*map(dict.values, sql(f"{query} WHERE name = 'conv1relu1:output:0'"))) == [
        *("many_to_one", ["net/conv.1", "relu1"], "NC1HWC0", [2, 2, 6, 5, 16], list(SHAPE))
    ]


def test_a_faulty_fused_op_is_named_with_its_originals(tmp_path, golden, ruled):
    result = ruled(compiled(tmp_path / "t", gain=1.05), golden)
    assert list(result.faults.op) == ["conv1relu1"]
    assert "net/conv.1, relu1" in result.first_fault.detail


def test_edges_stand_in_for_inputs_that_were_not_dumped(tmp_path, ruled):
    a, b = normal(*SHAPE, seed=1), normal(*SHAPE, seed=2)
    model = Model(tmp_path / "t").add("x", "Data", dump=laid(IMAGE)).add("left", "Mul", ["x"], dump=laid(a * 1.5))
    model.add("right", "Mul", ["x"], dump=laid(b * 1.1)).add(
        "sum", "Add", ["left", "right"], dump=laid(a * 1.5 + b * 1.1)
    )
    result = ruled(model, write_golden(tmp_path / "g", {"x": IMAGE, "left": a, "right": b, "sum": a + b}))
    assert list(result.faults.op) == ["left", "right"]


def test_the_golden_may_be_any_format(tmp_path, golden, ruled):
    loose = write_npy(tmp_path / "g", {path.name.rsplit(".", 3)[0]: np.load(path) for path in golden.iterdir()})
    assert ruled(compiled(tmp_path / "t"), loose).verdict == "pass"
    assert ruled(compiled(tmp_path / "t", gain=2), loose).first_fault.op == "conv1relu1"


def test_a_missing_dump_is_incomplete_unless_it_is_not_chosen(tmp_path, golden, ruled):
    model = compiled(tmp_path / "t")
    model.files["conv2"].unlink()
    result = ruled(model, golden)
    assert (result.verdict, rows_of(result)["conv2:output:0"].status) == ("incomplete", "only_golden")
    assert "no dump of conv2" in result.problems[0]
    assert ruled(model, golden, ops=["0:5", "relu2"]).verdict == "pass"


def test_a_cut_golden_is_damaged_and_not_absent(tmp_path, golden, ruled):
    [path] = golden.glob("relu2.*")
    path.write_bytes(path.read_bytes()[:-9])
    result = ruled(compiled(tmp_path / "t"), golden)
    assert result.verdict == "incomplete"
    assert f"{path}: the file is cut short" in rows_of(result)["relu2:output:0"].reason


def test_the_rules_of_another_model_do_not_pass(tmp_path, golden, compare):
    rules = Model(tmp_path / "other").add("image", "Data").rules()
    assert compare(compiled(tmp_path / "t").folder, golden, fusion_rules=rules).verdict == "incomplete"


@pytest.mark.parametrize(
    ("ops", "compared"),
    [
        (["6"], {"conv2"}),
        (["1::3"], {"cast", "relu2"}),
        (["relu*"], {"conv1relu1", "relu2"}),
        ([0, "2:2"], {"image", "trans"}),
    ],
)
def test_ops_are_chosen_by_id_range_or_name(ops, compared, tmp_path, golden, ruled):
    rows = ruled(compiled(tmp_path / "t"), golden, ops=ops).tensors
    assert set(rows[rows.evidence == "values"].op) == compared


def test_a_choice_of_nothing_is_refused(tmp_path, golden, ruled, compare):
    model = compiled(tmp_path / "t")
    with pytest.raises(InputError, match="'99' chooses no op"):
        ruled(model, golden, ops=["99"])
    with pytest.raises(InputError, match="matches no op"):
        compare(model.folder, model.folder, ops=["99"])


def test_the_pairing_alone_reads_no_values_and_does_not_pass(tmp_path, golden, ruled, sql):
    result = ruled(compiled(tmp_path / "t", gain=2), golden, pairs_only=True)
    assert (result.verdict, set(result.counts)) == ("incomplete", {"skipped"})
    assert sql("SELECT origin FROM op_mapping WHERE name = 'conv2:input:0'") == [{"origin": "relu1:output:0"}]


def test_groups(tmp_path, ruled, sql):
    model, x = Model(tmp_path / "t").add("x", "Data", dump=laid(IMAGE)), laid(IMAGE)
    both = {"originals": ["norm", "act"], "multiop": True}
    model.add("reduce", "Reduce", ["x"], **both, dump=laid(IMAGE * 0), fed=[x])
    model.add("update", "Update", ["reduce"], [output("act")], **both, dump=x)
    model.add("exp", "Exp", ["update"], originals=["soft"])
    model.add("div", "Div", ["exp"], [output("soft", 1), output("soft", 0)], originals=["soft"], dump=[laid(-IMAGE), x])
    for name, before in zip("abc", ["div:1", "l1_a", "l1_b"], strict=True):
        model.add(
            f"l1_{name}", "Mul", [before], [output(name)], originals=[name], l1="g", dump=laid(IMAGE * (name != "b"))
        )
    arrays = dict.fromkeys(["x", "norm", "act", "soft", "a", "b", "c"], IMAGE) | {("soft", 1): -IMAGE}
    assert ruled(model, write_golden(tmp_path / "g", arrays)).verdict == "pass"
    found = sql("SELECT DISTINCT op, op_group, relation, exclusion FROM op_mapping ORDER BY op_id")
    assert [tuple(row.values()) for row in found] == [
        ("x", 0, "one_to_one", None),
        *[("reduce", 1, "many_to_many", "inner_node"), ("update", 1, "many_to_many", None)],
        *[("exp", 2, "one_to_many", "no_dump"), ("div", 2, "one_to_many", None)],
        *[("l1_a", 3, "l1", None), ("l1_b", 3, "l1", "l1_member"), ("l1_c", 3, "l1", None)],
    ]
    assert sql("SELECT DISTINCT producers FROM tensors WHERE op = 'l1_c'") == [{"producers": ["l1_a"]}]


def test_what_real_graphs_do(tmp_path, ruled):
    """A name with colons, a fused Cast, a dropped reshape, and a constant that bears its consumer's name."""
    flat, model = IMAGE.reshape(40, 30), Model(tmp_path / "t")
    model.add("onnx::x_1", "Data", outputs=[output(shape=SHAPE)], dump=laid(IMAGE, "NCHW"))
    model.add("mean", "Const", outputs=[output("bn", 0)], originals=[])
    fed = [laid(flat, "FRACTAL_NZ"), laid(IMAGE[0, 0], "ND")]
    model.add(
        "castbn", "Cast", ["onnx::x_1:0", "mean"], [output("bn")], originals=["bn"], dump=laid(flat * 2, "ND"), fed=fed
    )
    result = ruled(model, write_golden(tmp_path / "g", {"onnx::x_1": IMAGE, "bn": flat * 2, "reshape": flat}))
    statuses = {name: row.status for name, row in rows_of(result).items() if name.startswith("castbn")}
    assert (result.verdict, list(statuses.values())) == ("pass", ["ok", "skipped", "ok"])


@pytest.mark.parametrize(
    ("dump", "golden"),
    [
        (laid(IMAGE), IMAGE[:1]),
        (laid(IMAGE), IMAGE[:, :18]),
        (Dumped(laid(IMAGE).stored, "NC1HWC0"), IMAGE[:, :18]),
        (laid(normal(20, 4), "ND"), normal(20, 4).reshape(4, 20)),
    ],
    ids=["batch", "channels", "channels, by the rules", "matrix"],
)
def test_another_shape_is_a_mismatch_and_never_cropped_away(dump, golden, one_op):
    assert one_op(dump, golden, output(shape=dump.logical or SHAPE)).status == "shape_mismatch"


CUBE = normal(2, 8, 8, 8)


@pytest.mark.parametrize(
    ("dump", "golden", "layout"),
    [
        (laid(IMAGE[:, :, :1]), IMAGE[:, :, 0], "NCHW"),
        (laid(CUBE), CUBE.transpose(0, 2, 3, 1), "NHWC"),
        (laid(IMAGE), IMAGE.transpose(0, 2, 3, 1), "NCHW"),
        (laid(IMAGE, "FRACTAL_Z", order="HWCN"), IMAGE.transpose(2, 3, 1, 0), "HWCN"),
        (laid(IMAGE, "FRACTAL_NZ"), IMAGE, "NCHW"),
        (Dumped(laid(IMAGE).stored, "NC1HWC0"), IMAGE, "ND"),
    ],
    ids=["conv1d", "told by the rules", "mislabelled", "filter", "two batch axes", "no shape but the golden's"],
)
def test_the_target_takes_its_goldens_layout(dump, golden, layout, one_op):
    assert one_op(dump, golden, output(layout=layout)).status == "ok"


def test_a_layout_that_we_lack_is_no_pass_and_no_fault(one_op):
    row = one_op(Dumped(laid(IMAGE).stored, "FRACTAL_Z_C04", SHAPE), IMAGE)
    assert row.status == "unreadable"
    assert "--plugin convert_FRACTAL_Z_C04_to_NCHW.py" in row.reason


@pytest.mark.parametrize(
    ("target", "golden", "expected"),
    [
        (np.array(-2, "f2"), np.array(5, "f4"), {"cosine": -1, "overflow": False}),
        (np.ones(4, "f2"), np.zeros(4, "f4"), {"rel_l2": np.inf}),
        (np.full(4, 1e20, "f4"), np.full(4, 1e20, "f4"), {"cosine": 1}),
        (np.full(4, 2**31 + 100), np.full(4, 2**31), {"max_abs_err": 100}),
        (np.array([1 + 1j], "c8"), np.array([1 - 1j], "c8"), {"max_abs_err": 2}),
        (np.array([np.nan, np.inf, 1], "f2"), np.ones(3, "f4"), {"overflow": True, "rel_l2": np.inf}),
        (np.array([-65504, 1], "f2"), np.array([-9e4, 1], "f4"), {"overflow": True}),
    ],
)
def test_edge_values(target, golden, expected, one_op):
    row = one_op(target, golden)
    assert {name: getattr(row, name) for name in expected} == pytest.approx(expected)


def test_fusion_on_against_off(tmp_path, ruled):
    unfused = compiled(tmp_path / "off", fused=False)
    healthy, faulty = (
        ruled(compiled(tmp_path / "t", gain=gain), unfused.folder, unfused_rules=unfused.rules()) for gain in (1, 1.05)
    )
    assert (healthy.verdict, list(faulty.faults.op)) == ("pass", ["conv1relu1"])
    rows = rows_of(healthy)
    assert (rows["conv1relu1:output:0"].golden_name, rows["conv1relu1:output:0"].n) == ("act:output:0", IMAGE.size)
    assert rows["conv1relu1:input:0"].status == rows["trans:output:0"].status == "ok"


def test_device_against_device(tmp_path, compare):
    golden = compiled(tmp_path / "g").folder
    assert set(compare(compiled(tmp_path / "twin").folder, golden).counts) == {"identical"}
    assert list(compare(compiled(tmp_path / "t", gain=1.05).folder, golden).faults.op) == ["conv1relu1"]


def test_a_tree_compares_each_devices_last_step_under_its_models_rules(tmp_path, golden, compare):
    for device, step, gain in ((0, 9, 2), (0, 10, 1), (1, 9, 1), (1, 10, 2)):
        model = compiled(tmp_path / f"t/20240610061320/{device}/net/1/{step}", gain=gain, name="net")
    model.rules(tmp_path / "rules/b.json")
    Model(tmp_path, "other").add("x", "Data").rules(tmp_path / "rules/a.json")
    for steps, place in (((), [10, 1, "net"]), ([9], [9, 0, "net"])):
        result = compare(tmp_path / "t", golden, fusion_rules=tmp_path / "rules", steps=steps)
        assert result.faults[["step", "rank", "model"]].to_numpy().tolist() == [place]
    write_op(tmp_path / "t/20240610061320/0/unknown/2/10", "image", [IMAGE])
    result = compare(tmp_path / "t", golden, fusion_rules=tmp_path / "rules", ranks=[0])
    assert result.verdict == "incomplete"
    assert "'unknown'" in result.problems[0]
    (tmp_path / "t/20240610061320/2/net/1/10").mkdir(parents=True)
    assert compare(tmp_path / "t", golden, fusion_rules=tmp_path / "rules", ranks=[2]).verdict == "incomplete"


class TestQuantised:
    @pytest.fixture
    def run(self, tmp_path, golden, ruled, compare):
        def run(mode, faulty=None, **more):
            rules = networks.quant_rules(tmp_path / "quant.json")
            if mode == "quant only":
                target = write_golden(tmp_path / "t", networks.quantised_values(faulty)[0])
                return compare(target, golden, quant_rules=rules, **more)
            model = networks.quantised(tmp_path / "t", faulty)
            if mode == "fusion and quant":
                return ruled(model, golden, quant_rules=rules, **more)
            return ruled(model, write_golden(tmp_path / "q", networks.quantised_values()[0]), **more)

        return run

    @pytest.mark.parametrize("mode", ["quant only", "fusion and quant", "quantised golden"])
    def test_a_fault_between_quant_and_dequant_is_found(self, mode, run):
        assert run(mode).verdict == "pass"
        assert run(mode, "net/conv.1").first_fault.op == "net/conv.1_dequant_layer"
        assert run(mode, "conv2").first_fault.op in ("conv2relu2", "conv2_dequant_layer")

    def test_codes_are_not_scored_against_real_values(self, run):
        rows = run("fusion and quant").tensors
        assert set(rows[rows.dtype.isin(["int8", "int32"])].status) == {"skipped"}
        assert run("fusion and quant", "conv2_quant_layer").first_fault.op == "conv2relu2"

    def test_a_scale_dequantises_them(self, run):
        config = {"quantisation": [{"match": "conv2_quant_*", "scale": networks.quantised_values()[1]}]}
        result = run("fusion and quant", config=config)
        assert result.verdict == "pass"
        assert 0.001 < rows_of(result)["relu1conv2_quant_layer:output:0"].rel_l2 < 0.03
        assert run("fusion and quant", "conv2_quant_layer", config=config).first_fault.op == "relu1conv2_quant_layer"

    def test_codes_are_compared_with_codes(self, run):
        assert run("quantised golden", "conv2_quant_layer").first_fault.op == "relu1conv2_quant_layer"

    def test_with_no_rules_too(self, tmp_path, compare):
        write_op(tmp_path / "t", "op", [laid(IMAGE * 30, dtype="i1")])
        write_op(tmp_path / "g", "op", [laid(IMAGE)])
        assert compare(tmp_path / "t", tmp_path / "g").counts == {"skipped": 1}

    def test_a_quantised_golden_for_a_plain_target_is_refused(self, tmp_path, ruled):
        with pytest.raises(InputError, match="golden is quantised"):
            ruled(compiled(tmp_path / "t"), write_golden(tmp_path / "q", networks.quantised_values()[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": None}, "op 'conv2': \"type\" must be text, but is missing"),
        ({"name": 5}, 'op 6: "name" must be text, but is 5'),
        ({"id": "six"}, '"id" must be a whole number'),
        ({"input": "relu1:0"}, '"input" must be a list'),
        ({"input": ["relu1"]}, "'relu1', which is not of the form producer:index"),
        ({"output_desc": [output(7)]}, '"s" of the attribute "_datadump_origin_name" must be text'),
        ({"attr": [{"key": "_datadump_original_op_names", "value": {"s": "a"}}]}, '"list" of the attribute'),
        ({"type": "Cast", "input": ["conv2:0"]}, "op 'conv2': its inputs lead in a circle"),
    ],
)
def test_a_malformed_rule_file_names_the_op_and_field(change, message, tmp_path, golden, cli, in_process):
    model = compiled(tmp_path / "t")
    model.ops[6] |= change
    found = cli("compare", model.folder, golden, "--fusion-rules", model.rules(), *in_process)
    assert found.code == 2
    assert message in found.err


def test_ops_that_share_a_file_name_are_not_taken_for_each_other(tmp_path, ruled):
    model = Model(tmp_path / "t").add("a/b", "Mul", dump=IMAGE).add("a.b", "Mul", dump=-IMAGE)
    assert ruled(model, write_golden(tmp_path / "g", {"a/b": IMAGE, "a.b": -IMAGE})).verdict == "incomplete"


def test_integers_from_a_cast_are_not_scored_against_its_input(tmp_path, ruled):
    model = Model(tmp_path / "t").add("x", "Data", dump=IMAGE).add("ids", "Cast", ["x"], dump=IMAGE.astype("i4"))
    assert ruled(model, write_golden(tmp_path / "g", {"x": IMAGE})).counts == {"identical": 1, "skipped": 1}


def test_a_graph_with_a_loop_ends(tmp_path, ruled):
    model = Model(tmp_path / "t").add("a", "Merge", ["b"], dump=IMAGE, fed=[-IMAGE]).add("b", "Neg", ["a"], dump=-IMAGE)
    assert ruled(model, write_golden(tmp_path / "g", {"a": IMAGE, "b": -IMAGE})).counts == {"identical": 3}


def test_any_rule_file_gives_a_graph_or_a_clear_error(tmp_path):
    text, draw, read = networks.quantised(tmp_path / "t").rules().read_text(), random.Random(0), 0
    for _ in range(400):
        holder = document = {"root": json.loads(text)}
        key = "root"
        while isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.9:
            holder = holder[key]
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = draw.choice([None, True, -1, 2**70, 1.5, "", "x:0", [], [[]], {}, {"list": 3}, {"i": []}])
        (tmp_path / "rules.json").write_text(json.dumps(document["root"]))
        try:
            read += bool(read_rules(str(tmp_path / "rules.json")).nodes)
        except InputError as error:
            assert str(error).startswith(str(tmp_path))  # noqa: PT017
    assert 20 < read < 380
