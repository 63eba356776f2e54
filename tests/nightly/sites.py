"""A place where a model is dumped every night, with its suite."""

import os
import subprocess

import numpy as np
import yaml

from tests.conftest import IN_PROCESS
from tests.dumps import BF16, forward, normal, write_msprobe

COPY = 'cp -r golden/. "$TENSORDRIFT_DUMP"'  # a job's command
FIRST, SECOND, THIRD = (f"Functional.linear.{number}.forward" for number in range(3))


def write_model(folder, scale=None, flips=None):
    """Three ops in bfloat16. `scale` plants faults; `flips` moves so many outputs of an op by one last bit."""
    ops = {}
    for seed, op in enumerate((FIRST, SECOND, THIRD)):
        fed = normal(16, 64, seed=seed).astype(BF16)
        output = (np.roll(fed, 1).astype(np.float32) * (scale or {}).get(op, 1)).astype(BF16)
        output.view(np.uint16).reshape(-1)[: (flips or {}).get(op, 0)] ^= 1
        ops[op] = forward([fed], output)
    return write_msprobe(folder, ops)


class Site:
    def __init__(self, folder, cli):
        self.folder, self.cli, self.suite, self.nights = folder, cli, folder / "suite.yaml", 0
        write_model(folder / "golden")
        self.configure()

    def job(self, name="gpt", **keys):
        return {"name": name, "target": "dumps/*", "done": "DONE", "golden": "golden", "settings": IN_PROCESS} | keys

    def configure(self, *jobs, **keys):
        self.suite.write_text(yaml.safe_dump({"jobs": list(jobs or [self.job()]), **keys}))

    def dump(self, scale=None, finished=True, **options):
        self.nights += 1
        folder = write_model(self.folder / "dumps" / f"night{self.nights}", scale, **options)
        if finished:
            self.finish(folder)
        return folder

    def finish(self, folder):
        (folder / "DONE").touch()
        os.utime(folder / "DONE", (1e9 + self.nights,) * 2)

    def run(self, *flags):
        return self.cli("nightly", self.suite, "--direct", *flags)

    def outcome(self, *flags):
        """Of a suite of one job: its object of --json, with the exit code."""
        output = self.run("--json", *flags)
        [job] = output.json["jobs"]
        return job | {"code": output.code, "warnings": output.err}

    def night(self, scale=None, **options):
        self.dump(scale, **options)
        return self.outcome()


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.git("init", "--quiet")

    def git(self, *arguments):
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        done = subprocess.run(
            ["git", *author, *arguments], cwd=self.folder, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def commit(self, name, text):
        (self.folder / name).write_text(text)
        self.git("add", name)
        self.git("commit", "--quiet", "--message", f"Change {name}")
        return self.git("rev-parse", "HEAD")
