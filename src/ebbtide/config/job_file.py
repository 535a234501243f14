"""A CSV file of jobs, read as the queue that `plan` buys for. `docs/planning.md` describes the columns."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ebbtide.config.tables import Table, open_table, plain_name
from ebbtide.config.units import shown
from ebbtide.model.demand import Constraint, Gang, Layout, Shape
from ebbtide.model.resources import CPU, GPU, IN_BYTES, MEMORY, Resources

MAX_SHAPES = 20_000
MAX_GANGS = 1_000

_GIB = 2**30
_MOST = 1e6  # Of any resource for one job, in CPUs, GiB or units.
_MOST_JOBS = 1e9
_LONGEST_S = 1e9
_LATEST_S = 1e11
_ALIASES = {"cpus": CPU, "cores": CPU, "vcpus": CPU, "gpus": GPU, "mem_gib": "memory_gib"}
_KNOWN = ("id", "submit_s", "runtime_s", "kind", "count", "spot", "labels", "gang", "layout")
_YES_NO = dict.fromkeys(("", "yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)


@dataclass(frozen=True)
class Queue:
    jobs: Counter[Shape]
    gangs: list[Gang]
    ignored_columns: list[str]


def read_queue(path: Path, resources: Collection[str], *, with_lengths: bool) -> Queue:
    """`resources` are those that node types have, and so those that a column may ask for."""
    columns = {name: f"{name}_gib" if name in IN_BYTES else name for name in {CPU, MEMORY, GPU, *resources}}
    columns = {name: column for name, column in sorted(columns.items()) if column not in _KNOWN}
    with open_table(path, [CPU], _ALIASES) as table:
        ignored = table.others([*_KNOWN, *columns.values()])
        for title in ignored:
            for start, column in (("mem", "memory_gib"), ("ram", "memory_gib"), ("gpu", GPU)):
                if plain_name(title).startswith(start) and not table.has(column):
                    raise table.error(f"the column {shown(title)} would be ignored; name it {column!r}, in that unit")
        reader = _Reader(table, {name: column for name, column in columns.items() if table.has(column)}, with_lengths)
        for _ in table:
            reader.read_row()
    return reader.queue(ignored)


class _Reader:
    def __init__(self, table: Table, columns: dict[str, str], with_lengths: bool) -> None:
        self._table, self._columns, self._with_lengths = table, columns, with_lengths
        self._shapes: dict[tuple[object, ...], Shape] = {}
        self._longest_s: dict[tuple[object, ...], float] = {}
        self._counts: dict[str, Counter[tuple[object, ...]]] = defaultdict(Counter)
        self._layouts: dict[str, Layout] = {}

    def read_row(self) -> None:
        table = self._table
        amounts = tuple(table.number(column, _MOST) for column in self._columns.values())
        count = table.number("count", _MOST_JOBS, whole=True)
        table.number("submit_s", _LATEST_S)
        length_s = table.number("runtime_s", _LONGEST_S)
        # Run times within 9% of each other are planned as the longest of them, so that they make few shapes.
        band = math.ceil(8 * math.log2(length_s + 1)) if self._with_lengths and length_s is not None else None
        key = (amounts, table.text("spot"), table.text("labels"), band)
        if key not in self._shapes:
            if len(self._shapes) == MAX_SHAPES:
                raise table.error(f"a job file may have {MAX_SHAPES:,} distinct shapes at most; round the sizes")
            self._shapes[key] = self._shape(amounts)
        if band is not None and length_s is not None:
            self._longest_s[key] = max(length_s, self._longest_s.get(key, 0))
        if gang := table.text("gang"):
            self._note_layout(gang)
        self._counts[gang][key] += 1 if count is None else int(count)

    def _shape(self, amounts: tuple[float | None, ...]) -> Shape:
        table = self._table
        given = dict(zip(self._columns, amounts, strict=True))
        if given[CPU] is None:
            raise table.error("cpu: the number is missing")
        # Bytes are rounded down, so that five jobs of 0.2GiB fit 1GiB.
        sizes = {name: math.floor(n * _GIB) if name in IN_BYTES else n for name, n in given.items() if n}
        spot = table.text("spot").lower()
        if spot not in _YES_NO:
            raise table.error(f"spot: expected yes or no, not {shown(spot)}")
        return Shape(Resources(sizes), spot_ok=_YES_NO[spot], constraints=self._constraints())

    def _constraints(self) -> tuple[Constraint, ...]:
        found = []
        text = re.sub(r"\s*(!?=|\|)\s*", r"\1", self._table.text("labels"))
        for rule in filter(None, re.split(r"[\s,;]+", text)):
            if not (match := re.fullmatch(r"([^=!|]+)(!?)=([^=]+)", rule)):
                raise self._table.error(f"labels: expected label=value, label=a|b or label!=value, not {shown(rule)}")
            found.append(Constraint(match[1], tuple(sorted(match[3].split("|"))), negated=bool(match[2])))
        return tuple(sorted(found))

    def _note_layout(self, gang: str) -> None:
        text, layouts = self._table.text("layout").lower(), {layout.value: layout for layout in Layout}
        if gang not in self._counts and len(self._counts.keys() - {""}) == MAX_GANGS:
            raise self._table.error(f"a job file may have {MAX_GANGS:,} gangs at most")
        if text and text not in layouts:
            raise self._table.error(f"layout: expected one of {', '.join(layouts)}, not {shown(text)}")
        if text and self._layouts.setdefault(gang, layouts[text]) is not layouts[text]:
            raise self._table.error(f"layout: gang {shown(gang)} is {self._layouts[gang].value} in an earlier row")

    def queue(self, ignored: list[str]) -> Queue:
        groups: dict[str, Counter[Shape]] = defaultdict(Counter)
        for gang, counts in self._counts.items():
            for key, count in (+counts).items():
                groups[gang][replace(self._shapes[key], length_s=self._longest_s.get(key))] += count
        jobs = groups.pop("", Counter())
        gangs = [Gang(name, tuple(of.items()), 0, self._layouts.get(name, Layout.ANY)) for name, of in groups.items()]
        return Queue(jobs, gangs, ignored)
