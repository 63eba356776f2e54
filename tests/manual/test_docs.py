"""The manual's commands and examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tensordrift.cli.main import app
from tensordrift.pairing.mapping.loading import load_mapping
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.settings import Settings, load_settings
from tests.manual import stages

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
JOBS = {page.stem: page for page in sorted(ROOT.glob("docs/jobs/*.md"))}  # test_jobs.py follows these
# The only lines that do not run here. Those of ours are parsed.
NOT_RUN = (
    r"make |pip install ",  # they install
    r"atc |polygraphy run ",  # other makers' tools, which write our inputs
    r"tensordrift serve |prefect ",  # lasting servers: tests/nightly/test_schedule.py
    r"git bisect ",  # tests/nightly/test_commands.py
    r"dask |tensordrift .* --dask ",  # a cluster: tests/pipeline/test_cluster.py
)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def fences(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for kind, text in fences(page) if kind == language]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """As the repository's folder."""
    (tmp_path / "data").mkdir()
    for folder in ("conf", "data/sample"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def shell(cli, in_process):
    """Runs a line, without Prefect or workers where it can. It exits 0, unless its comment says "exits N"."""
    quick = dict.fromkeys(("demo", "merge", "nightly"), in_process[:1])
    quick |= dict.fromkeys(("compare", "check", "checkpoint", "convert", "msaccucmp"), in_process)

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        if any(re.match(pattern, line) for pattern in NOT_RUN):
            if program == "tensordrift":
                app.parse_args(arguments, print_error=False, exit_on_error=False)
            return ""
        if program == "python":
            return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
        assert program == "tensordrift", line
        output = cli(*arguments, *(in_process if "msprobe compare" in line else quick.get(arguments[0], ())))
        assert output.code == int(re.search(r"# exits (\d)|$", line)[1] or 0), (line, output)
        return output.out

    return run


@each_page
def test_a_pages_commands_run_and_print_what_it_shows(page, here, shell, sql, request):
    getattr(stages, page.stem, lambda _: None)(here)
    if page.stem == "storage":
        request.getfixturevalue("s3")
        request.getfixturevalue("_shared_s3").new_bucket("dumps").upload(here / "bucket", "llama")
    if page.stem == "shards":
        (here / "shards.yaml").write_text(blocks(page, "yaml")[0])
    printed, before = "", None
    for kind, text in fences(page):
        if kind == "sh":
            printed = "".join(map(shell, text.splitlines()))
        elif kind == "text" and before == "sh":
            lines = [line.split() for line in printed.splitlines()]
            assert [line for line in text.splitlines() if line.split() not in lines] == [], printed
        elif kind == "sql" and page.stem != "sql":  # that page needs nights: tests/nightly/test_history.py
            assert all(map(sql, text.splitlines()))
        else:
            assert not re.search("^tensordrift ", text, re.MULTILINE), "a command belongs in a block of sh"
        before = kind


@pytest.mark.parametrize("page", [*PAGES, *JOBS.values()], ids=lambda page: f"{page.parent.name}/{page.name}")
def test_a_pages_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_a_pages_settings_and_suites_are_valid(page, tmp_path):
    for text in blocks(page, "yaml"):
        keys = yaml.safe_load(text).keys()
        (path := tmp_path / "example.yaml").write_text(text)
        if "jobs" in keys:
            Suite(path)
        elif keys & Settings.model_fields.keys():
            load_settings(path)


def test_the_mapping_example(tmp_path):
    (tmp_path / "mapping.yaml").write_text(blocks("docs/mapping.md", "yaml")[0])
    mapping = load_mapping([str(tmp_path / "mapping.yaml")])
    assert (len(mapping.tensors), len(mapping.padding), mapping.ignore) == (2, 1, ["*.kv_cache.*"])


def test_the_python_example(here, capsys):
    exec(blocks("docs/commands.md", "python")[0], {})
    assert "Torch.addmm.3.forward.output.0" in capsys.readouterr().out


def test_the_capture_examples(here):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    exec("".join(blocks("docs/capture.md", "python")), {"model": model, "batch": torch.randn(16, 64)})
    assert (here / "dumps/golden/step0/rank0/capture.json").exists()
    assert (here / "dumps/arrays/step0/rank0/capture.json").exists()
    assert len(list(here.glob("dumps/training/step*/rank0/capture.json"))) == 3
