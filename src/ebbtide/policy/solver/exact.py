"""Small problems are solved outright: list every load worth buying, and let the integer program choose."""

import math
from functools import lru_cache

import numpy as np

from ebbtide.policy.solver.problem import Problem, Purchases
from ebbtide.policy.solver.program import Program
from ebbtide.policy.solver.rounding import shrink, take

_MOST_LOADS = 20_000
_MOST_COLUMNS = 1_500
_MOST_ITEMS = 500


def solve_exactly(problem: Problem) -> tuple[Purchases, bool] | None:
    """A solution and whether it is proven best, or None if the problem is not small."""
    if (problem.slots > 1).any() or problem.demand.sum() > _MOST_ITEMS:
        return None
    most = np.minimum(problem.demand, np.floor(1 / problem.share().min(axis=0).clip(1e-12) + 1e-9))
    if math.prod(int(n) + 1 for n in most) > _MOST_LOADS:
        return None
    return _solve_small(problem, tuple(int(n) for n in most))


# A gang or a queue that stays stuck poses the same small problem in every pass.
@lru_cache(maxsize=256)
def _solve_small(problem: Problem, most: tuple[int, ...]) -> tuple[Purchases, bool] | None:
    grid = np.indices([n + 1 for n in most]).reshape(len(most), -1).T.astype(np.float64)[1:]
    used = grid @ problem.size

    columns = Purchases.none(len(most))
    for machine, (room, fits) in enumerate(zip(problem.room, problem.fits, strict=True)):
        possible = (used <= room).all(axis=1) & ~grid[:, ~fits].any(axis=1)
        loads, free = grid[possible], room - used[possible]
        can_grow = ((free[:, None, :] >= problem.size).all(axis=2) & (loads < most) & fits).any(axis=1)
        full = loads[~can_grow]
        columns += Purchases(np.full(len(full), machine), np.ones(len(full)), full)
    program = Program(problem)
    if program.add(shrink(problem, columns)) > _MOST_COLUMNS:
        return None
    program.relax()
    counts = program.solution().counts
    proven = bool(np.allclose(counts, counts.round(), rtol=0, atol=1e-7)) or program.solve_whole()
    found = program.solution()
    return take(problem, Purchases(found.types, found.counts.round(), found.loads), part_loads=True), proven
