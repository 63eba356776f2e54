"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from tensordrift.cli.main import app
from tensordrift.pairing.mapping.loading import load_mapping
from tensordrift.settings import Settings, load_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tensordrift ")]


def test_the_readmes_commands(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    compare, *queries = commands("README.md")
    shown = cli(*compare, "--direct")
    assert shown.code == 1
    assert shown.out.startswith(blocks("README.md", "text")[0])
    assert [cli(*arguments).code for arguments in queries] == [0, 0, 0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_flags_and_settings_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()
    for arguments in commands(page):
        app.parse_args(arguments, print_error=False, exit_on_error=False)
    for document in map(yaml.safe_load, blocks(page, "yaml")):
        if isinstance(document, dict) and document.keys() <= Settings.model_fields.keys():
            load_settings(document)


def test_the_mapping_example(tmp_path):
    (tmp_path / "mapping.yaml").write_text(blocks("docs/mapping.md", "yaml")[0])
    mapping = load_mapping([str(tmp_path / "mapping.yaml")])
    assert (len(mapping.tensors), len(mapping.padding), mapping.ignore) == (2, 1, ["*.kv_cache.*"])


def test_the_python_example(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(blocks("docs/commands.md", "python")[0], {})
    assert "Torch.addmm.3.forward.output.0" in capsys.readouterr().out


def test_from_a_model_to_a_verdict(tmp_path, monkeypatch, capsys):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    exec("".join(blocks("docs/capture.md", "python")), {"model": model, "batch": torch.randn(16, 64)})
    assert capsys.readouterr().out.endswith(" pass>\n")
    assert len(list(tmp_path.glob("dumps/training/step*/rank0/capture.json"))) == 3
