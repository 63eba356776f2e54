"""Pipes, terminals and shells that are not as they should be."""

import os
import shlex
import subprocess

import pytest

from tests.dumps import normal, write_npy
from tests.servers import TENSORDRIFT


@pytest.fixture
def passed(tmp_path, compare):
    return compare(*[write_npy(tmp_path / "dump", {"a": normal(8)})] * 2)


def in_shell(line, **streams):
    return subprocess.run(
        line.format(shlex.join(TENSORDRIFT)), shell=True, text=True, stderr=subprocess.PIPE, **streams
    )


@pytest.mark.parametrize("arguments", ["--help", "runs", "runs latest"])
def test_a_reader_that_has_gone_is_not_taken_for_a_fault(passed, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = in_shell("{} " + arguments, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.parametrize(
    ("line", "code", "said"),
    [
        ("{} runs > /dev/full", 2, "No space left on device"),
        ("{} runs <&- >&- 2>&-", 0, ""),
        ("printf 'SELECT \\377' | {} sql -", 2, "not UTF-8"),
        ("{} inspect \"$(printf '\\377')\" --rank 99999999999999999999", 2, "has no tensor"),
        ("COLUMNS=0 {} --help", 0, "Usage: tensordrift"),
        ("mkdir gone; cd gone; rmdir ../gone; {} runs --store here", 2, "has been removed"),
    ],
)
def test_odd_surroundings_give_no_traceback(passed, tmp_path, line, code, said):
    done = in_shell(line, stdout=subprocess.PIPE, cwd=tmp_path)
    assert (done.returncode, said in done.stdout + done.stderr, "Traceback" in done.stderr) == (code, True, False)


def test_bad_usage_names_the_commands_own_help(cli):
    output = cli("compare", "--rank", "0", "target", "golden")
    assert output.code == 2
    assert "TARGET is missing. If it follows --rank, put it first. See `tensordrift compare --help`." in output.err
    assert [cli(*words).code for words in ([], ["baseline"], ["baseline", "-h"])] == [2, 2, 0]
