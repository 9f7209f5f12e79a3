"""What every solver is asked, and what each gives back.

A solver that reads by rows works on `x.T @ x`; one that reads by columns, on `x @ x.T`. The two
have the same eigenvalues, so each solver is written once, for a matrix of side `size`.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.arrays.moments import Moments
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.linalg.eigen import NEGLIGIBLE, UNRESOLVABLE, Eigenpairs
from dimpipe.storage.source import Axis

TOLERANCE = 1e-4
FLOAT64_DIRECT_TOLERANCE = 1e-9
_CANCELLATION = 1e-13


@dataclass(frozen=True, eq=False)
class Problem:
    data: Dataset
    centre: bool
    n_components: int | float
    """A count, or a fraction of the variance."""
    seed: int
    axis: Axis = Axis.ROWS
    shifts_products: bool = False

    @property
    def size(self) -> int:
        return self.data.shape[1 - self.axis]

    @property
    def most(self) -> int:
        """The most components that the answer can have."""
        return self.n_components if isinstance(self.n_components, int) else min(self.data.shape)

    @property
    def direct_tolerance(self) -> float:
        dtype = self.data.dtype
        return FLOAT64_DIRECT_TOLERANCE if dtype.kind == "f" and dtype.itemsize >= 8 else TOLERANCE

    def knowing(self, moments: Moments) -> Self:
        return replace(self, data=replace(self.data, moments=moments))

    def operand(self) -> Dataset:
        """The data less its mean, which must be known, if the problem is centred."""
        data = self.data
        if self.centre:
            assert data.moments is not None
            data = data.rescaled(data.moments.mean)
        return data.shifting_products() if self.shifts_products else data

    def variances(self, pairs: Eigenpairs, moments: Moments) -> Array:
        """The variance of the rows along each eigenvector."""
        if self.centre:
            return pairs.values / (moments.count - 1)
        if self.axis is Axis.COLUMNS:
            return pairs.values * pairs.vectors.var(axis=0, ddof=1)
        squares = pairs.values - moments.count * (moments.mean @ pairs.vectors) ** 2
        return np.maximum(squares, 0) / (moments.count - 1)

    def count(self, pairs: Eigenpairs, moments: Moments) -> int:
        """How many eigenpairs the answer needs; one more than there are, if they fall short."""
        if isinstance(self.n_components, int):
            return self.n_components
        # A huge mean leaves only rounding in a variance; counting on none of it errs towards more.
        doubt = _CANCELLATION * pairs.values / (moments.count - 1)
        return self.count_reaching(np.maximum(self.variances(pairs, moments) - doubt, 0), moments)

    def count_reaching(self, variances: Array, moments: Moments) -> int:
        wanted = self.n_components * moments.variance.sum()
        reached = int(np.searchsorted(np.cumsum(variances), wanted, side="right")) + 1
        return min(reached, self.most) if wanted else 1

    def worst_error(self, pairs: Eigenpairs) -> float:
        # Centred rows sum to zero, so one eigenvalue of a wide matrix is known to vanish.
        rank = self.data.shape[0] - self.centre
        return float(pairs.relative_errors(self.floor(pairs))[:rank].max())

    def floor(self, pairs: Eigenpairs) -> float:
        """Eigenvalues under this are negligible. One that only holds the mean does not set it."""
        assert self.data.moments is not None
        largest = min(pairs.values[0], self.data.moments.squares.sum())
        return max(NEGLIGIBLE * largest, UNRESOLVABLE * pairs.values[0])


@dataclass(frozen=True, eq=False)
class Solution:
    pairs: Eigenpairs
    moments: Moments
    precision: DType
    """In which the products that gave it were formed."""


def lines(block: Block, axis: Axis, dtype: DType) -> Array:
    """A block's dense values, one for each of its rows, or each of its columns."""
    values = block.dense(dtype)
    return values if axis is Axis.ROWS else values.T
