"""What users script against is listed in promised.txt. A line may be added there, and never changed or removed."""

import argparse
import inspect
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import yaml

import tensordrift
from tensordrift.cli.exits import Exit
from tensordrift.cli.main import app
from tensordrift.compat.msaccucmp import flags as msaccucmp
from tensordrift.compat.msprobe import flags as msprobe
from tensordrift.pairing.mapping.entries import MappingFile
from tensordrift.pairing.shards.declarations import _File as ShardFile
from tensordrift.pipeline.nightly.suite import SuiteFile
from tensordrift.reports.nights import Outcome
from tensordrift.settings import Settings
from tensordrift.store.sql import connect
from tensordrift.vocabulary import Check, Evidence, Kind, Phase, Role, Status, Verdict
from tests.nightly.sites import SECOND, Site

ROOT = Path(__file__).parents[2]


def commands(group=app, words=()):
    for name in group:
        if name.startswith("-") or name in ("msprobe", "msaccucmp"):
            continue
        if group[name].default_command:
            arguments = group[name].assemble_argument_collection(default_parameter=app.default_parameter)
            flags = [flag for argument in arguments for flag in argument.names]
            yield " ".join(["command", *words, name]), flags
        else:
            yield from commands(group[name], (*words, name))


def older_commands(name, parser):
    yield f"command {name}", [flag for action in parser._actions for flag in action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from older_commands(f"{name} {word}", inner)


def keys(schema, definitions):
    """Dotted, through lists and optional parts."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for inner in (*schema.get("anyOf", ()), *[schema.get("items")] * ("items" in schema)):
        yield from keys(inner, definitions)
    for name, inner in schema.get("properties", {}).items():
        yield from [f"{name}.{key}" for key in keys(inner, definitions)] or [name]
        if {"type": "string"} in inner.get("items", {}).get("anyOf", ()):  # an item may also be plain text
            yield name


def flows():
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        module, _, name = deployment["entrypoint"].rpartition(".")
        flow = getattr(import_module(module), name)
        yield f"flow {flow.name} {deployment['entrypoint']}", inspect.signature(flow.fn).parameters


def python(result):
    yield "python", tensordrift.__all__
    yield "python compare", inspect.signature(tensordrift.compare).parameters
    yield "python checkpoint", inspect.signature(tensordrift.checkpoint).parameters
    yield "python Result", [name for name in dir(result) if not name.startswith("_")]
    yield "python Result.first_fault", [field.name for field in fields(result.first_fault)]


def views(store):
    """Less what the manual calls internal."""
    section = (ROOT / "docs/tables.md").read_text().split("## Internal columns")[1].split("\n## ")[0]
    internal = set(re.findall(r"`([\w.]+)`", section))
    with connect(store) as database:
        for view in {name for (name,) in database.execute("SHOW TABLES").fetchall()} - internal:
            described = [row[:2] for row in database.execute(f"DESCRIBE {view}").fetchall()]
            prefix = "" if view == "tensors" else f"{view}."
            kept = [f"{name}:{kind.replace(' ', '')}" for name, kind in described if prefix + name not in internal]
            yield f"view {view}", kept


def printed(site):
    night = site.run("--json").json
    summary = site.cli("runs", "latest", "--json").json
    site.cli("baseline", "accept", "gpt", "--why", "intended")
    yield "json compare", [*summary, *(f"first_fault.{key}" for key in summary["first_fault"])]
    yield "json nightly", [*night, *(f"jobs.{key}" for key in night["jobs"][0])]
    yield "json inspect", site.cli("inspect", SECOND, "--json").json
    yield "json runs", site.cli("runs", "--json").json[0]
    yield "json baseline list", site.cli("baseline", "list", "--json").json[0]


def test_what_is_offered_is_what_was_promised(tmp_path, cli, compare, store):
    site = Site(tmp_path, cli)
    dump = site.dump({SECOND: 2})
    offered = [*commands(), *older_commands("msprobe", msprobe.parser()), *flows(), *printed(site), *views(store)]
    offered += [*older_commands("msaccucmp", msaccucmp.parser()), *python(compare(dump, tmp_path / "golden"))]
    for name, model in {"settings": Settings, "suite": SuiteFile, "mapping": MappingFile, "shards": ShardFile}.items():
        offered += [(name, keys(schema := model.model_json_schema(), schema.get("$defs")))]
    offered += [
        (f"words of {words.__name__.lower()}", words)
        for words in (Verdict, Status, Check, Evidence, Phase, Role, Kind, Outcome)
    ]
    offered += [("exit codes", [f"{code.name}:{code.value}" for code in Exit])]
    found = {f"{title}: {name}" for title, names in offered for name in names}
    lines = (line.split(": ") for line in Path(__file__).with_name("promised.txt").read_text().splitlines())
    promised = {f"{title}: {name}" for title, names in lines for name in names.split(", ")}
    assert sorted(promised - found) == [], "users depend on these"
    assert sorted(found - promised) == [], "these would be kept for ever: add them to promised.txt if that is meant"
