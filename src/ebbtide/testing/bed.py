"""What both suites need from the place where an adapter is tested."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


class Bed:
    """Runs on the real clock. A bed on virtual time overrides `now` and `pause`."""

    patience_s = 60.0

    def now(self) -> float:
        return time.time()

    async def pause(self) -> None:
        await asyncio.sleep(0.05)

    async def eventually(self, look: Callable[[float], Awaitable[T]], holds: Callable[[T], object]) -> T:
        deadline = self.now() + self.patience_s
        while not holds(seen := await look(self.now())):
            assert self.now() < deadline, f"still seeing {seen}"
            await self.pause()
        return seen
