"""Row weights as methods use them: whole ones as they are, and others scaled to a mean of 1."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import are_whole
from dimpipe.storage.labels import LONGEST_EXACT, held_if_short, in_bands, mapped_labels, sum_bands


@dataclass(frozen=True)
class WeightTotals:
    rows: int
    """The number of rows whose weight is not zero."""
    whole: bool
    """Whether each weight is a count of repeated rows."""
    unit: float
    """The given weight that counts as one row."""
    total: float
    """The sum of the weights, in that unit."""
    effective: float
    """The number of rows that a test may assume: `total` if whole, or else Kish's size."""


@dataclass(frozen=True, eq=False)
class Weighting:
    """A dataset's weights. They are summed once, when first needed, and may stay on disk."""

    given: Any

    def __getitem__(self, rows: slice) -> Array:
        return _in_units(self.totals.unit, self.given[rows])

    def scaled(self) -> Any:
        """All the weights, lazily if they lie on disk and are many."""
        return held_if_short(mapped_labels(partial(_in_units, self.totals.unit), self.given))

    @cached_property
    def totals(self) -> WeightTotals:
        counts, wholes, tops, sums, squared = np.transpose(sum_bands(_band_totals, self.given))
        rows, whole, largest = int(counts.sum()), bool(wholes.all()), float(tops.max())
        # Sums are in units of the largest weight, so that no square overflows.
        shares = tops / (largest or 1)
        total, squares = float(sums @ shares), float(squared @ shares**2)
        if whole and total * largest <= LONGEST_EXACT:
            count = round(total * largest)
            return WeightTotals(rows, True, 1.0, count, count)
        return WeightTotals(rows, False, total / rows * largest, rows, total**2 / squares)

    def heaviest(self, count: int) -> Array:
        """The largest weights, scaled."""
        largest = np.zeros(0)
        for band in in_bands(self.given):
            largest = np.sort(np.append(largest, band))[-count:]
        return largest / self.totals.unit

    def describe_tests(self) -> str:
        """What a test takes the weights to mean, for a summary."""
        totals = self.totals
        size = f"tests count the {totals.rows:,} rows as {totals.effective:,.0f}"
        if not totals.whole:
            return f"{size}, Kish's effective size under their weights"
        return f"{size}, since whole weights are repeats; divide sampling weights by their mean"

    def counted(self) -> Array:
        """A mask of the rows whose weight is not zero."""
        return held_if_short(mapped_labels(partial(np.less, 0), self.given))


def _in_units(unit: float, weights: Array) -> Array:
    return np.asarray(weights, float) / unit


def _band_totals(band: Array) -> list[tuple[Any, ...]]:
    weights = np.asarray(band, float)
    largest = float(weights.max(initial=0))
    shares = weights / (largest or 1)
    return [(np.count_nonzero(weights), are_whole(weights), largest, shares.sum(), shares @ shares)]
