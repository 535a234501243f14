"""The command line and the Markdown tables that the benchmarks have in common."""

import argparse
from collections.abc import Collection, Iterator
from pathlib import Path

# A row of a table, and whether it meets its target. The first row is the header.
Rows = Iterator[tuple[list[str], bool]]


def parse(parser: argparse.ArgumentParser, parts: Collection[str]) -> argparse.Namespace:
    """Adds the folder and the parts to run, which are all of them if none is named."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    options = parser.parse_intermixed_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    options.parts = options.parts or list(parts)
    return options


def show(rows: Rows) -> bool:
    """Prints each row as it comes, and tells whether all met their targets."""
    all_met = True
    for index, (cells, met) in enumerate(rows):
        print(f"| {' | '.join(cells)} |{'' if met else ' MISSED'}", flush=True)
        if not index:
            print("|---" * len(cells) + "|")
        all_met &= met
    print()
    return all_met
