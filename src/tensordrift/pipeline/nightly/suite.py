"""The suite file: the jobs that run every night."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.paths import existing, location
from tensordrift.yaml_files import OneOrMore, Strict, read_yaml, validate

_JOB_NAME = re.compile(r"\w[\w.+-]{0,59}")  # it names a folder, and stands in commands


def _job_name(name: str) -> str:
    if not _JOB_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a job. Use up to 60 letters, digits and . _ + -")
    return name


def _web_address(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s<>]+", url):
        raise ValueError(
            f"{url!r} is no web address. Give that of the store's folder `reports`, such as https://HOST/reports"
        )
    return url.rstrip("/")


def _text(value: Any) -> Any:
    if type(value) is int:
        return str(value)
    if isinstance(value, str | dict | list | None):
        return value
    raise ValueError(f"YAML reads this as {value!r}, not as text. Put it in quotes")


Text = Annotated[str, BeforeValidator(_text)]
Place = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$"), BeforeValidator(_text)]
Places = Annotated[tuple[Place, ...], OneOrMore]
Numbers = Annotated[tuple[int, ...], OneOrMore]


class Pairing(Strict):
    """What relates a target to one golden: the options of `compare` with these names."""

    mapping: Places = ()
    noise_run: Place | None = None
    shards: Place | None = None
    fusion_rules: Place | None = None
    quant_rules: Place | None = None
    unfused_rules: Place | None = None


class Job(Pairing):
    name: Annotated[Text, AfterValidator(_job_name)]
    target: Place  # a pattern
    done: Place | None = None
    command: Place | None = None
    timeout_minutes: Annotated[float, Field(gt=0, le=1e6)] = 240
    commit_command: Place | None = None
    golden: Place
    steps: Numbers = ()
    ranks: Numbers = ()
    settings: str | dict[str, Any] | None = None
    labels: Annotated[dict[Text, Text], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    noise_nights: Annotated[int, Field(ge=0)] = 0
    baseline_mapping: Places = ()

    @model_validator(mode="after")
    def _one_noise(self) -> Self:
        if self.noise_nights and self.noise_run:
            raise ValueError("noise_run and noise_nights both measure the noise. Keep one")
        return self

    @model_validator(mode="after")
    def _new_folder(self) -> Self:
        if self.command and "*" not in self.target:
            raise ValueError(
                "a job with a command needs a * in its target, such as dumps/*, to name each night's folder"
            )
        return self


class SuiteFile(Strict):
    jobs: Annotated[tuple[Job, ...], Field(min_length=1)]
    notify: Places = ()
    keep_days: Annotated[float, Field(gt=0)] | None = None
    parallel: Annotated[int, Field(ge=1)] = 1
    reports_url: Annotated[str, AfterValidator(_web_address)] | None = None


class Suite:
    """A suite file that has been read and checked. Its paths are still as they were written."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(existing(path, "suite", "a YAML file that lists jobs"))
        content = validate(SuiteFile, read_yaml(self.path), self.path)
        self.jobs = {job.name: job for job in content.jobs}
        self.notify, self.keep_days = content.notify, content.keep_days
        self.parallel, self.reports_url = content.parallel, content.reports_url
        [(name, count)] = Counter(job.name for job in content.jobs).most_common(1)
        if count > 1:
            raise InputError(f"{self.path}: {count} jobs are named {name!r}. A job's history goes by its name.")

    def chosen(self, names: list[str] | None) -> list[Job]:
        for name in names or []:
            if name not in self.jobs:
                raise InputError(f"{self.path} has no job {name!r}. Its jobs are: {', '.join(self.jobs)}.")
        return [job for name, job in self.jobs.items() if not names or name in names]

    def resolve(self, path: str) -> str:
        """Return a path of the suite's as an absolute one, or as a URL in S3."""
        return location(path if re.match(r"\w{2,}:/", path) else self.path.parent / os.path.expanduser(path))
