"""Tensors that were printed."""

import numpy as np
import pytest

from tests.dumps import normal, rows_of, write_npy

A = normal(2, 8, 16)


def printed(folder, array, form="%.18e", name="x.txt", **options):
    folder.mkdir(exist_ok=True)
    np.savetxt(folder / name, array, form, **options)
    return folder


@pytest.mark.parametrize("form", ["%.18e", "%.9g", "%g", "%e", "%f", "%.4f", "%.3g", "%12.8f", "%s"])
@pytest.mark.parametrize("side", ["target", "golden", "both"])
def test_the_digits_that_were_printed_are_no_fault(tmp_path, compare, form, side):
    def verdict(target):
        sides = {"target": target, "golden": A}
        paths = [
            printed(tmp_path / name, array.ravel(), form)
            if side in (name, "both")
            else write_npy(tmp_path / name, {"x": array})
            for name, array in sides.items()
        ]
        return compare(*paths).verdict

    assert verdict(A * (1 + 2e-5 * normal(*A.shape, seed=1))) == "pass"
    assert verdict(A + (0.1 if form == "%.3g" else 0.003) * normal(*A.shape, seed=1)) == "fail"


@pytest.mark.parametrize(
    ("array", "form", "dtype"),
    [(A, "%.18e", "float32"), (A, "%.9g", "float32"), (A / np.float64(3), "%.18e", "float64")],
)
def test_enough_digits_lose_nothing(tmp_path, compare, array, form, dtype):
    row = rows_of(compare(printed(tmp_path / "t", array.ravel(), form), write_npy(tmp_path / "g", {"x": array})))["x"]
    assert (row.status, row.dtype, list(row.shape)) == ("identical", dtype, [2, 8, 16])


@pytest.mark.parametrize("form", ["%d", "%.18e", "%f"])
@pytest.mark.parametrize(("change", "verdict"), [(0, "pass"), (1, "fail")])
def test_whole_numbers_must_be_equal(tmp_path, compare, form, change, verdict):
    ids = np.arange(150_000, 150_100)
    golden = write_npy(tmp_path / "g", {"x": ids.reshape(1, -1)})
    ids[7] += change
    assert compare(printed(tmp_path / "t", ids, form), golden).verdict == verdict


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", "; "])
def test_rows_fit_a_partner_with_such_rows(tmp_path, compare, delimiter):
    target = printed(tmp_path / "t", A.reshape(16, 16), name="x.csv", delimiter=delimiter)
    assert compare(target, write_npy(tmp_path / "g", {"x": A})).counts == {"identical": 1}
    assert compare(target, write_npy(tmp_path / "g", {"x": A.reshape(8, 32)})).counts == {"shape_mismatch": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("title", ["", "# logits\n", "logits of step 3:\n\n"])
def test_text_as_people_save_it(tmp_path, compare, encoding, title):
    values = np.array([1.5, -2e-3, np.nan, -np.inf, 7], np.float32)
    (target := tmp_path / "t").mkdir()
    (target / "x.TXT").write_text(f"{title}1.5\n -2E-03,\n\n-nan\n-inf\n+7\n\n", encoding, newline="\r\n")
    assert compare(target, write_npy(tmp_path / "g", {"x": values})).counts == {"identical": 1}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1.5\n\n2.5\nSegmentation fault\n", "line 4: 'Segmentation fault' is not one number"),
        ("1.5 2.5\n3.5\n", "line 2: '3.5' is not a row of 2 numbers"),
        ("1.5\n#N/A\n2.5\n", "line 2: '#N/A' is not one number"),
        ("1,5\n2,5\n", "line 1: '1,5' may have decimal commas"),
        ("".join(f"{value:f}\n" for value in A.ravel() * 1e-6), "too few digits"),
    ],
    ids=["words", "ragged", "spreadsheet", "commas", "digits"],
)
def test_what_cannot_be_read_says_why(tmp_path, compare, content, cause):
    (tmp_path / "x.txt").write_text(content)
    assert cause in compare(tmp_path / "x.txt", tmp_path / "x.txt").problems[0]


def test_a_mask_does_not_hide_how_coarse_the_rest_is(tmp_path, compare):
    scores = np.where(np.arange(A.size) % 16 < 3, -1e9, A.ravel()).astype(np.float32)
    row = rows_of(compare(printed(tmp_path / "t", scores, "%.3f"), write_npy(tmp_path / "g", {"x": scores})))["x"]
    assert row.round_off == pytest.approx(5e-4, rel=0.1)
