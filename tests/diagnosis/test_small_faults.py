"""Faults that hardly move the error of the whole tensor, each beside a healthy twin."""

import numpy as np
import pytest

from tests.diagnosis.models import changed, first_op, write_ops
from tests.dumps import forward, normal, write_npy

WIDE = normal(8, 8192)


@pytest.mark.parametrize("place", [None, np.s_[:, 77], np.s_[3, 77]], ids=["healthy", "channel", "element"])
def test_one_wrong_place_in_long_rows(tmp_path, compare, place):
    def ops(dtype, is_target, _):
        output = changed(place, 1.5)(WIDE * 1.5) if is_target and place else WIDE * 1.5
        return {"Module.a.Scale.forward.0": forward([WIDE.astype(dtype)], output.astype(dtype))}

    assert first_op(compare(*write_ops(tmp_path, ops))) == ("Module.a.Scale.forward.0" if place else "pass")


@pytest.mark.parametrize(("by", "verdict"), [(0, "pass"), (0.5, "fail")])
def test_one_wrong_element_of_a_weight(tmp_path, compare, by, verdict):
    def ops(dtype, is_target, _):
        table = changed((7, 5), by * is_target)(WIDE.copy()).astype(dtype)
        return {"Module.a.Embedding.forward.0": forward([np.arange(4)], table[:4], weight=table)}

    result = compare(*write_ops(tmp_path, ops))
    assert result.verdict == verdict
    assert result or "one element by 0.499" in result.first_fault.detail


@pytest.mark.parametrize(("by", "verdict"), [(0, "pass"), (1, "fail")])
def test_integers_that_one_side_holds_as_floats_must_be_equal(tmp_path, compare, by, verdict):
    tokens = np.arange(50_000, 50_256)
    target = write_npy(tmp_path / "t", {"tokens": changed(9, by)(tokens.astype(np.float32))})
    assert compare(target, write_npy(tmp_path / "g", {"tokens": tokens})).verdict == verdict


@pytest.mark.parametrize("mask", [-1e4, -1e9])
@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.5, None)])
def test_wrong_scores_beside_a_mask_are_not_blamed_on_their_softmax(tmp_path, compare, mask, factor, expected):
    def ops(dtype, is_target, _):
        scores = np.where(np.tri(64), normal(64, 64) * (factor if is_target else 1), mask).astype(dtype)
        weights = np.exp(scores.astype(np.float32))
        return {"Module.a.Softmax.forward.0": forward([scores], (weights / weights.sum(1)[:, None]).astype(dtype))}

    assert first_op(compare(*write_ops(tmp_path, ops))) == expected


@pytest.mark.parametrize(("share", "expected"), [(1, "pass"), (0.6, "Module.a.AttentionLayer.forward.0")])
def test_large_scores_do_not_excuse_the_layer_around_their_attention(tmp_path, compare, share, expected):
    inner, outer = "Module.a.b.Attention.forward.0", "Module.a.AttentionLayer.forward.0"

    def ops(dtype, is_target, _):
        x, attended = normal(32, 64) * 30, normal(32, 64, seed=1) * 30
        total = attended + x * (share if is_target else 1)
        return {
            inner: forward([x.astype(dtype)], attended.astype(dtype)),
            outer: forward([x.astype(dtype)], total.astype(dtype)),
        }

    assert first_op(compare(*write_ops(tmp_path, ops, parents={inner: outer}))) == expected


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_mask_does_not_make_the_tensors_beside_it_look_small(tmp_path, compare, factor, verdict):
    mask = np.where(np.tri(64), 0, -1e9).astype(np.float32)
    target = write_npy(tmp_path / "t", {"mask": mask, "logits": normal(32, 64) * factor})
    assert compare(target, write_npy(tmp_path / "g", {"mask": mask, "logits": normal(32, 64)})).verdict == verdict
