"""Families of processes that outlive their parent, and are found again by a tag in their environment.

The tag is there from a process's first instant and is inherited, so there is no moment at which a crash
could lose one, and no process id is ever trusted after the fact.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ebbtide.config.sections import Home

_TAG = "EBBTIDE_TAG"
_KEEPER = Path(__file__).with_name("keeper.py")
_GRACE_S = 5.0
_STOP_ROUNDS = 4


@dataclass(frozen=True)
class Family:
    labels: Mapping[str, str]
    started_at: float
    booted: bool
    members: list[psutil.Process]


class Families:
    """The families of one role in one cluster. The tag names the state folder, as cluster names can recur."""

    def __init__(self, home: Home, role: str) -> None:
        self._owner = f"{role} of {home.folder}"
        self._logs = home.logs

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(self, name: str, command: Sequence[str], delay_s: float = 0.0, **labels: str) -> None:
        tag = json.dumps([self._owner, name, time.time(), delay_s, labels])
        self._logs.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("ab") as log:
            keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, str(delay_s), *command],
                env={**os.environ, _TAG: tag},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Out of reach of the terminal's Ctrl-C, on POSIX and on Windows.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        # For an instant after the start, the system shows no environment for it.
        deadline = time.monotonic() + 1
        with contextlib.suppress(psutil.Error):
            while _TAG not in psutil.Process(keeper.pid).environ() and time.monotonic() < deadline:
                time.sleep(0.001)
        threading.Thread(target=keeper.wait, name=f"ebbtide-reap-{name}", daemon=True).start()

    def find(self) -> dict[str, Family]:
        found: dict[str, Family] = {}
        user = psutil.Process().username()
        for pid in psutil.pids():
            try:
                process = psutil.Process(pid)
                if pid == os.getpid() or process.username() != user:
                    continue
                owner, name, started_at, delay_s, labels = json.loads(process.environ()[_TAG])
            except (psutil.NoSuchProcess, psutil.AccessDenied, KeyError, ValueError, TypeError):
                continue
            if owner == self._owner:
                family = Family(labels, started_at, time.time() >= started_at + delay_s, [])
                found.setdefault(name, family).members.append(process)
        return found

    def stop(self, names: Collection[str]) -> None:
        """Only each family's eldest is asked, so that it can close its own children in good order."""
        for _ in range(_STOP_ROUNDS):  # One that is just starting can fork between a look and a signal.
            members = [process for name, family in self.find().items() if name in names for process in family.members]
            if not members:
                return
            eldest, everyone = [], set(members)
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    everyone.update(process.children(recursive=True))
                    if process.parent() not in members:
                        eldest.append(process)
            end_all(eldest, everyone)


def end_all(asked: Iterable[psutil.Process], everyone: Collection[psutil.Process]) -> None:
    """Ask some to stop, and kill whoever is left after a grace period."""
    for process in asked:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    for process in _survivors(everyone):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    _survivors(everyone)


def _survivors(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    deadline = time.monotonic() + _GRACE_S
    while (processes := [p for p in processes if _alive(p)]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return list(processes)


def _alive(process: psutil.Process) -> bool:
    # An orphan stays a zombie for ever in a container whose first process reaps nothing.
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
