import re

import numpy as np
import pytest

from tensordrift import InputError
from tests.dumps import forward, normal, rows_of, write_msprobe, write_npy

A, B, C = (normal(4, 6, seed=seed) for seed in range(3))


@pytest.fixture
def mapped(tmp_path, compare):
    """Compares two sets of arrays, or of msprobe's records, under a mapping's text."""

    def call(target, golden, text):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        write = write_msprobe if isinstance(next(iter(target.values())), dict) else write_npy
        sides = write(folder / "target", target), write(folder / "golden", golden)
        (folder / "mapping.yaml").write_text(text or "ignore: []")
        return compare(*sides, mapping=folder / "mapping.yaml")

    return call


def modules(*cells):
    return {f"Module.{cell}.forward.0": forward([A], normal(4, 6, seed=at)) for at, cell in enumerate(cells)}


RULES = {
    "rename": (
        {"block_1.w": A, "block_10.w": B},
        {"layer1.w": A, "layer10.w": B},
        "rename: {target: 'block_{n}', golden: 'layer{n}'}",
    ),
    "transpose": ({"w": A.T}, {"weight": A}, "tensors: {target: {name: w, steps: transpose}, golden: weight}"),
    "reshape": ({"w": A}, {"w": A.ravel()}, "tensors: {target: w, golden: {name: w, steps: {reshape: [-1, 6]}}}"),
    "concatenate": (
        {"l3.qk": np.hstack([A, B])},
        {"l3.q": A, "l3.k": B},
        "tensors: {target: '{l}.qk', golden: {name: ['{l}.q', '{l}.k'], steps: {concatenate: -1}}}",
    ),
    "slice": (
        {"qk": np.hstack([A, B])},
        {"q": A, "k": B},
        """tensors:
        - {target: {name: qk, steps: {slice: {axis: 1, stop: 6}}}, golden: q}
        - {target: {name: qk, steps: {slice: {axis: 1, start: -6}}}, golden: k}""",
    ),
    "sum": ({"x": A, "residual": B}, {"x": A + B}, "tensors: {target: {name: [x, residual], steps: sum}, golden: x}"),
    "ignore": ({"x": A, "cache.k": B}, {"x": A, "cache.k": C}, "ignore: 'cache.*'"),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_makes_the_sides_comparable_and_hides_no_fault(mapped, rule):
    target, golden, text = RULES[rule]
    assert mapped(target, golden, "").verdict != "pass"
    result = mapped(target, golden, text)
    assert result.verdict == "pass"
    assert set(result.tensors.name) | set(result.tensors.golden_name) >= set(target) | set(golden)
    first = next(iter(target))
    assert mapped(target | {first: target[first] * 2}, golden, text).verdict == "fail"


@pytest.mark.parametrize(("spoiled", "verdict"), [(3, "pass"), (2, "fail")])
def test_padding_is_left_out(mapped, spoiled, verdict):
    mask, hidden = np.array([[1, 1, 1, 0], [1, 1, 1, 1]]), normal(2, 4, 8)
    other = hidden.copy()
    other[0, spoiled] = np.nan
    result = mapped({"mask": mask, "hidden": other}, {"mask": mask, "hidden": hidden}, "padding: {mask: mask}")
    assert (result.verdict, rows_of(result)["hidden"].n_masked) == (verdict, 8)


def test_a_suggestion_is_shown_and_not_applied(mapped, sql):
    target, golden = modules("h.0.self_attention.A", "h.0.ffn.M"), modules("h.0.attn.A", "h.0.mlp.M")
    assert mapped(target, golden, "").verdict == "incomplete"
    [note] = sql("SELECT notes FROM runs")[0]["notes"]
    assert mapped(target, golden, note.partition("--mapping: ")[2]).verdict == "pass"


@pytest.mark.parametrize(
    "text",
    [
        "ffn: mlp",
        "Block: {ffn: mlp}",
        "\n".join(
            f"Module.b.ffn.M.forward.0.{slot}.0: Module.b.mlp.M.forward.0.{slot}.0" for slot in ("input", "output")
        ),
    ],
    ids=["cell", "layer", "data"],
)
def test_msprobes_mappings_of_modules(mapped, text):
    result = mapped(modules("b.ffn.M", "b.Block"), modules("b.mlp.M", "b.Block"), text)
    assert (result.verdict, result.counts) == ("pass", {"identical": 4})


def test_msprobes_mapping_of_apis(mapped):
    target, golden = {"Functional.div.0.forward": forward([B, A], C)}, {"Torch.divide.0.forward": forward([A, B], C)}
    text = "- {ms_api: Functional.div, pt_api: Torch.divide, ms_args: [0, 1], pt_args: [1, 0]}"
    assert mapped(target, golden, text).counts == {"identical": 3}


LAYERS = {f"h.{n}": normal(4, 6, seed=n) for n in range(12)}


@pytest.mark.parametrize(
    ("target", "golden", "rules"),
    [
        (
            {"x.0": A, "x.1": B},
            {"y.0": A, "y.1": C, "z": B},
            "[{target: x.1, golden: z}, {target: 'x.{n}', golden: 'y.{n}'}]",
        ),
        (
            {"z": B, "x.0": A, "x.1": C},
            {"y.0": A, "y.1": B},
            "[{target: z, golden: y.1}, {target: 'x.{n}', golden: 'y.{n}'}]",
        ),
        ({"a": A, "b": B}, {"b": A}, "{target: a, golden: b}"),
        ({"a": A}, {"a": B, "b": A}, "{target: a, golden: b}"),
        ({"a": A}, {"b": A, "c": B}, "[{target: a, golden: b}, {target: a, golden: c}]"),
    ],
    ids=["target, by a later rule", "golden, by a later rule", "golden, by its name", "target, by its name", "twice"],
)
def test_a_tensor_that_a_rule_has_claimed_is_not_paired_again(mapped, target, golden, rules):
    ends = LAYERS | {"logits": A}
    result = mapped(target | ends, golden | ends, f"tensors: {rules}")
    assert (result.verdict, result.counts["identical"] + 1) == ("pass", len(result.tensors))
    first = next(iter(target))
    assert mapped(target | ends | {first: -target[first]}, golden | ends, f"tensors: {rules}").verdict == "fail"


@pytest.mark.parametrize(
    ("target", "golden", "rules"),
    [
        ({"embed": A, "head": A}, {"tied": A}, "[{target: embed, golden: tied}, {target: head, golden: tied}]"),
        (
            {"l0.q": A, "l0.k": B},
            {"l0.qk": np.hstack([A, B])},
            """
            - {target: '{l}.q', golden: {name: '{l}.qk', steps: {slice: {axis: 1, stop: 6}}}}
            - {target: '{l}.k', golden: {name: '{l}.qk', steps: {slice: {axis: 1, start: 6}}}}""",
        ),
        (
            {"x": A, "residual": B},
            {"mlp": A, "out": A + B},
            "[{target: x, golden: mlp}, {target: {name: [x, residual], steps: sum}, golden: out}]",
        ),
    ],
    ids=["tied", "slices of the golden", "a term of a sum"],
)
def test_rules_may_share_a_tensor(mapped, target, golden, rules):
    result = mapped(target, golden, f"tensors: {rules}")
    assert (result.verdict, list(result.tensors.evidence.dropna())) == ("pass", ["values"] * 2)
    last = list(target)[-1]
    assert mapped(target | {last: -target[last]}, golden, f"tensors: {rules}").verdict == "fail"


@pytest.mark.parametrize("side", ["target", "golden"])
def test_what_one_side_ignores_takes_no_partner(mapped, side):
    def run(*outputs):
        sides = [{f"Module.m.M.forward.{at}": forward([A], y) for at, y in enumerate(own)} for own in (outputs, [C])]
        return sides if side == "target" else sides[::-1]

    warm_up = f"ignore: {{{side}: '*.forward.0'}}"
    assert mapped(*run(B, C), warm_up).counts == {"identical": 2, "skipped": 2}
    assert mapped(*run(C, B), warm_up).verdict == "fail"
    assert mapped(*run(C), warm_up).verdict == "incomplete"  # the other side's tensor of that name is not ignored


def test_both_forms_of_ignore_in_one_list(mapped):
    result = mapped({"x": A, "y": B, "t": C}, {"x": A, "y": C, "g": C}, "ignore: [y, {target: t}, {golden: [g]}]")
    assert (result.verdict, result.counts) == ("pass", {"identical": 1, "skipped": 3})


def test_who_gave_a_mapping_is_told_what_it_missed(mapped, cli):
    target, golden = modules("h.0.self_attention.A", "h.0.ffn.M"), modules("h.0.attn.A", "h.0.mlp.M")
    for text in "{target: fnn, golden: mlp}", "[{target: self_attention, golden: attn}, {target: fnn, golden: mlp}]":
        result, again = mapped(target, golden, f"rename: {text}\nignore: cache"), cli("judge")
        assert (result.verdict, again.code) == ("incomplete", 3)
        assert "--mapping" not in " ".join(result.problems) + again.out
        for words in "rename 'fnn', ignore 'cache'", "h.0.ffn.M", "add this to the mapping":
            assert words in " ".join(again.out.split())


def test_steps_that_do_not_fit_never_pass(mapped):
    result = mapped({"w": A}, {"w": A}, "tensors: {target: {name: w, steps: {reshape: [5]}}, golden: w}")
    assert result.verdict == "incomplete"
    assert "do not fit w" in result.problems[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("renames: [{target: a, golden: b}]", "Did you mean 'rename'"),
        ("rename: {target: a, golden: 'b{n}'}", "does not capture"),
        ("tensors: {target: [a, b], golden: c}", "need a step that joins them"),
        ("ignore: *.k", "in quotes"),
        ("ignore: {targets: a}", "Did you mean 'target'"),
        ("ignore: [3]", "ignore[0]: give a pattern in quotes"),
        ("just words", "not a mapping"),
        ("padding: {mask: absent.npy}", "absent.npy"),
    ],
)
def test_a_bad_mapping_names_its_cause(mapped, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        mapped({"a": A}, {"a": A}, text)


def test_layers_may_be_counted_otherwise(mapped):
    target = {f"node_{3 * at + 2}": each for at, each in enumerate((A, B, C))} | {"node_4": C}
    golden = {f"layer{at + 1:02}": each for at, each in enumerate((A, B, C))} | {"other": C}
    run = mapped(
        target, golden, 'tensors: [{target: "node_{3n+2}", golden: "layer{n+1}"}, {target: node_4, golden: other}]'
    )
    assert (run.verdict, run.counts) == ("pass", {"identical": 4})
