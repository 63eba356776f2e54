"""Each statement against the same steps in NumPy."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordrift.errors import InputError
from tensordrift.formats.checkpoints.keys import Key
from tensordrift.pairing.aoa import evaluation, syntax
from tensordrift.pairing.aoa.mapping import KeyMap
from tests.checkpoints.writers import sharded, write_flex
from tests.dumps import BF16, normal, view_of

A, B, CUBE = normal(4, 6), normal(4, 6, seed=1), normal(2, 3, 4, seed=2)
Q, K, V = normal(3, 8), normal(3, 4, seed=1), normal(3, 4, seed=2)  # 4 heads in 2 groups
QKV, HEADS = {"q": Q, "k": K, "v": V}, "num_heads=4, num_key_value_groups=2"


def pack(turns, *parts):
    return np.hstack(
        [piece for turn in zip(*(np.hsplit(part, turns) for part in parts), strict=True) for piece in turn]
    )


@pytest.fixture
def mapped(tmp_path):
    def call(text, target, golden, reverse=False):
        (tmp_path / "m.aoa").write_text(text)
        sides = ({name: Key.of(view_of(array)) for name, array in side.items()} for side in (target, golden))
        return KeyMap(syntax.load(str(tmp_path / "m.aoa")), reverse, *sides)

    return call


def assert_gives(key_map, expected):
    for name, array in expected.items():
        np.testing.assert_array_equal(key_map.value(name).key.view.read_all(), array, strict=True)


REVERSIBLE = [
    ("a -> c", {"a": A}, {"c": A}),
    ("a^T -> a", {"a": CUBE}, {"a": CUBE.T}),
    ('a -> c, permute="[1, 2, 0]"', {"a": CUBE}, {"c": CUBE.transpose(1, 2, 0)}),
    ("a -> c, permute='[]'", {"a": A}, {"c": A.T}),
    ("a -> t\nb -> a\nt -> b", {"a": A, "b": B}, {"a": B, "b": A}),
    ("a^T, b^T -> c, axis=1", {"a": A, "b": B}, {"c": np.hstack([A.T, B.T])}),
    ("a -> l, r, axis=1", {"a": A}, {"l": A[:, :3], "r": A[:, 3:]}),
    ("a -> t[0:3], axis=1\nt[0:2] -> big, axis=1\nt_2 -> small", {"a": A}, {"big": A[:, :4], "small": A[:, 4:]}),
    ("e.*.w -> all, axis=0", {"e.10.w": A, "e.2.w": B}, {"all": np.vstack([B, A])}),
    ("h.$LAYER_ID.w^T -> l.$LAYER_ID", {"h.0.w": A, "h.10.w": B}, {"l.0": A.T, "l.10": B.T}),
    ("p.$LAYER_ID_OFFSET -> l.$LAYER_ID_OFFSET", {"p.1": A, "p.2": B}, {"l.0": A, "l.1": B}),
    ("l.$LAYER_ID.e.$EXPERT_ID -> e.$EXPERT_ID.l.$LAYER_ID", {"l.1.e.2": A}, {"e.2.l.1": A}),
    (f"q, k, v -> f, fused_qkv, {HEADS}", QKV, {"f": pack(2, Q, K, V)}),
    (f"q, k, v -> f, fused_qkv_old, {HEADS}", QKV, {"f": pack(1, Q, K, V)}),
    ("a, b -> f, fused_ffn, axis=0", {"a": A, "b": B}, {"f": np.vstack([A, B])}),
    ('a -> c, src_dtype="bfloat16", dst_dtype="float32"', {"a": A.astype(BF16)}, {"c": A.astype(BF16).astype("f4")}),
]


@pytest.mark.parametrize(("text", "source", "result"), REVERSIBLE)
def test_a_statement_and_its_reverse(mapped, text, source, result):
    assert_gives(mapped(text, source, result), result)
    assert_gives(mapped(text, result, source, reverse=True), source)


def test_casts_apply_in_turn_and_may_feed_a_concat(mapped):
    text = 'a -> t, dtype="float16"\nt -> c, dtype="float32"\nt, half -> d, axis=0'
    expected = {"c": A.astype("f2").astype("f4"), "d": np.vstack([A, B]).astype("f2")}
    assert_gives(mapped(text, {"a": A, "half": B.astype("f2")}, expected), expected)


@given(st.data())
def test_any_chain_of_statements_equals_numpy(mapped, data):
    arrays, lines = {"n0": normal(4, 6, 2), "n1": normal(4, 6, 2, seed=1)}, []
    sources = dict(arrays)
    for _ in range(data.draw(st.integers(1, 8))):
        name, axis = data.draw(st.sampled_from(list(arrays))), data.draw(st.integers(0, 2))
        array, step = arrays[name], data.draw(st.sampled_from(["permute", "split", "concat"]))
        if step == "permute":
            axes = data.draw(st.permutations([0, 1, 2]))
            left, results, option = [name], [array.transpose(axes)], f'permute="{axes}"'
        elif step == "split":
            count = next(count for count in (3, 2, 1) if array.shape[axis] % count == 0)
            left, results, option = [name], np.split(array, count, axis), f"axis={axis}"
        else:
            left = [name, data.draw(st.sampled_from([n for n in arrays if arrays[n].shape == array.shape]))]
            results, option = [np.concatenate([arrays[n] for n in left], axis)], f"axis={axis}"
        made = {f"n{len(arrays) + at}": result for at, result in enumerate(results)}
        lines.append(f"{', '.join(left)} -> {', '.join(made)}, {option}")
        arrays |= made
    assert_gives(mapped("\n".join(lines), sources, arrays), arrays)


@pytest.mark.parametrize(("flag", "parts"), [("fused_ffn", (Q, Q + 1)), (f"fused_qkv_old, {HEADS}", (Q, K, V))])
def test_a_fused_layout_takes_its_degrees_from_the_checkpoints(check, tmp_path, flag, parts):
    two, one = write_flex(tmp_path / "two", sharded({"f": pack(2, *parts)}, axis=1)), {"f": pack(1, *parts)}
    assert check(two, one).code == 1
    assert check(two, one, aoa=f"f -> f, {flag}").code == 0
    assert check(one, two, aoa=f"f -> t, {flag}\nt -> f").code == 0


def test_an_optimizers_states_follow_their_parameter(check):
    count, both = np.array([0.9]), np.vstack([A, B])
    target = {"a": A, "b": B, "a.moment1_0": A * 2, "b.moment1_0": B * 2, "a.beta1_pow_acc_0": count}
    golden = {"ab": both, "ab.moment1_0": both * 2, "ab.beta1_pow_acc_0": count}
    assert check(target, golden, aoa="a, b -> ab, axis=0").statuses == dict.fromkeys(golden, "identical")
    assert check(target, {"ab": both}, aoa="a, b -> ab, axis=0").code == 0
    del target["b.moment1_0"]
    assert check(target, golden, aoa="a, b -> ab, axis=0").faults == {"ab.moment1_0": "missing"}


def test_added_and_removed_keys_are_skipped_and_change_places_in_reverse(check):
    sides, text = ({"a": A, "old": B}, {"a": A, "new": B}), "old -> _\n_ -> new"
    for found in (check(*sides, aoa=text), check(*sides[::-1], "--aoa-reverse", aoa=text)):
        assert (found.code, found.statuses) == (0, {"a": "identical", "new": "skipped", "old": "skipped"})
    assert check({"old": A}, {"new": A}, aoa=text).code == 3  # nothing was compared


def test_a_removed_key_that_feeds_another_is_reported(check):
    found = check({"a": A}, {"b": A}, aoa="a -> b\na -> _")
    assert (found.code, "line 2 removes a" in found.text) == (3, True)


def test_a_damaged_source_damages_only_what_it_feeds(check, tmp_path):
    ranks = sharded({"a": A, "b": B, "c": A})
    del ranks[0]["b"]
    found = check(
        write_flex(tmp_path / "t", ranks), {"ab": np.vstack([A, B]), "d": A}, aoa="a, b -> ab, axis=0\nc -> d"
    )
    assert (found.code, found.statuses) == (3, {"ab": "unreadable", "d": "identical"})


@pytest.mark.parametrize("text", ["layer.$LAYER_ID -> l.$LAYER_ID", "typo -> _", "_ -> typo", "a^T -> typo"])
def test_a_statement_that_matches_nothing_is_reported(check, text):
    assert "m.aoa, line 2 matches nothing" in check({"a": A}, {"a": A}, aoa=f"a -> a\n{text}").text


def test_a_temporary_may_be_read_or_dropped_in_silence(mapped):
    assert mapped("a -> l, r, axis=0\nl -> b\nr -> _", {"a": A}, {"b": A[:2]}).notes == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(check, encoding):
    text = "# 权重\r\n\r\n\ta ^T->b  # turned\r\n".encode(encoding)
    assert check({"a": A}, {"b": A.T}, aoa=text).code == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a => c", "syntax error: the character '>' in column 4"),
        ('"a -> c",', "Leave out the quotes"),
        ("a, b -> c, d, axis=0", "one side must have exactly one name"),
        ("a, b -> c", "takes axis="),
        ("a, b -> c, axis=-1", "Numbers have no sign"),
        ('a -> c, dtype="int8"', "Use one of: float16"),
        ("aa -> c", "undefined error: aa is not a key"),
        ("c -> a", "toggle --aoa-reverse"),
        ("l.$LAYER_ID -> c", "every name must hold $LAYER_ID"),
        ("l.$LAYER_ID_OFFSET -> m.$LAYER_ID_OFFSET", "would be -1"),
        ("x.* -> c, axis=0", "no key of the target fits"),
        ("a -> x, y, z, axis=0", "does not divide into 3"),
        ("a^T, b -> c, axis=0", "cannot be joined on axis 0"),
        ("a, half -> c, axis=0", "dtype error"),
        (f"a -> c, fused_qkv, {HEADS}", "macro error: fused_qkv takes"),
        ("a -> t[0:99999999999], axis=0", "expands to over"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_cause(check, text, cause):
    found = check({"a": A, "b": B, "half": A.astype("f2"), "l.0": A}, {"c": A}, aoa=f"# first\n\n{text}\n")
    assert found.code == 2
    assert all(part in found.text for part in ("m.aoa, line 3: ", cause, text)), found.text


def test_lines_that_double_a_tensor_end(mapped, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_PIECES", 10_000)
    with pytest.raises(InputError, match="pieces"):
        mapped("a, a -> a, axis=0\n" * 200, {"a": A}, {"a": A})


def test_mangled_statements_give_values_or_a_message(mapped):
    dice, outcomes = random.Random(0), set()
    scraps = [*"abfqt_,=*^[]:\"'0129. \n", "->", "^T", "$LAYER_ID", "$LAYER_ID_OFFSET", ", axis=1", ", fused_ffn", ""]
    for _ in range(1000):
        text, source, result = dice.choice(REVERSIBLE)
        for _ in range(dice.randint(1, 2)):
            at = dice.randrange(len(text))
            text = text[:at] + dice.choice(scraps) + text[at + dice.choice([0, 0, 1, 3]) :]
        reverse = dice.random() < 0.3
        source, result = (result, source) if reverse else (source, result)
        try:
            for value in filter(None, map(mapped(text, source, result, reverse).value, result)):
                outcomes.add(value.key.view.read_all().shape == value.key.shape)
        except InputError as error:
            outcomes.add("m.aoa" in str(error) and "refused")
    assert outcomes == {True, "refused"}
