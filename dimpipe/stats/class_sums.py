"""The rows and the weights of each class, summed band by band."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import are_whole, divisor
from dimpipe.storage.labels import sum_bands


@dataclass(eq=False)
class ClassSums:
    rows: Array
    totals: Array
    """Of the weights; as are `squares` and `largest`."""
    squares: Array
    largest: Array
    whole: bool
    """Whether every weight counts repeated rows."""

    @classmethod
    def of(cls, codes: Any, weights: Any, n_classes: int) -> Self:
        """With no classes, all the rows are one, and only the length of `codes` matters."""
        return sum_bands(partial(cls._of_band, n_classes), codes, weights)

    @classmethod
    def _of_band(cls, n_classes: int, codes: Array, weights: Array | None) -> Self:
        codes, count = codes if n_classes else np.zeros(len(codes), np.intp), max(n_classes, 1)
        rows = np.bincount(codes, minlength=count)
        if weights is None:
            return cls(rows, rows * 1.0, rows * 1.0, np.ones(count), True)
        np.maximum.at(largest := np.zeros(count), codes, weights)
        totals, squares = (np.bincount(codes, one, count) for one in (weights, weights**2))
        return cls(rows, totals, squares, largest, are_whole(weights))

    def __iadd__(self, other: Self) -> Self:
        self.rows += other.rows
        self.totals += other.totals
        self.squares += other.squares
        self.largest = np.maximum(self.largest, other.largest)
        self.whole &= other.whole
        return self

    @property
    def effective_sizes(self) -> Array:
        """What each class is worth in independent rows: its total if whole, or else Kish's size."""
        return self.totals if self.whole else self.totals**2 / divisor(self.squares)

    @property
    def effective_size(self) -> float:
        """The same of all the rows."""
        total = float(self.totals.sum())
        return total if self.whole else total**2 / float(self.squares.sum())
