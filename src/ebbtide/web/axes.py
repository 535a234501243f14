"""Axes that start at zero and have round ticks."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ebbtide.model import words

_STEPS = 4
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY_S = 86400


@dataclass(frozen=True)
class Axis:
    """`ticks` are each a place, in percent of the axis, and a label."""

    top: float
    ticks: list[tuple[float, str]]

    def place(self, value: float) -> float:
        return round(100 * value / self.top, 2)


def amounts(most: float, label: Callable[[float], str], least_step: float = 0.0) -> Axis:
    step = max(_round_step(most or 1), least_step)
    return _axis(step * max(1, math.ceil(most / step)), step, label)


def sizes(most_bytes: float) -> Axis:
    step = 2.0 ** math.ceil(math.log2(max(most_bytes, _STEPS) / _STEPS))
    return _axis(step * max(1, math.ceil(most_bytes / step)), step, words.size)


def times(most_s: float) -> Axis:
    """It ends at `most_s`, and not at a tick."""
    most_s = max(most_s, 1)
    if step := next((step for step in _ROUND_SECONDS if step * (_STEPS + 1) >= most_s), None):
        return _axis(most_s, step, words.duration)
    return _axis(most_s, _DAY_S * max(1, _round_step(most_s / _DAY_S)), lambda at: f"{at / _DAY_S:g}d")


def _round_step(most: float) -> float:
    power = 10.0 ** math.floor(math.log10(most / _STEPS))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _STEPS >= most)


def _axis(top: float, step: float, label: Callable[[float], str]) -> Axis:
    values = [step * index for index in range(math.floor(top / step + 1e-9) + 1)]
    return Axis(top, [(round(100 * value / top, 2), label(value) if value else "0") for value in values])
