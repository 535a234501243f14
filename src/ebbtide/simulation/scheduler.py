"""A scheduler on virtual time. It places jobs by its own rule, and knows nothing of the policy."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ebbtide.model.demand import Finished, Gang, Layout, Running, Shape, Waiting
from ebbtide.model.machine import NODE_ID
from ebbtide.model.observation import NodeReport, Observation, Worker
from ebbtide.model.offering import Market, Offering
from ebbtide.model.resources import CPU, Resources


@dataclass(eq=False)
class Job:
    shape: Shape
    runtime_s: float
    submitted_at: float = 0.0
    started_at: float | None = None
    node_id: str | None = None
    worker: int = 0
    starts: int = 0
    done: bool = False


@dataclass
class SimulatedNode:
    offering: Offering
    free: list[Resources]
    jobs: list[Job] = field(default_factory=list)
    holds: tuple[str, ...] = ()
    data_bytes: int = 0
    last_used_at: float | None = None
    silent_since: float | None = None

    def admits(self, shape: Shape) -> bool:
        labelled = all(constraint.allows(self.offering.all_labels) for constraint in shape.constraints)
        return labelled and (shape.spot_ok or self.offering.market is not Market.SPOT)


class SimulatedScheduler:
    """Each queued job goes to the fullest node that it fits, or to the emptiest if `spread` is set."""

    address = "simulated"

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.spread = False
        self.queue: list[Job] = []
        self.nodes: dict[str, SimulatedNode] = {}
        self.cordoned: set[str] = set()
        self.gangs: dict[Gang, list[Job]] = {}
        self.requests: tuple[tuple[Shape, int], ...] = ()
        self.finished: list[Finished] = []

    def join(self, node_id: str, offering: Offering) -> None:
        self.nodes[node_id] = SimulatedNode(offering, [offering.per_worker] * offering.workers)

    def drop(self, node_id: str) -> None:
        """Forget a node. What it was running starts again elsewhere."""
        if node := self.nodes.pop(node_id, None):
            self.queue[:0] = node.jobs

    def advance(self) -> None:
        now = self._clock()
        for node in self.nodes.values():
            for job in [job for job in node.jobs if (job.started_at or 0) + job.runtime_s <= now]:
                node.jobs.remove(job)
                node.free[job.worker] += job.shape.resources
                node.last_used_at, job.done = now, True
                self.finished.append(Finished(job.shape.kind, job.runtime_s))
        self.gangs = {gang: jobs for gang, jobs in self.gangs.items() if not self._start_gang(gang, jobs)}
        no_room: set[Shape] = set()
        waiting = []
        for job in self.queue:
            if job.shape in no_room or not self._start(job):
                no_room.add(job.shape)
                waiting.append(job)
        self.queue = waiting

    def _start_gang(self, gang: Gang, jobs: list[Job]) -> bool:
        for names in [{name} for name in self.nodes] if gang.layout is Layout.PACKED else [set(self.nodes)]:
            started: list[Job] = []
            for job in jobs:
                apart = gang.apart_from | {other.node_id for other in started if gang.layout is Layout.SPREAD}
                if self._start(job, names - apart):
                    started.append(job)
            if len(started) == len(jobs):
                return True
            for job in started:
                node = self.nodes[str(job.node_id)]
                node.jobs.remove(job)
                node.free[job.worker] += job.shape.resources
                job.node_id, job.started_at, job.starts = None, None, job.starts - 1
        return False

    def _start(self, job: Job, among: Collection[str] | None = None) -> bool:
        places = [
            (node_id, node, worker)
            for node_id, node in self.nodes.items()
            if node_id not in self.cordoned and (among is None or node_id in among) and node.admits(job.shape)
            for worker, free in enumerate(node.free)
            if free.holds(job.shape.resources)
        ]
        if not places:
            return False
        choose = max if self.spread else min
        job.node_id, node, job.worker = choose(places, key=lambda place: place[1].free[place[2]].get(CPU, 0))
        job.started_at, job.starts = self._clock(), job.starts + 1
        node.jobs.append(job)
        node.free[job.worker] -= job.shape.resources
        return True

    def worker_command(self, offering: Offering) -> Sequence[str]:
        return ["simulated-worker", NODE_ID]

    def client_environment(self) -> Mapping[str, str]:
        return {}

    async def observe(self, now: float) -> Observation:
        finished, self.finished = tuple(self.finished), []
        counts = Counter(job.shape for job in self.queue)
        since = {job.shape: job.submitted_at for job in reversed(self.queue)}
        return Observation(
            begun_at=now,
            waiting=tuple(Waiting(shape, count, since[shape]) for shape, count in counts.items()),
            nodes={node_id: self._report(node_id, node, now) for node_id, node in self.nodes.items()},
            gangs=tuple(self.gangs),
            requests=self.requests,
            finished=finished,
            memory_needed=sum(node.data_bytes for node in self.nodes.values()),
        )

    def _report(self, node_id: str, node: SimulatedNode, now: float) -> NodeReport:
        counts = Counter(job.shape for job in node.jobs)
        since = {job.shape: job.started_at or 0.0 for job in reversed(node.jobs)}
        return NodeReport(
            workers=tuple(Worker(node.offering.per_worker, free) for free in node.free),
            running=tuple(Running(shape, count, since[shape]) for shape, count in counts.items()),
            cordoned=node_id in self.cordoned,
            holds=node.holds,
            labels=node.offering.all_labels,
            data_bytes=node.data_bytes,
            last_used_at=now if node.jobs else node.last_used_at,
            last_heard_at=now if node.silent_since is None else node.silent_since,
        )

    async def wait_for_demand(self, timeout_s: float) -> None:
        """The shell moves the clock, so there is nothing to wait for."""

    async def cordon(self, node_id: str) -> None:
        self.cordoned.add(node_id)

    async def uncordon(self, node_id: str) -> None:
        self.cordoned.discard(node_id)
        self.advance()

    async def release(self, node_id: str) -> str | None:
        self.cordoned.add(node_id)
        node = self.nodes.get(node_id)
        if node is None:
            return None
        if node.holds or node.jobs:
            return node.holds[0] if node.holds else "still has a job"
        if node.data_bytes:
            heir = next((other for name, other in self.nodes.items() if name not in self.cordoned), None)
            if heir is None:
                return "holds the only copy of data that no other node can take"
            heir.data_bytes += node.data_bytes
        del self.nodes[node_id]
        return None

    async def close(self) -> None:
        self.cordoned.clear()
