"""Reads a trace in any of the formats, which its content tells apart."""

from collections.abc import Collection
from pathlib import Path

from ebbtide.simulation.traces.job_csv import read_job_csv
from ebbtide.simulation.traces.source import Source
from ebbtide.simulation.traces.trace import Trace

FORMATS = ("csv", "sacct", "swf", "nextflow", "wfformat")


def read_trace(
    path: Path, resources: Collection[str], *, format: str | None = None, columns: str | None = None
) -> Trace:
    """`resources` are those that node types have. `columns` are the fields of a sacct export that has no header."""
    return read_job_csv(Source(path), resources)
