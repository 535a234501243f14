"""The plugin that ebbtide sends to a Dask scheduler.

It travels as source text and runs in the scheduler's own Python, so it imports only Dask and the standard
library, and speaks in plain values. Its methods run on the scheduler's event loop, where nothing else
happens between two awaits: that is what makes a report consistent and a release safe.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from time import monotonic, time
from typing import Any

from distributed.core import Status
from distributed.diagnostics.plugin import SchedulerPlugin

NAME = "ebbtide"

_READY = ("queued", "no-worker", "processing")
# What a worker answers when it gives up a task that it has not started.
_GIVEN_BACK = ("ready", "constrained", "waiting", "released", None)
# Bounds on the work done per worker and call, as the scheduler stands still meanwhile.
_LOOKAHEAD = 64
_FORGET_ABSENT_S = 3600
_PATIENCE_S = 0.5

Task = Any
Worker = Any
# A task prefix, its resource restrictions, and whether it is pinned.
Group = tuple[str, tuple[tuple[str, float], ...], bool]


class Probe(SchedulerPlugin):
    name = NAME

    def __init__(self, cluster: str, owner: str, lease_s: float) -> None:
        self.cluster = cluster
        self.owner = owner
        self.lease_s = lease_s
        self.cordoned: dict[str, float] = {}
        self.last_used: dict[str, float] = {}
        self.ready: dict[Group, dict[Task, float]] = {}
        self.group_of: dict[Task, Group] = {}
        self.pinned: dict[Task, tuple[str, ...]] = {}
        self.pins: Counter[str] = Counter()

    async def start(self, scheduler: Any) -> None:
        if earlier := scheduler.plugins.get(NAME):
            if earlier.owner != self.owner:
                raise PermissionError(earlier.owner)
            self.cordoned, self.last_used = earlier.cordoned, earlier.last_used
            earlier.unhook()
        self.scheduler = scheduler
        self.stealing = scheduler.extensions.get("stealing")
        self.news = asyncio.Event()
        self.removing = asyncio.Lock()
        self.lease = asyncio.get_running_loop().call_later(self.lease_s, self.detach)
        hooks = {"steal-response": self.on_steal_response, "worker-status-change": self.on_status_change}
        self.hooked = {op: scheduler.stream_handlers.get(op) for op in hooks}
        scheduler.stream_handlers.update(hooks)
        scheduler.handlers[NAME] = self.handle
        for task in scheduler.tasks.values():
            self.track(task, task.state)

    async def handle(self, owner: str, call: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
        if owner != self.owner:
            return None
        self.lease.cancel()
        self.lease = asyncio.get_running_loop().call_later(self.lease_s, self.detach)
        result = getattr(self, call)(**arguments)
        return {"result": await result if inspect.isawaitable(result) else result}

    def detach(self) -> None:
        """Leave the scheduler as it was. A cluster must go on working when its controller is gone."""
        for node in list(self.cordoned):
            self.uncordon(node)
        self.unhook()

    def unhook(self) -> None:
        self.lease.cancel()
        self.scheduler.plugins.pop(NAME, None)
        self.scheduler.handlers.pop(NAME, None)
        # Without a handler, a late answer to `take_back` would break the worker's connection.
        self.scheduler.stream_handlers.update({op: old or _ignore for op, old in self.hooked.items()})

    # Counting. Ready tasks are kept in groups as they change state, so a report never walks the queue.

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        self.track(self.scheduler.tasks[key], finish)
        if start == "processing" and kwargs.get("worker") in self.scheduler.workers:
            self.last_used[kwargs["worker"]] = monotonic()

    def track(self, task: Task, state: str) -> None:
        for place in self.pinned.pop(task, ()):
            self.pins[place] -= 1
        places = _pinned_to(task)
        if places and state in (*_READY, "waiting"):
            self.pinned[task] = places
            self.pins.update(places)

        since = monotonic()
        if old := self.group_of.pop(task, None):
            since = self.ready[old].pop(task)
            if not self.ready[old]:
                del self.ready[old]
        if state in _READY:
            # With work stealing off, a task stays with the worker it was given to.
            stays = bool(places) or (state == "processing" and self.stealing is None)
            group = (task.prefix.name, tuple(sorted(_needs(task).items())), stays)
            if group not in self.ready and old is None:
                self.news.set()
            self.ready.setdefault(group, {})[task] = since
            self.group_of[task] = group

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.last_used.pop(worker, None)

    def restart(self, scheduler: Any) -> None:
        for table in (self.ready, self.group_of, self.pinned, self.pins):
            table.clear()

    # Reading.

    async def wait_for_demand(self, timeout_s: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.news.wait(), timeout_s)
        return self.news.is_set()

    def report(self) -> dict[str, Any]:
        self.news.clear()
        self.pins = +self.pins
        scheduler, now = self.scheduler, monotonic()
        running = {worker: _running(worker) for worker in scheduler.workers.values()}
        started = {task for tasks in running.values() for task in tasks}
        started_in = Counter(self.group_of.get(task) for task in started)
        waiting = [
            (*group, count, now - next(since for task, since in tasks.items() if task not in started))
            for group, tasks in self.ready.items()
            if (count := len(tasks) - started_in[group])
        ]
        # Copies come and go as tasks fetch their inputs, and are no reason for more memory.
        limited = [worker for worker in running if worker.memory_limit]
        copies = sum(task.get_nbytes() * (len(task.who_has) - 1) for task in scheduler.replicated_tasks)
        return {
            "waiting": waiting,
            "workers": [self.describe(worker, tasks) for worker, tasks in running.items()],
            "run_times": {kind: scheduler.task_prefixes[kind].duration_average for kind, _, _ in self.ready},
            "data": max(0, sum(worker.nbytes for worker in limited) - copies),
        }

    def describe(self, worker: Worker, running: list[Task]) -> dict[str, Any]:
        node = self.node_of(worker)
        ages = defaultdict(list)
        for task in running:
            group = (task.prefix.name, tuple(sorted(_needs(task).items())), task in worker.long_running)
            ages[group].append(worker.executing.get(task, 0.0))
        last_used = self.last_used.get(worker.address)
        return {
            "node": node,
            "threads": worker.nthreads,
            "memory_limit": worker.memory_limit,
            "resources": dict(worker.resources),
            "running": [(*group, len(seconds), max(seconds)) for group, seconds in ages.items()],
            "open": worker.status in (Status.running, Status.init) or node in self.cordoned,
            "cordoned": node in self.cordoned,
            "holds": self.holds(worker),
            "data": worker.nbytes,
            "idle_s": None if last_used is None else monotonic() - last_used,
            "silent_s": time() - worker.last_seen,
        }

    def node_of(self, worker: Worker) -> str:
        node, _, rest = str(worker.name).partition("@")
        return node if rest.startswith(f"{self.cluster}/") else f"host {worker.host}"

    def workers_of(self, node: str) -> list[Worker]:
        return [worker for worker in self.scheduler.workers.values() if self.node_of(worker) == node]

    def holds(self, worker: Worker) -> list[str]:
        shuffles = getattr(self.scheduler.plugins.get("shuffle"), "active_shuffles", {})
        if any(worker.address in shuffle.participating_workers for shuffle in shuffles.values()):
            return ["takes part in a shuffle"]
        if any(task.state in ("processing", "memory") for task in worker.actors):
            return ["hosts an actor"]
        if self.pins[worker.address] or self.pins[worker.host]:
            return ["has tasks that can run nowhere else"]
        return []

    # Moving tasks that wait on a worker.

    def tend(self) -> None:
        workers = list(self.scheduler.workers.values())
        present = {self.node_of(worker) for worker in workers}
        for node, since in list(self.cordoned.items()):
            if node not in present and monotonic() - since > _FORGET_ABSENT_S:
                del self.cordoned[node]
        for worker in workers:
            if self.node_of(worker) in self.cordoned:
                self.take_back(worker)
        if self.stealing:
            self.spread()

    def take_back(self, worker: Worker) -> None:
        """A cordoned worker starts none of its waiting tasks, and only it knows which those are."""
        for task in worker.processing:
            if task not in worker.executing and not task.actor:
                message = {"op": "steal-request", "key": task.key, "stimulus_id": f"{NAME}-{time()}"}
                self.scheduler.worker_send(worker.address, message)

    def on_steal_response(self, *, key: Any, state: str | None, stimulus_id: str, worker: str) -> None:
        if not stimulus_id.startswith(NAME):
            (self.hooked["steal-response"] or _ignore)(key=key, state=state, stimulus_id=stimulus_id, worker=worker)
        elif state in _GIVEN_BACK and key in self.scheduler.tasks:
            self.scheduler._reschedule(key, worker, stimulus_id=stimulus_id)

    def spread(self) -> None:
        """Move tasks that wait on one worker to another that can start them now.

        Dask's own stealing evens out expected work, and counts only threads. It leaves three tasks queued
        for one GPU on a worker with four threads, while the GPUs that were bought for them stand idle.
        """
        moving = self.stealing.in_flight
        arriving = defaultdict(list)
        for task, move in moving.items():
            arriving[move["thief"]].append(task)
        running = {worker: _running(worker) for worker in self.scheduler.running}
        rooms = [_Room(worker, [*tasks, *arriving[worker]]) for worker, tasks in running.items()]
        rooms = [room for room in rooms if room.threads > 0]
        no_room: set[Group] = set()
        for victim, started in running.items():
            for task in itertools.islice(victim.processing, len(started) + _LOOKAHEAD if rooms else 0):
                group = self.group_of[task]
                if task in started or group in no_room or task in moving or task.actor or _pinned_to(task):
                    continue
                room = next((room for room in rooms if room.worker is not victim and room.fits(task)), None)
                waited_s = monotonic() - self.ready[group][task]
                if room is None:
                    no_room.add(group)
                # Once it has waited as long as its inputs take to copy, moving cannot be much worse than staying.
                elif waited_s > _PATIENCE_S + self.scheduler.get_comm_cost(task, room.worker):
                    room.take(task)
                    self.stealing.move_task_request(task, victim, room.worker)

    # Cordoning and releasing.

    def cordon(self, node: str) -> None:
        self.cordoned.setdefault(node, monotonic())
        for worker in self.workers_of(node):
            if worker.status in (Status.running, Status.paused):
                self.set_status(worker, Status.closing_gracefully)
            self.take_back(worker)

    def uncordon(self, node: str) -> None:
        if self.cordoned.pop(node, None) is not None:
            for worker in self.workers_of(node):
                if worker.status == Status.closing_gracefully:
                    self.set_status(worker, Status.running)

    def set_status(self, worker: Worker, status: Status) -> None:
        stimulus_id = f"{NAME}-{time()}"
        message = {"op": "worker-status-change", "status": status.name, "stimulus_id": stimulus_id}
        self.scheduler.worker_send(worker.address, message)
        self.scheduler.handle_worker_status_change(status, worker, stimulus_id)

    def on_status_change(self, *, status: str, worker: str, stimulus_id: str) -> None:
        """Keep a cordon on when a worker of that node joins, restarts or comes out of a pause."""
        self.news.set()  # A worker that has just joined should get its share of the waiting tasks at once.
        state = self.scheduler.workers.get(worker)
        if state and status in ("running", "paused") and self.node_of(state) in self.cordoned:
            self.set_status(state, Status.closing_gracefully)
        else:
            self.hooked["worker-status-change"](status=status, worker=worker, stimulus_id=stimulus_id)

    async def release(self, node: str) -> str | None:
        self.cordon(node)
        workers = self.workers_of(node)
        if refusal := self.at_work(workers):
            return refusal
        if any(worker.has_what for worker in workers):
            addresses = [worker.address for worker in workers]
            await self.scheduler.retire_workers(addresses, close_workers=False, remove=False)
        # Anything may have happened while the data moved. From this look to the removal, nothing can.
        async with self.removing:
            workers = self.workers_of(node)
            if node not in self.cordoned:
                return "was opened again"
            if refusal := self.at_work(workers):
                return refusal
            if any(task.who_has.issubset(workers) for worker in workers for task in worker.has_what):
                return "holds the only copy of data that no other worker can take"
            for worker in workers:
                await self.scheduler.remove_worker(worker.address, expected=True, stimulus_id=f"{NAME}-{time()}")
        return None

    def at_work(self, workers: list[Worker]) -> str | None:
        for worker in workers:
            if holds := self.holds(worker):
                return holds[0]
            if worker.processing:
                return "still has a task"
        return None


class _Room:
    """What a worker has left by Dask's own rules: a thread per task, and the resources that it names."""

    def __init__(self, worker: Worker, tasks: Iterable[Task]) -> None:
        self.worker = worker
        self.threads: int = worker.nthreads
        self.resources: dict[str, float] = dict(worker.resources)
        for task in tasks:
            self.take(task)

    def fits(self, task: Task) -> bool:
        return self.threads > 0 and all(self.resources.get(n, 0) >= need for n, need in _needs(task).items())

    def take(self, task: Task) -> None:
        self.threads -= task not in self.worker.long_running
        for name, need in _needs(task).items():
            self.resources[name] = self.resources.get(name, 0) - need


def _running(worker: Worker) -> list[Task]:
    """What runs on a worker now: what its last heartbeat named, and what it must have started since.

    By the heartbeat alone, work that a new worker has just taken would look as if it still needed a machine.
    """
    known = {task for task in worker.executing if task in worker.processing} | worker.long_running
    running, room = list(known), _Room(worker, known)
    others = (task for task in worker.processing if task not in known)
    if worker.status == Status.closing_gracefully:
        return [*running, *itertools.islice(others, worker.nthreads)]
    if worker.status == Status.running and room.threads > 0:
        for task in heapq.nsmallest(room.threads + _LOOKAHEAD, others, key=lambda task: task.priority):
            if room.fits(task):
                room.take(task)
                running.append(task)
    return running


def _needs(task: Task) -> dict[str, float]:
    return {str(name): float(amount) for name, amount in (task.resource_restrictions or {}).items()}


def _pinned_to(task: Task) -> tuple[str, ...]:
    return () if task.loose_restrictions else (*(task.worker_restrictions or ()), *(task.host_restrictions or ()))


def _ignore(**message: Any) -> None:
    pass
