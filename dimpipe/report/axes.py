"""Round ticks, and where values fall along an axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from dimpipe.arrays.core import Array

Style = Literal["plain", "whole", "percent", "log"]

_MOST_INTERVALS = 6
_MARGIN = 0.04


@dataclass(frozen=True)
class Axis:
    title: str
    style: Style
    low: float
    high: float
    """Of the logarithm, in that style."""

    @classmethod
    def around(cls, title: str, values: ArrayLike, style: Style = "plain") -> Self:
        spread = np.asarray(values, float).ravel()
        spread = np.log10(spread) if style == "log" else spread
        spread = spread[np.isfinite(spread)]
        low, high = (spread.min(), spread.max()) if len(spread) else (0.0, 1.0)
        margin = _MARGIN * (high - low)
        if margin <= max(1e-9 * abs(high), 1e-300):
            margin = 1 if style == "whole" else 0.05 * abs(high) + 1e-3
        return cls(title, style, float(low - margin), float(high + margin))

    def shares(self, values: ArrayLike) -> Array:
        """How far along the axis each value lies, from 0 to 1."""
        places = np.asarray(values, float)
        places = np.log10(places) if self.style == "log" else places
        return (places - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        least = (self.high - self.low) / _MOST_INTERVALS
        least = max(least, 1) if self.style in ("whole", "log") else least
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = [10 ** (at * step) if self.style == "log" else at * step for at in counts]
        if self.style == "percent":
            labels = [f"{label}%" for label in told_apart([100 * value for value in values], 6)]
        elif self.style == "whole":
            labels = [f"{value:,.0f}" for value in values]
        else:
            labels = told_apart(values, 6)
        return list(zip(values, labels, strict=True))


def told_apart(values: Sequence[float], digits: int) -> list[str]:
    """With this many digits, or with more if two of them would look the same."""
    labels = [f"{value:,.{digits}g}" for value in values]
    return labels if len(set(labels)) == len(set(values)) else told_apart(values, digits + 1)
