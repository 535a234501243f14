"""What is wrong with the controller itself, and the log that people follow."""

import contextlib
import logging
import time
import traceback
from pathlib import Path

from ebbtide.model.errors import EbbtideError, explain
from ebbtide.model.state import Event
from ebbtide.store.database import Store

logger = logging.getLogger("ebbtide")


def log(event: Event) -> None:
    level = logging.WARNING if event.warning else logging.INFO
    logger.log(level, "%s %s: %s", event.what, event.subject, event.reason, extra={"event": event})


class Health:
    """One problem per part, each recorded when it starts, changes and ends."""

    def __init__(self, store: Store, tracebacks: Path) -> None:
        self.problems: dict[str, str] = {}
        self._store = store
        self._tracebacks = tracebacks

    def failed(self, part: str, error: Exception, consequence: str) -> None:
        message = f"{explain(error)}; {consequence}"
        if not isinstance(error, EbbtideError):
            message += f" (traceback in {self._tracebacks})"
        if self.problems.get(part) == message:
            return
        self.problems[part] = message
        if not isinstance(error, EbbtideError):
            with contextlib.suppress(OSError), self._tracebacks.open("a", errors="replace") as file:
                traceback.print_exception(error, file=file)
        self.note("problem", part, message, warning=True)

    def worked(self, part: str) -> None:
        if self.problems.pop(part, None):
            self.note("recovered", part, "it works again")

    def note(self, what: str, subject: str, reason: str, *, warning: bool = False) -> None:
        event = Event(time.time(), what, subject, reason, warning)
        log(event)
        with contextlib.suppress(EbbtideError):  # The store may be the very problem.
            self._store.record(event)
