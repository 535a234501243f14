"""Checks on the files that `simulate` will write, made before a replay that may take minutes."""

import os
from collections.abc import Sequence
from pathlib import Path

from ebbtide.model.errors import ConfigError
from ebbtide.simulation.ledger import HEADERS
from ebbtide.store.folder import STORE_NAME


def check_outputs(report: Path | None, ledger: Path | None, inputs: Sequence[Path]) -> None:
    """Nothing is created, so a replay that fails leaves nothing behind."""
    ledger_files = [ledger / name for name in HEADERS] if ledger else []
    for option, path in [*(("--ledger", path) for path in ledger_files), *([("--report", report)] if report else [])]:
        try:
            problem = _overwrites(path, inputs) or _unwritable(path) or (option == "--ledger" and _foreign(path))
        except OSError as error:
            problem = f"cannot write {path}: {error.strerror}"
        if problem:
            raise ConfigError(f"{option}: {problem}")
    if report and any(path.resolve().is_relative_to(report.resolve()) for path in ledger_files):
        raise ConfigError(f"--report: --ledger needs {report} too")


def _overwrites(path: Path, inputs: Sequence[Path]) -> str | None:
    files = [file for given in inputs for file in (given.glob(f"{STORE_NAME}*") if given.is_dir() else [given])]
    if path.is_file() and any(file.exists() and path.samefile(file) for file in files):
        return f"this would overwrite {path}, which is an input"
    return None


def _unwritable(path: Path) -> str | None:
    if path.is_dir():
        return f"{path} is a folder"
    there = next(each for each in (path, *path.parents) if each.exists())
    if there != path and not there.is_dir():
        return f"{there} is not a folder"
    return None if os.access(there, os.W_OK) else f"there is no permission to write to {there}"


def _foreign(path: Path) -> str | None:
    """`jobs.csv` is a likely name for a file of the user's own."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        first = file.readline(200).strip()
    is_ours = first in (b"", HEADERS[path.name].encode())
    return None if is_ours else f"this would overwrite {path}, which is not from an earlier ledger"
