"""Each job's page, followed: a healthy target passes, and a faulty one prints what the page shows.

The parallel job is in tests/capturing/test_data_parallel.py, whose ranks are already running.
"""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tensordrift.cli.main import app
from tests.manual.test_docs import JOBS, fences

pytest.importorskip("torch")


def wording(text):
    """Return the text unwrapped, and without the sizes of errors, which differ from one CPU to another."""
    return re.sub(r"(?<![\w.])(\d[\d.]*(%|e-\d+|(?= times))|\d+\.\d+)", "N", " ".join(text.split()))


@pytest.fixture
def follow(tmp_path, monkeypatch, cli, in_process):
    """Does what a page says, in a folder. It leaves out Prefect and the workers."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def command(line, faulty):
        program, *words = shlex.split(line, comments=True)
        if program == "python":
            monkeypatch.setattr(sys, "argv", words)
            if not Path(words[1]).exists():  # the golden is captured once
                runpy.run_path(words[0])
        elif words[0] == "serve":  # it never ends: tests/nightly/test_serve.py
            app.parse_args(words, print_error=False, exit_on_error=False)
        else:
            flags = {"inspect": (), "nightly": in_process[:1]}.get(words[0], in_process)
            output = cli(*words, *flags)
            assert output.code == (faulty and words[0] != "inspect"), (line, output)
            return output.out
        return ""

    def run(job, folder, *, faulty):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setenv("FAULTY", job * faulty)
        names, printed = {}, ""
        for kind, text in fences(JOBS[job]):
            if file := re.match(r"# (\w+\.\w+)\n", text):
                Path(file[1]).write_text(text + "    settings: {resources: {workers: 0}}\n" * (kind == "yaml"))
            elif kind == "python":
                exec(text, names)
            elif kind == "sh":
                printed += "".join(command(line, faulty) for line in text.splitlines())
            elif faulty:
                assert text.strip()
                for shown in re.split(r"\n(?=\S)|…", text):
                    assert wording(shown) in wording(printed), printed

    return run


@pytest.mark.parametrize("job", sorted(JOBS.keys() - {"parallel", "nightly"}))
def test_a_job_in_one_process(job, follow):
    follow(job, "healthy", faulty=False)
    follow(job, "faulty", faulty=True)


def test_a_good_night_and_a_bad_one(follow):
    follow("nightly", "project", faulty=False)
    follow("nightly", "project", faulty=True)
