"""One decision for both directions: which nodes something needs, and what to buy for the rest.

Jobs, minimums, headroom and data each claim nodes in turn, from those there are before any that must be
bought. A node that nothing claims is spare.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ebbtide.model import words
from ebbtide.model.node import JOINING, Cause, Node, Phase
from ebbtide.model.observation import Observation
from ebbtide.model.offering import Offering
from ebbtide.model.resources import MEMORY
from ebbtide.model.state import Wait
from ebbtide.policy import demand
from ebbtide.policy.draft import Draft
from ebbtide.policy.fleet import Fleet
from ebbtide.policy.limits import over_limit
from ebbtide.policy.packing import Jobs, Packer, Room, capacity, cost, times
from ebbtide.policy.shopping import Basket, Purchase
from ebbtide.policy.waits import explain_wait


@dataclass(frozen=True)
class Plan:
    """`needed` and `over_limit` map node ids to reasons. `crowded`: jobs wait for a place under the limits."""

    needed: dict[str, str]
    over_limit: dict[str, str]
    purchases: list[Purchase]
    waits: list[Wait]
    crowded: bool


def make_plan(draft: Draft, fleet: Fleet, observation: Observation, offerings: Sequence[Offering]) -> Plan:
    sizing = _Sizing(draft, fleet, observation, offerings)
    sizing.keep_tied_down()
    sizing.serve_queue()
    sizing.keep_working()
    sizing.keep_minimums()
    sizing.keep_cluster_size()
    sizing.keep_data()
    return sizing.plan()


class _Sizing:
    def __init__(self, draft: Draft, fleet: Fleet, observation: Observation, offerings: Sequence[Offering]) -> None:
        self.draft, self.fleet, self.observation = draft, fleet, observation
        self.spec = draft.spec
        # A node that is being drained for a limit stays the one that goes.
        best_first = sorted(fleet.most_attached_first(), key=lambda node: node.cause is Cause.LIMIT)
        self.over = over_limit(self.spec, draft.state.total_cost(draft.now), best_first)
        self.nodes = [node for node in best_first if node.id not in self.over]
        self.rooms = {name: Room(report.workers) for name, report in fleet.static.items()}
        self.rooms |= {node.id: fleet.room(node) for node in self.nodes}
        self.needed: dict[str, str] = {}
        self.basket = Basket(draft, offerings)

        waiting = demand.waiting_jobs(draft, observation)
        self.packer = Packer(offerings, waiting)
        self.unplaced = self.packer.in_order(waiting)
        self.can_queue = demand.jobs_that_can_queue(draft, observation, offerings)
        self.on_new_nodes: Jobs = Counter()

    def unclaimed(self) -> list[Node]:
        return [node for node in self.nodes if node.id not in self.needed]

    def keep_tied_down(self) -> None:
        for node in self.fleet.staying:
            # Also over a limit: work that is tied to a cordoned node could never finish.
            if holds := self.fleet.report(node).holds:
                self.needed[node.id] = f"it {' and '.join(holds)}"
            elif self.fleet.silent(node) and node.phase is Phase.READY and node.id not in self.over:
                self.needed[node.id] = "it has gone silent, and may still be running jobs"

    def serve_queue(self) -> None:
        for name in self.fleet.static:
            self.place(name)
        for node in self.nodes:
            if node.phase in (Phase.READY, Phase.MISSING):
                self.place(node.id)
        # In the order they were bought, which repeats the packing they were bought for.
        for node in self.draft.nodes_in(*JOINING):
            if node.id not in self.over:
                self.on_new_nodes += self.place(node.id)

        cordoned = [node for node in self.nodes if node.phase is Phase.CORDONED]
        for node in cordoned:
            if self.cheaper_than_buying(node):
                self.place(node.id)
        self.unplaced -= self.can_queue
        self.buy_minimums()
        for offering, count, load in self.packer.buy(self.unplaced, self.basket.allowed):
            bought_for = times(load, count)
            self.basket.add(offering, count, f"the cheapest fit for {_describe(bought_for)}")
            self.on_new_nodes += bought_for
            self.unplaced -= bought_for
        for node in cordoned:
            self.place(node.id)

    def place(self, name: str) -> Jobs:
        if not self.unplaced:
            return Counter()
        self.rooms[name], taken = self.rooms[name].fill(self.unplaced)
        if taken and name not in self.fleet.static:
            self.needed.setdefault(name, f"{next(iter(taken))} waits for it")
        self.unplaced -= taken
        return taken

    def cheaper_than_buying(self, node: Node) -> bool:
        _, load = self.rooms[node.id].fill(self.unplaced)
        instead = sum(cost(o) * count for o, count, _ in self.packer.buy(load, self.basket.allowed))
        return cost(node.offering) <= instead

    def buy_minimums(self) -> None:
        have = Counter(node.offering.node_type for node in self.nodes)
        for name, node_type in self.spec.node_types.items():
            if short := max(0, node_type.min - have[name]):
                for offering in self.basket.add_cheapest(short, _minimum(name, node_type.min), name):
                    _, taken = Room.of(offering).fill(self.unplaced)
                    self.on_new_nodes += taken
                    self.unplaced -= taken

    def keep_working(self) -> None:
        """A busy node is spare if fuller ones have room for work like its own.

        Without this, a scheduler that spreads a trickle of jobs would keep every node from going idle.
        """
        hosts = [
            *self.fleet.static,
            *(n.id for n in self.nodes if n.id in self.needed and n.phase is Phase.READY),
        ]
        for node in self.unclaimed():
            running = self.fleet.report(node).load
            if not running or node.phase is not Phase.READY:
                continue
            hosts = [name for name in hosts if any(worker.free for worker in self.rooms[name].workers)]
            if not self.reserve(running, hosts):
                self.needed[node.id] = "it runs jobs"
                hosts.append(node.id)

    def reserve(self, jobs: Jobs, hosts: list[str]) -> bool:
        rooms = {}
        for name in hosts:
            rooms[name], taken = self.rooms[name].fill(jobs)
            if not (jobs := jobs - taken):
                self.rooms |= rooms
                return True
        return False

    def keep_minimums(self) -> None:
        have = Counter(node.offering.node_type for node in self.nodes if node.id in self.needed)
        for node in self.unclaimed():
            name = node.offering.node_type
            if have[name] < self.spec.node_types[name].min:
                self.needed[node.id] = _minimum(name, self.spec.node_types[name].min)
                have[name] += 1

    def keep_cluster_size(self) -> None:
        scaling = self.spec.scaling
        sizes = [(self.spec.limits.min_nodes, f"limits.min_nodes is {self.spec.limits.min_nodes}")]
        if not self.initial_size_reached():
            sizes.append((scaling.initial_nodes, f"scaling.initial_nodes is {scaling.initial_nodes}"))
        if scaling.target_utilization:
            in_use = sum(report.used.share_of(report.total) for report in self.observation.nodes.values())
            wanted = math.ceil(round(in_use / scaling.target_utilization, 6)) - len(self.fleet.static)
            sizes.append((wanted, f"headroom: scaling.target_utilization is {scaling.target_utilization:g}"))
        size, reason = max(sizes, key=lambda pair: pair[0])

        short = max(0, size - len(self.needed) - self.basket.count)
        kept = sorted(self.unclaimed(), key=self.cost_to_keep)[:short]
        self.needed |= {node.id: reason for node in kept}
        self.basket.add_cheapest(short - len(kept), reason, scaling.default_type)

    def cost_to_keep(self, node: Node) -> tuple[bool, bool, float]:
        """A busy node is paid for anyway."""
        return not self.fleet.report(node).jobs, node.phase is not Phase.READY, node.offering.price

    def initial_size_reached(self) -> bool:
        if not self.draft.state.initial_size_reached:
            scaling = self.spec.scaling
            joined = sum(node.ready_at is not None for node in self.nodes)
            # An initial size that the limits do not allow would otherwise hold its nodes for ever.
            as_large_as_allowed = joined == len(self.nodes) + self.basket.count and all(
                self.basket.at_limit(offering)
                for offering in self.basket.cheapest_first
                if scaling.default_type in (None, offering.node_type)
            )
            if joined >= scaling.initial_nodes or as_large_as_allowed:
                self.draft.state = replace(self.draft.state, initial_size_reached=True)
        return self.draft.state.initial_size_reached

    def keep_data(self) -> None:
        needed = self.observation.memory_needed
        if not needed:
            return
        memory = sum(report.total.get(MEMORY, 0) for report in self.fleet.static.values())
        memory += sum(self.fleet.memory(node) for node in self.nodes)
        memory += sum(p.offering.resources.get(MEMORY, 0) * p.count for p in self.basket.purchases)
        for node in reversed(sorted(self.unclaimed(), key=self.cost_to_keep)):  # noqa: C413
            if memory - self.fleet.memory(node) >= needed or not self.fleet.memory(node):
                memory -= self.fleet.memory(node)
            else:
                self.needed[node.id] = "the data that the cluster holds needs its memory"
        self.buy_memory(needed - memory)

    def buy_memory(self, short: float) -> None:
        reason = f"the data that the cluster holds needs {words.size(short)} more memory"
        while short > 0:
            counts = {
                offering: math.ceil(short / offering.resources[MEMORY])
                for offering in self.basket.cheapest_first
                if MEMORY in offering.resources and self.basket.allowed(offering)
            }
            if not counts:
                return
            best = min(counts, key=lambda offering: cost(offering) * counts[offering])
            count = int(min(counts[best], self.basket.allowed(best)))
            self.basket.add(best, count, reason)
            short -= best.resources[MEMORY] * count

    def plan(self) -> Plan:
        waits = [
            explain_wait(group, self.basket, self.unplaced, self.on_new_nodes, self.can_queue)
            for group in self.observation.waiting
        ]
        crowded = any(
            capacity(offering, shape) and self.basket.crowded_out(offering)
            for shape in self.unplaced
            for offering in self.basket.cheapest_first
        )
        return Plan(self.needed, self.over, self.basket.purchases, waits, crowded)


def _minimum(name: str, count: int) -> str:
    return f"node_types.{name}.min is {count}"


def _describe(jobs: Jobs) -> str:
    named = [f"{count:,} x {shape}" for shape, count in list(jobs.items())[:2]]
    others = sum(list(jobs.values())[2:])
    return " and ".join([*named, words.counted(others, "other job")] if others else named)
