"""Turn each allowance off in turn, and print what the zoo loses: `python -m benchmarks.allowances [NAME ...]`."""

import argparse

from benchmarks import zoo_tables
from tensordrift.diagnosis.allowances import ALLOWANCES
from tensordrift.diagnosis.judge import judge
from tensordrift.settings import load_settings


def main() -> None:
    names = [allowance.__name__ for allowance in ALLOWANCES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(names)}")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no such allowance: {', '.join(unknown)}")
    zoo = [(pair, tensors, zoo_tables.judged(pair, tensors)) for pair, tensors in zoo_tables.read()]
    rules = load_settings().rules
    for name in chosen:
        others = [allowance for allowance in ALLOWANCES if allowance.__name__ != name]
        outcomes = [(pair["name"], before, zoo_tables.judged(pair, tensors, others)) for pair, tensors, before in zoo]
        changes = [f"  {pair}: {before} -> {after}" for pair, before, after in outcomes if before != after]
        rows = sum(judge(tensors, rules).columns["allowance"].to_pylist().count(name) for _, tensors, _ in zoo)
        headline = f"{name} gives room to {rows:,} rows. Without it, {len(changes)} of {len(zoo)} outcomes change"
        print(headline, *changes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
