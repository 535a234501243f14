"""The Ray scheduler, through the interface that its own autoscaler uses."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ebbtide.config.sections import Home
from ebbtide.model.errors import SchedulerError
from ebbtide.model.machine import NODE_ID
from ebbtide.model.observation import Observation
from ebbtide.model.offering import Offering
from ebbtide.schedulers.ray import commands, tokens, translation
from ebbtide.schedulers.ray.config import RayConfig
from ebbtide.schedulers.ray.gcs import Gcs, messages
from ebbtide.schedulers.ray.status import autoscaling_state

_LEAVE_S = 30.0


class RayScheduler:
    def __init__(self, config: RayConfig, home: Home, address: str) -> None:
        self.address = address
        self._config = config
        self._cluster = home.cluster
        self._token = config.token(home)
        self._gcs = Gcs(address, tokens.read(self._token))
        self._translator = translation.Translator(home.cluster)

    def worker_command(self, offering: Offering) -> Sequence[str]:
        instance_id = translation.instance_id(NODE_ID, self._cluster)
        command = commands.worker(self.address, instance_id, offering, self._token)
        return [*command, *self._config.worker_options]

    def client_environment(self) -> Mapping[str, str]:
        local = commands.STAY_ON_LOOPBACK if commands.on_loopback(self.address) else {}
        return {"RAY_ADDRESS": self.address, **local, **self._token}

    async def observe(self, now: float) -> Observation:
        return self._translator.observation(await asyncio.to_thread(self._gcs.state), now)

    async def wait_for_demand(self, timeout_s: float) -> None:
        await asyncio.sleep(timeout_s)

    async def cordon(self, node_id: str) -> None:
        for node in await self._live(node_id):
            # The group's tasks could run nowhere else. The cordon is asked for again until it shows.
            if not translation.has_bundles(node):
                await asyncio.to_thread(self._gcs.drain, node.node_id)

    async def uncordon(self, node_id: str) -> None:
        raise SchedulerError("Ray cannot undo a cordon")

    async def release(self, node_id: str) -> str | None:
        for node in await self._live(node_id):
            # One that is draining leaves by itself as soon as it is idle.
            if node.status == messages.DRAINING or not await asyncio.to_thread(self._gcs.drain_if_idle, node.node_id):
                return translation.why_busy(node)
        deadline = time.monotonic() + _LEAVE_S
        while await self._live(node_id):
            if time.monotonic() > deadline:
                return "has agreed to leave Ray, and has not left yet"
            await asyncio.sleep(0.1)
        return None

    async def show(self, status: Mapping[str, Any]) -> None:
        await asyncio.to_thread(self._gcs.report, autoscaling_state(status))

    async def close(self) -> None:
        self._gcs.close()

    async def _live(self, node_id: str) -> list[Any]:
        """Ray's nodes on this machine: more than one if Ray was restarted there a moment ago."""
        instance_id = translation.instance_id(node_id, self._cluster)
        state = await asyncio.to_thread(self._gcs.state)
        return [node for node in translation.live_nodes(state) if node.instance_id == instance_id]
