"""Toil's installed `ClusterScaler`, with stand-ins for the cloud, the batch system and the leader that it talks to."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from peer_planners import NO_LIMIT, TOIL_TARGET_S, toil_node_shapes, toil_shape

from ebbtide.model.demand import Finished, Shape
from ebbtide.model.machine import Machine
from ebbtide.model.observation import NodeReport
from ebbtide.model.offering import Offering


@dataclass(eq=False)
class _Worker:
    """Both Toil's `Node`, which reads the real clock, and its `NodeInfo`. `workers` counts running jobs."""

    privateIP: str
    nodeType: str
    age_s: float
    workers: int

    def remainingBillingInterval(self) -> float:
        return 1 - self.age_s / 3600 % 1


class ToilPool:
    """One scaler, with Toil's default settings. After `scale`, its orders are in `added`, `ended` and `draining`."""

    def __init__(self, offerings: Sequence[Offering]) -> None:
        from toil.batchSystems.abstractBatchSystem import AbstractScalableBatchSystem
        from toil.provisioners.clusterScaler import ClusterScaler

        self.offerings = offerings
        self.added: list[tuple[str, int]] = []
        self.ended: set[str] = set()
        self.settled = False
        self._types = {shape: offering.name for shape, offering in toil_node_shapes(offerings).items()}
        self._workers: dict[str, _Worker] = {}
        self._asked: object = None
        AbstractScalableBatchSystem.register(ToilPool)
        bus = SimpleNamespace(publish=lambda message: None)
        leader = SimpleNamespace(batchSystem=self, provisioner=self, toilState=SimpleNamespace(bus=bus))
        config = SimpleNamespace(
            targetTime=TOIL_TARGET_S,
            betaInertia=0.1,
            preemptibleCompensation=0.0,
            minNodes=None,
            maxNodes=[NO_LIMIT],
            # Not the default, but simulated jobs can use all of a node's memory, under every policy.
            assume_zero_overhead=True,
        )
        self._scaler = ClusterScaler(self, leader, config)

    @property
    def draining(self) -> set[str]:
        return self._scaler.ignoredNodes

    def learn(self, jobs: Finished) -> None:
        for _ in range(jobs.count):
            self._scaler.addCompletedJob(SimpleNamespace(jobName=jobs.shape.family), jobs.run_s)

    def scale(
        self, issued: Mapping[Shape, int], machines: Iterable[Machine], reports: Mapping[str, NodeReport], now: float
    ) -> None:
        """One round of Toil's scaler thread."""
        scaler, names = self._scaler, set(self._types.values())
        self.added, self.ended = [], set()
        running = Counter({name: report.jobs for name, report in reports.items()})
        self._workers = {
            m.node_id: _Worker(m.node_id, m.offering, now - m.launched_at, running[m.node_id])
            for m in machines
            if m.offering in names
        }
        run_s = {shape: scaler.getAverageRuntime(shape.family) for shape in issued}
        question = issued, run_s, {name: running[name] for name in self._workers}
        if self.settled and question == self._asked:
            return
        self._asked, smoothed, draining = question, dict(scaler.previousWeightedEstimate), set(self.draining)

        jobs = [job for shape, count in issued.items() for job in [toil_shape(shape.resources, run_s[shape])] * count]
        by_type = Counter(worker.nodeType for worker in self._workers.values())
        counts = {shape: by_type[name] for shape, name in self._types.items()}
        wanted, misfits = scaler.getEstimatedNodeCounts(jobs, counts)
        assert not misfits
        scaler.updateClusterSize({shape: count for shape, count in wanted.items() if count or counts[shape]})

        # The same question gets the same answer once the inertia has worn off and the last answer changed nothing.
        drift = max(abs(scaler.previousWeightedEstimate[shape] - count) for shape, count in smoothed.items())
        self.settled = drift < 0.01 and not self.added and not self.ended and draining == self.draining

    # What Toil asks of a provisioner.

    def getAutoscaledInstanceShapes(self) -> dict[Any, str]:
        return self._types

    def getProvisionedWorkers(self, instance_type: str | None = None, preemptible: bool | None = None) -> list[_Worker]:
        return [worker for worker in self.getNodes(preemptible).values() if instance_type in (None, worker.nodeType)]

    def addNodes(self, nodeTypes: Collection[str], numNodes: int, preemptible: bool) -> int:
        (name,) = nodeTypes
        self.added.append((name, numNodes))
        return numNodes

    def terminateNodes(self, nodes: Iterable[_Worker]) -> None:
        self.ended.update(self._workers.pop(node.privateIP).privateIP for node in nodes)

    def retryPredicate(self, error: Exception) -> bool:
        return False

    # What Toil asks of a batch system. It keeps its own list of the nodes to ignore, which is `draining`.

    def getNodes(self, preemptible: bool | None = None, timeout: int | None = None) -> dict[str, _Worker]:
        return {} if preemptible else self._workers

    def ignoreNode(self, address: str) -> None:
        pass

    def unignoreNode(self, address: str) -> None:
        pass
