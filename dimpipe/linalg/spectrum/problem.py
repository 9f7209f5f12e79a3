"""What every solver is asked, and what each gives back.

A solver that reads by rows works on `x.T @ x`; one that reads by columns, on `x @ x.T`. The two
have the same eigenvalues, so each solver is written once, for a matrix of side `size`. If rows have
weights, each row of x is multiplied by the root of its own.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.data.dataset import Dataset
from dimpipe.linalg.eigen import NEGLIGIBLE, UNRESOLVABLE, Eigenpairs
from dimpipe.storage.source import Axis

TOLERANCE = 1e-4
"""The relative error allowed in each eigenvalue."""

# The direct solvers are held to this instead, if the input is float64.
_FLOAT64_DIRECT_TOLERANCE = 1e-9
# Taking the mean's share out of an uncentred eigenvalue is wrong by up to this share of it.
_CANCELLATION = 1e-13


@dataclass(frozen=True, eq=False)
class Eigenproblem:
    """Asks for the leading eigenpairs of the scatter or Gram matrix of `data`."""

    data: Dataset
    center: bool
    n_components: int | float
    """A count, or a fraction of the variance."""
    seed: int
    axis: Axis = Axis.ROWS
    """The direction of the passes: rows for the scatter matrix, columns for the Gram matrix."""
    shifts_products: bool = False
    """Whether to subtract the mean after multiplying a block: quicker, but less accurate."""
    keeps_scatter: bool = False
    """Whether to hand back the scatter matrix, if a solver finds it."""
    earlier_rows: int = 0
    """Rows that are in the dataset's moments, but no longer in the dataset."""

    @property
    def rows(self) -> int:
        return self.earlier_rows + self.data.shape[0]

    @property
    def size(self) -> int:
        return self.data.shape[1 - self.axis]

    @property
    def max_components(self) -> int:
        if isinstance(self.n_components, int):
            return self.n_components
        return min(self.rows, self.data.shape[1])

    @property
    def max_rank(self) -> int:
        """The rank that the number of rows allows. Centred rows sum to zero, which costs one."""
        return self.rows - 1 if self.center else self.rows

    @property
    def direct_tolerance(self) -> float:
        dtype = self.data.dtype
        return _FLOAT64_DIRECT_TOLERANCE if dtype.kind == "f" and dtype.itemsize >= 8 else TOLERANCE

    def with_moments(self, moments: Moments) -> Self:
        return replace(self, data=replace(self.data, moments=moments))

    def operand(self) -> Dataset:
        """The matrix x: the data, centred if the problem is. That needs its moments."""
        data = self.data
        if self.center:
            assert data.moments is not None
            if data.moments.mean.any():  # residuals are centred already
                data = data.rescaled(data.moments.mean)
        return data.shifting_products() if self.shifts_products else data

    def squares(self, moments: Moments) -> Array:
        """The sum of the squares of each column of x."""
        if self.center:
            return moments.squares
        return moments.squares + moments.count * moments.mean**2

    def out_of_range(self, moments: Moments, precision: DType) -> bool:
        """Whether products in this precision may have overflowed or underflowed."""
        return precision != FLOAT64 and not squares_suit_float32(self.squares(moments))

    def variances(self, pairs: Eigenpairs, moments: Moments) -> Array:
        """The variance of the rows along each eigenvector."""
        if self.center:
            return pairs.values / (moments.count - 1)
        if self.axis is Axis.COLUMNS:
            weighting = self.data.weighting
            roots = np.ones(self.size) if weighting is None else np.sqrt(weighting[:])
            centered = pairs.vectors - np.outer(roots, roots @ pairs.vectors / moments.count)
            return pairs.values * np.sum(centered**2, axis=0) / (moments.count - 1)
        squares = pairs.values - moments.count * (moments.mean @ pairs.vectors) ** 2
        return np.maximum(squares, 0) / (moments.count - 1)

    def count_needed(self, pairs: Eigenpairs, moments: Moments) -> int:
        """How many eigenpairs the answer needs; one more than there are, if they fall short."""
        if isinstance(self.n_components, int):
            return self.n_components
        # Beside a huge mean, a variance may be mostly rounding error. Leaving that part out can
        # only keep too many components, and the surplus is dropped later.
        error = _CANCELLATION * pairs.values / (moments.count - 1)
        return self.count_reaching(np.maximum(self.variances(pairs, moments) - error, 0), moments)

    def count_reaching(self, variances: Array, moments: Moments) -> int:
        """How many of these variances it takes to reach the fraction that was asked for."""
        wanted = self.n_components * moments.variance.sum()
        reached = int(np.searchsorted(np.cumsum(variances), wanted, side="right")) + 1
        return min(reached, self.max_components) if wanted else 1

    def needed_pairs(self, pairs: Eigenpairs, moments: Moments) -> Eigenpairs:
        return pairs.leading(self.count_needed(pairs, moments))

    def worst_error(self, pairs: Eigenpairs) -> float:
        """The largest estimated relative error of an eigenvalue that is not negligible."""
        return float(pairs.relative_errors(self.floor(pairs))[: self.max_rank].max())

    def floor(self, pairs: Eigenpairs) -> float:
        """The size under which an eigenvalue is negligible."""
        assert self.data.moments is not None
        # Without centring, the first eigenvalue may be little more than a huge mean.
        largest = min(pairs.values[0], self.data.moments.squares.sum())
        return max(NEGLIGIBLE * largest, UNRESOLVABLE * pairs.values[0])


@dataclass(frozen=True, eq=False)
class Eigensolution:
    """A solver's answer, and the moments of the columns, which its passes found too."""

    pairs: Eigenpairs
    moments: Moments
    precision: DType
    """The type in which the products were formed."""
