"""Which columns correlate with those just before them, in time linear in their number.

Results are bands: entry `[j, d]` is of column `j` with column `j - 1 - d`. As in pandas and PLINK,
each pair is compared on the rows that have both.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.variants import ploidy_of
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import lies_by_columns
from dimpipe.errors import BudgetError
from dimpipe.stats.calls import are_calls
from dimpipe.storage.calls import narrow_form
from dimpipe.storage.source import Axis

# Products are formed for this many columns at once, or a quarter of a wide window.
_PANEL = 64
# Of a pair with gaps: its rows, both sums, both sums of squares, and the sum of products.
_SUMS = 6
# A spread under this share of the squares that it was found from is only their rounding.
_ROUNDING = 1e-12
# On fewer bytes of genotypes, as floats, BLAS is done before Numba has loaded.
_LEAST_FOR_BITS = 2**24


@dataclass(frozen=True)
class _Comparison:
    window: int
    limit: float
    gaps: bool

    def values(self, block: Block) -> Array:
        return block.dense(FLOAT64)

    def sums(self, values: Array, weights: Array | None, first: int = 0) -> Array:
        """The bands of sums over these rows; or one band and three columns, if there are no gaps.

        Columns before the `first` get no products.
        """
        weighted: Any = np.asarray if weights is None else partial(np.multiply, weights[:, None])
        if not self.gaps:
            left, rows = weighted(values), len(values) if weights is None else weights.sum()
            own = (
                np.full(values.shape[1], rows),
                left.sum(axis=0),
                np.einsum("ij,ij->j", left, values),
            )
            return np.column_stack([*own, _band(left, values, self.window, first)])
        present = (values == values).astype(FLOAT64)
        values = np.fmax(values, 0) + np.fmin(values, 0)  # several times quicker than `nan_to_num`
        squares = values**2
        pairs = [(present, present), (values, present), (present, values)]
        pairs += [(squares, present), (present, squares), (values, values)]
        return np.stack([_band(weighted(left), right, self.window, first) for left, right in pairs])

    def exceeds(self, sums: Array) -> Array:
        if self.gaps:
            rows, left, right, left_squares, right_squares, products = sums
            spreads = [_spread(rows, left, left_squares), _spread(rows, right, right_squares)]
            products = rows * products - left * right
        else:
            own, products = _spread(*sums.T[:3]) / sums[:, 0], sums[:, 3:]
            earlier = np.arange(len(own))[:, None] - 1 - np.arange(self.window)
            spreads = [own[:, None], np.where(earlier < 0, 0, own[np.maximum(earlier, 0)])]
        scale = np.sqrt(spreads[0]) * np.sqrt(spreads[1])
        return (np.abs(products) > self.limit * scale) & (scale > 0)


class _BitComparison(_Comparison):
    """Of allele counts in a byte each, which become the bits that `pair_sums` describes."""

    def values(self, block: Block) -> Array:
        counts, (rows, width) = block.raw.T, block.shape
        bits = np.zeros((width, 3, 8 * -(-rows // 64)), np.uint8)
        for least in range(3):
            bits[:, least, : -(-rows // 8)] = np.packbits(counts >= least, axis=1)
        return bits.view(np.uint64).reshape(width, -1).T

    def sums(self, values: Array, weights: Array | None, first: int = 0) -> Array:
        from dimpipe.stats.call_loops import pair_sums

        bits = np.ascontiguousarray(values.T).reshape(values.shape[1], 3, -1)
        return pair_sums(bits, self.window, first)


def _spread(rows: Array, total: Array, squares: Array) -> Array:
    spread = rows * squares - total**2
    return np.where(spread > _ROUNDING * rows * squares, spread, 0)


def _band(left: Array, right: Array, window: int, skipped: int) -> Array:
    """The products of each column of `left` with the `window` columns of `right` before it."""
    width, panel = left.shape[1], max(_PANEL, window // 4)
    band = np.zeros((width, window))
    for start in range(skipped, width, panel):
        stop, first = min(start + panel, width), max(start - window, 0)
        products = np.zeros((stop - start, window + stop - start))
        products[:, first - start + window :] = left[:, start:stop].T @ right[:, first:stop]
        down, across = products.strides
        diagonals = as_strided(products, (stop - start, window), (down + across, across))
        band[start:stop] = diagonals[:, ::-1]
    return band


@dataclass(eq=False)
class _Run:
    """Consecutive whole columns: their band, and the values at both ends, which the next meet."""

    comparison: _Comparison
    weights: Array | None
    bands: list[Array]
    head: Array
    tail: Array

    @classmethod
    def of(cls, comparison: _Comparison, block: Block) -> Self:
        values, window = comparison.values(block), comparison.window
        band = comparison.exceeds(comparison.sums(values, block.weights))
        ends = values[:, :window].copy("K"), values[:, -window:].copy("K")
        return cls(comparison, block.weights, [band], *ends)

    def __iadd__(self, other: Self) -> Self:
        comparison, window = self.comparison, self.comparison.window
        seam = comparison.sums(np.hstack([self.tail, other.head]), self.weights, self.tail.shape[1])
        theirs = np.concatenate(other.bands)
        theirs[:window] = comparison.exceeds(seam)[self.tail.shape[1] :]
        self.bands.append(theirs)
        self.head = np.hstack([self.head, other.head[:, : window - self.head.shape[1]]])
        self.tail = np.hstack([self.tail, other.tail])[:, -window:]
        return self


def _sums_of_rows(comparison: _Comparison, block: Block) -> Array:
    return comparison.sums(comparison.values(block), block.weights)


def counts_bits(data: Dataset) -> bool:
    """Whether these are diploid genotypes, and enough of them to be worth loading Numba."""
    return are_calls(data) and ploidy_of(data.var) == 2 and data.source.nbytes >= _LEAST_FOR_BITS


def _footprint(data: Dataset, window: int, axis: Axis, gaps: bool) -> Footprint:
    (rows, width), bits = data.shape, counts_bits(data)
    gaps, cell = gaps or bits, 3 if bits else 48
    band = (2 * _SUMS if gaps else 4) * 8 * window
    if axis is Axis.ROWS:
        summary = 8 * width * (_SUMS * window if gaps else window + 3)
        return Footprint(cell, summary=summary, finish=band * width, densifies=True, numba=bits)
    seam = 2 * window * (cell * rows + band)
    ends = cell * window * rows // 3
    return Footprint(
        cell, band, ends, held=2 * window * width, thread=seam, densifies=True, numba=bits
    )


def plan_correlated(data: Dataset, window: int, gaps: bool) -> Access:
    """By columns if they can be read so, and outnumber the rows or are stored together."""
    in_order = Axis.COLUMNS in data.axes and (np.diff(data.stored_columns()) > 0).all()
    suits = data.shape[1] > data.shape[0] or lies_by_columns(data.source)
    if in_order and suits and not data.sparse and data.shape[1] > 2 * window:
        try:
            return access(data, _footprint(data, window, Axis.COLUMNS, gaps), Axis.COLUMNS)
        except BudgetError:
            pass
    return access(data, _footprint(data, window, Axis.ROWS, gaps))


def correlated(data: Dataset, means: Array, window: int, limit: float, gaps: bool) -> Array:
    """A band that says which pairs correlate by more than `limit`, of either sign."""
    axis = plan_correlated(data, window, gaps).axis
    if counts_bits(data):
        rows = replace(data, source=narrow_form(data.source), moments=None)
        comparison: _Comparison = _BitComparison(window, limit, gaps=True)
    else:
        rows = replace(data.rescaled(means).allowing_missing(), moments=None)
        comparison = _Comparison(window, limit, gaps)
    footprint, label = _footprint(data, window, axis, gaps), "correlating columns"
    if axis is Axis.ROWS:
        sums = reduce_blocks(rows, partial(_sums_of_rows, comparison), footprint, label=label)
        return comparison.exceeds(sums)
    run = reduce_blocks(rows, partial(_Run.of, comparison), footprint, label=label, axis=axis)
    return np.concatenate(run.bands)


def first_of_each(band: Array) -> Array:
    """A mask of the columns that correlate with no earlier one that is itself kept."""
    kept = np.ones(len(band), bool)
    for column in np.flatnonzero(band.any(axis=1)):
        kept[column] = not kept[column - 1 - np.flatnonzero(band[column])].any()
    return kept
