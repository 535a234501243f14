"""How many of the waiting jobs need a place of their own."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from ebbtide.model.demand import Waiting
from ebbtide.model.observation import Observation
from ebbtide.model.offering import Offering
from ebbtide.policy.draft import Draft
from ebbtide.policy.packing import Jobs, capacity


def waiting_jobs(draft: Draft, observation: Observation) -> Jobs:
    """The jobs that new room could serve, less those that a lagging queue shows although they run."""
    jobs: Jobs = Counter()
    for group in observation.waiting:
        if not group.pinned:
            jobs[group.shape] += group.count
    if observation.queue_lag_s:
        for node_id, report in observation.nodes.items():
            if node := draft.nodes.get(node_id):
                ready_at = draft.now if node.ready_at is None else node.ready_at
                if not draft.due(ready_at + observation.queue_lag_s, seen_at=observation.begun_at):
                    jobs.subtract(report.load)
    return +jobs


def jobs_that_can_queue(draft: Draft, observation: Observation, offerings: Sequence[Offering]) -> Jobs:
    """The waiting jobs that will start in time behind other jobs of their shape, so need nothing bought."""
    running = defaultdict(list)
    for report in observation.nodes.values():
        for jobs in () if report.cordoned else report.running:
            running[jobs.shape].append(jobs)
    can_queue: Jobs = Counter()
    for group in observation.waiting:
        if group.pinned or group.shape.kind not in observation.run_time_s:
            continue
        lanes = running[group.shape]
        # Jobs that overrun show the estimate wrong, and must not keep the others waiting.
        run_s = max([observation.run_time_s[group.shape.kind], *(observation.begun_at - r.since for r in lanes)])
        boot_s = min((o.boot_s for o in offerings if capacity(o, group.shape)), default=0.0)
        slack_s = max(0.0, group.since + draft.spec.scaling.target_wait_s - observation.begun_at)
        can_queue[group.shape] += group.count - _new_lanes(group, sum(r.count for r in lanes), run_s, boot_s, slack_s)
        if slack_s:
            draft.wake(draft.now + draft.spec.scaling.interval_s)
    return +can_queue


def _new_lanes(group: Waiting, lanes: int, run_s: float, boot_s: float, slack_s: float) -> int:
    """A lane runs one job after another. Those that run now get further, as they need not boot."""
    left = group.count - lanes * math.floor((boot_s + slack_s) / run_s)
    return max(0, math.ceil(left / (1 + math.floor(slack_s / run_s))))
