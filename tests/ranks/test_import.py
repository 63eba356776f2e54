import csv
import json
import random
import re
import shutil

import pytest
import xlsxwriter

from tensordrift.compat.msprobe.merging import write_merged
from tensordrift.errors import UnreadableError
from tensordrift.formats.msprobe.results import read_results
from tensordrift.store import parquet
from tests.workbooks import near, read_xlsx


@pytest.fixture
def merge(cli, in_process):
    return lambda folder, *flags: cli("merge", folder, *flags, *in_process)


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("bad", [None, 2])
def test_old_results_are_judged_and_can_be_queried(write_results, merge, sql, mode, bad):
    found = merge(write_results("--xlsx", bad=bad, mode=mode), "--json").json
    fault = found["first_fault"]
    assert (fault and (fault["rank"], fault["op"]), found["verdict"]) == (
        ((2, "Torch.mul.0.forward"), "fail") if bad else (None, "pass")
    )
    query = "SELECT DISTINCT kind, evidence, group_ranks FROM tensors JOIN runs USING (run_id)"
    rows = sql(f"{query} WHERE run_id = '{found['run_id']}' AND tensors.name LIKE '%all_reduce%output.0'")
    assert rows == [{"kind": "import", "evidence": "imported", "group_ranks": [0, 1, 2, 3]}]


def test_checksums_are_imported_as_such(cases, merge, tmp_path):
    case = cases / "msprobe" / "md5_fault"
    shutil.copy(case / "expected/step0_rank0.csv", tmp_path / "compare_result_rank0_20260101000000.csv")
    accepted = tuple(json.loads((case / "case.json").read_text())["fault"]["accept"])
    assert merge(tmp_path, "--json").json["first_fault"]["op"].startswith(accepted)


def resave_csv(path, rows, separator=",", encoding="utf-8", above=(), cell=str):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([*above, *([cell(text) for text in row] for row in rows)])


def resave_xlsx(path, rows):
    """As Excel reads a csv: numbers, percentages and switches are no longer text."""
    path.unlink()
    with xlsxwriter.Workbook(path.with_suffix(".xlsx"), {"strings_to_numbers": True}) as book:
        book.add_worksheet("notes").write(0, 0, "checked on Monday")
        page = book.add_worksheet()
        for number, row in enumerate(rows):
            typed = [float(c[:-1]) / 100 if c.endswith("%") else {"True": True, "False": False}.get(c, c) for c in row]
            page.write_row(number + 2, 1, typed)
    path.with_name(f"~${path.stem}.xlsx").write_bytes(b"lock")


def with_comma(text):
    return text.replace(".", ",") if re.fullmatch(r"-?\d+\.\d+(e-\d+)?%?", text) else text.replace("True", "TRUE")


@pytest.mark.parametrize(
    "resave",
    [
        lambda path, rows: resave_csv(path, rows, ";", "utf-8-sig", [["sep=;"]], with_comma),
        lambda path, rows: resave_csv(path, rows, "\t", "utf-16", [["Rank results"], []]),
        lambda path, rows: resave_csv(
            path, [[c.upper() for c in rows[0]], [""] * 9, *rows[1:], ["Total", "", ""]], cell=" {} ".format
        ),
        lambda path, rows: resave_csv(path, [row[::-1] for row in rows], ";"),
        resave_xlsx,
    ],
    ids=["semicolons", "unicode text", "case and blanks", "columns moved", "excel"],
)
def test_results_read_the_same_after_a_spreadsheet_saved_them(write_results, merge, store, tmp_path, resave):
    results = write_results(bad=1, count=2, mode="statistics")

    def merged(out):
        found = merge(results, "--json").json
        book = write_merged(parquet.read(store, found["run_id"], "msprobe_rows"), bool, [], tmp_path / out)
        cells = [cell for rows in read_xlsx(book).values() for row in rows for cell in row.values()]
        return (
            found["counts"],
            found["first_fault"],
            [float(c.rstrip("%")) if re.fullmatch("0|.*%", str(c)) else c for c in cells],
        )

    *before, cells = merged("before")
    for path in list(results.iterdir()):
        with path.open(newline="") as file:
            resave(path, list(csv.reader(file)))
    assert merged("after") == (*before, near(cells, rel=1e-9))


