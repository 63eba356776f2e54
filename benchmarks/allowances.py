"""Turn each allowance off in turn, and print what the zoo loses: `python -m benchmarks.allowances [NAME ...]`."""

import argparse

from benchmarks import zoo_tables
from tensordrift.diagnosis.allowances import ALLOWANCES


def main() -> None:
    names = [allowance.__name__ for allowance in ALLOWANCES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(names)}")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no such allowance: {', '.join(unknown)}")
    zoo = [(pair, tensors, zoo_tables.judged(pair, tensors)) for pair, tensors in zoo_tables.read()]
    for name in chosen:
        others = [allowance for allowance in ALLOWANCES if allowance.__name__ != name]
        outcomes = [(pair["name"], before, zoo_tables.judged(pair, tensors, others)) for pair, tensors, before in zoo]
        changes = [f"  {pair}: {before} -> {after}" for pair, before, after in outcomes if before != after]
        print(f"Without {name}, {len(changes)} of {len(zoo)} outcomes change", *changes, sep="\n", flush=True)


if __name__ == "__main__":
    main()