def test_an_empty_rank_and_a_cut_one_are_named(write_results, merge):
    results = write_results()
    [empty], [cut] = results.glob("*rank1_*"), results.glob("*rank3_*")
    empty.write_text(empty.read_text().splitlines()[0])
    cut.write_text(cut.read_text().rpartition("torch.")[0])
    output = merge(results)
    assert output.code == 3
    assert f"{empty.name}: the table is empty" in output.out
    assert re.search(f"{cut.name}.*cut short", output.out)


def test_mixed_modes_are_named(write_results, merge, tmp_path):
    results = write_results()
    [path] = results.glob("*rank2_*")
    path.write_text(path.read_text().replace("Cosine", "Max diff"))
    output = merge(results)
    assert output.code == 3
    assert "tensor on rank 0-1, 3" in output.out
    assert f"statistics on rank 2 ({path.name})" in output.out


def test_steps_and_parts_are_found_and_rivals_are_refused(write_results, merge, sql, tmp_path):
    results = write_results(count=2)
    [path] = results.glob("*rank0_*")
    header, *lines = path.read_text().splitlines(keepends=True)
    (results / "step7").mkdir()
    for number, part in ((10, lines[3:]), (9, lines[:3])):
        (results / "step7" / f"{path.stem}_part_{number}.csv").write_text("".join([header, *part]))
    run_id = merge(results, "--json").json["run_id"]
    names = sql(f"SELECT list(name ORDER BY seq) n FROM tensors WHERE run_id = '{run_id}' AND rank = 0 GROUP BY step")
    assert names[0] == names[1]
    (results / "compare_result_rank1_20200101000000.csv").write_text(path.read_text())
    assert "are both results of rank 1" in merge(results).err


def test_a_folder_without_results_is_refused(merge, tmp_path):
    assert "holds no results of msprobe" in merge(tmp_path).err
    (tmp_path / "compare_result_rank0.xlsx").write_text("not a workbook")
    output = merge(tmp_path)
    assert (output.code, "not a workbook, or a damaged one" in output.err) == (2, True)


@pytest.mark.parametrize("flags", [[], ["--xlsx"]], ids=["csv", "xlsx"])
def test_a_damaged_file_is_read_or_refused(write_results, flags):
    [path] = write_results(*flags, count=1).iterdir()
    content, chance, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(200):
        at = chance.randrange(len(content))
        path.write_bytes(
            content[:at] + chance.randbytes(chance.randrange(2)) + content[at + chance.choice([1, 9, 9999]) :]
        )
        try:
            assert read_results([str(path)]).ops
        except UnreadableError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [("MaxAbsErr", "max_abs err", (0, 1)), ("NPU Name", "npu_name", (0, 1)), ("MaxAbsErr", "Error", (2, 2))],
)
@pytest.mark.parametrize("bad", [None, 0])
def test_a_heading_is_found_however_spelled_or_is_missed(write_results, merge, old, new, codes, bad):
    [path] = write_results(count=1, bad=bad).iterdir()
    path.write_text(path.read_text().replace(old, new))
    assert merge(path).code == codes[bad is not None]


@pytest.mark.parametrize("heading", ["EucDist", "MaxAbsErr", "Bench l2norm"])
@pytest.mark.parametrize("cell", ["#DIV/0!", "1,234.5"])
def test_a_number_that_a_spreadsheet_spoiled_is_no_pass(write_results, merge, heading, cell):
    [path] = write_results(count=1).iterdir()
    rows = list(csv.reader(path.read_text("utf-8-sig").splitlines()))
    rows[-1][rows[0].index(heading)] = cell
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    output = merge(path)
    assert (output.code, cell in output.out + output.err) == (3, True)
