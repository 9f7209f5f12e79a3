"""How many factors a correlation matrix supports, by parallel analysis (Horn, 1965).

Each eigenvalue in turn must beat the one of its rank in data whose columns are shuffled apart
(Buja and Eyuboglu, 1992). Gaussian noise would not do in its place: skewed or sparse columns
correlate strongly whenever their outliers share a row by chance. For the same reason, an
eigenvalue is not credited with what one outlying row adds to it.

Most eigenvalues are too small or too large for the shuffles to matter, and then none is made.
Tall data is not itself shuffled. One pass finds each column's outliers; a shuffle puts those in
random rows and takes the rest to be Gaussian, which can be drawn without forming any row.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import leading_eigenpairs, square_root_rows
from dimpipe.stats.column_stats import entries_where

Shuffle = Callable[[np.random.Generator], Array]

# An eigenvalue must lie this many standard deviations over the shuffles' mean.
_DEVIATIONS = 2
# The eigenvalues of a large matrix vary little, so a few shuffles estimate them well enough.
_FEWEST_SHUFFLES, _MOST_SHUFFLES, _SHUFFLING_FLOPS = 5, 40, 2e9
# A coincidence that is rarer than this is not put down to chance.
_UNLIKELY = 0.01
# An outlier lies this many standard deviations from its column's mean.
_OUTLYING = 3
# Outliers are counted in logarithmic bins of their distance, on each side of the mean.
_BINS_PER_DOUBLING, _BINS = 4, 64
# A shuffle places only a column's largest outliers: many small ones act as Gaussian noise.
_PLACED_PER_COLUMN, _PLACED_IN_ALL = 512, 2**18
_BYTES_PER_PLACED = 96


def supported_factors(correlation: Array, standardized: Dataset) -> int:
    """The number of factors. `correlation` is that of these columns, or its wide root."""
    rows, width = standardized.shape
    wide = len(correlation) < width
    square = correlation @ correlation.T if wide else correlation
    values = _eigenvalues(square)[: min(rows - 1, width)]
    gaussian = _gaussian_eigenvalues(rows - 1, width)
    possible = _leading(values > np.maximum(gaussian, 1))
    bound = _most_by_chance(rows - 1, width)
    if not possible or (not wide and values[possible - 1] > bound):
        return possible

    vectors, candidates = leading_eigenpairs(square, possible).vectors, values[:possible]
    if wide:
        shuffle: Shuffle = partial(_shuffled_gram, correlation)
        peaks = np.max(vectors**2, axis=0)
    else:
        tails = _find_tails(standardized, vectors)
        shuffle = tails.outliers(rows).shuffled_correlation
        peaks = tails.peaks / (rows - 1) / candidates
    # `peaks` is the share of each eigenvalue that its most extreme row supplies. Deduct whatever
    # exceeds the share of the most extreme among Gaussian rows.
    credited = candidates * (1 - np.maximum(peaks - 2 * np.log(rows) / rows, 0))
    if (credited > bound).all():
        return possible

    limits = _shuffled_limits(shuffle, len(square) ** 2 * width)[:possible]
    # If the earlier factors leave only noise, the next eigenvalue is that noise's largest. So it
    # must also beat the shuffles' first eigenvalue, scaled to the variance that is left.
    left = np.array([values[rank:].mean() for rank in range(possible)]) / values.mean()
    # The part of that which comes from outliers sharing a row does not shrink with the variance.
    excess = limits[0] - gaussian[0]
    limits = np.max([limits, limits[0] * left, gaussian[:possible] + excess], axis=0)
    limits = np.minimum(limits, bound)
    leading = _leading(candidates > limits)
    return int(np.count_nonzero(credited[:leading] > limits[:leading]))


def _shuffled_limits(shuffle: Shuffle, flops: int) -> Array:
    """What the eigenvalue of each rank must exceed. `flops` is the cost of one shuffle."""
    count = min(max(int(_SHUFFLING_FLOPS / flops), _FEWEST_SHUFFLES), _MOST_SHUFFLES)
    random = np.random.default_rng(0)
    null = np.array([_eigenvalues(shuffle(random)) for _ in range(count)])
    return null.mean(axis=0) + _DEVIATIONS * null.std(axis=0, ddof=1)


def outliers_footprint(data: Dataset) -> Footprint:
    """The pass for outliers. The caller adds the square matrices of a shuffle to `finish`."""
    rows, width = data.shape
    placed = width * min(_most_placed(width), rows // _OUTLYING**2)
    held = 2 * 8 * width**2  # the scatter and correlation matrices
    return Footprint(
        cell=40, summary=32 * _BINS * width, held=held, finish=_BYTES_PER_PLACED * placed
    )


def _eigenvalues(matrix: Array) -> Array:
    return np.linalg.eigvalsh(matrix)[::-1]


def _leading(mask: Array) -> int:
    """The number of true entries before the first false one."""
    return len(mask) if mask.all() else int(np.argmin(mask))


def _gaussian_eigenvalues(freedom: int, width: int) -> Array:
    """Typical eigenvalues for independent Gaussian columns: Marchenko-Pastur quantiles."""
    count, longer = sorted((freedom, width))
    ratio = count / longer
    edges = np.linspace(0, np.pi, 4097)
    angles = (edges[1:] + edges[:-1]) / 2
    density = np.sin(angles) ** 2 / (1 + ratio + 2 * np.sqrt(ratio) * np.cos(angles))
    shares = np.append(0, np.cumsum(density)) / density.sum()
    quantiles = np.interp((np.arange(count) + 0.5) / count, shares, edges)
    return (1 + ratio + 2 * np.sqrt(ratio) * np.cos(quantiles)) * longer / freedom


def _most_by_chance(freedom: int, width: int) -> float:
    """A bound on the eigenvalues of independent columns, whatever their distributions.

    At worst each column is one outlier, and k that share a row give an eigenvalue of k.
    """
    from scipy.special import pdtrc

    exceeded = freedom * pdtrc(np.arange(width + 1), width / freedom)
    return float((1 + np.sqrt(width / freedom)) ** 2 + _leading(exceeded > _UNLIKELY))


def _shuffled_gram(root: Array, random: np.random.Generator) -> Array:
    shuffled = random.permuted(root, axis=0)
    return shuffled @ shuffled.T


def _most_placed(width: int) -> int:
    return max(_PLACED_PER_COLUMN, _PLACED_IN_ALL // width)


@dataclass(frozen=True, eq=False)
class _Outliers:
    """The outliers of all columns, as distances from the mean of a column's other values."""

    rows: int
    counts: Array
    values: Array

    def shuffled_correlation(self, random: np.random.Generator) -> Array:
        """The correlation matrix of these outliers, in random rows, plus Gaussian noise."""
        width, freedom = len(self.counts), self.rows - 1
        scatter = self._shuffled_scatter(random)
        rest = np.sqrt(np.maximum(1 - scatter.diagonal() / freedom, 0))
        # Rotate the rows so that the outliers fill only the first few. That leaves noise Gaussian.
        mixed = square_root_rows(scatter)[:freedom]
        mixed += random.standard_normal(mixed.shape) * rest
        scatter = mixed.T @ mixed
        noise = _gaussian_root(freedom - len(mixed), width, random)
        noise *= rest
        scatter += noise.T @ noise
        lengths = np.sqrt(scatter.diagonal())
        scatter /= lengths
        scatter /= lengths[:, None]
        return scatter

    def _shuffled_scatter(self, random: np.random.Generator) -> Array:
        places = [random.choice(self.rows, count, replace=False) for count in self.counts]
        used, places_used = np.unique(np.concatenate(places), return_inverse=True)
        starts = np.append(0, np.cumsum(self.counts))
        shape = len(used), len(self.counts)
        placed = scipy.sparse.csc_array((self.values, places_used, starts), shape=shape)
        sums = placed.sum(axis=0)
        scatter = (placed.T @ placed).toarray()
        scatter -= np.outer(sums, sums / self.rows)
        return scatter


def _gaussian_root(rows: int, width: int, random: np.random.Generator) -> Array:
    """R of the QR factorization of so many Gaussian rows (Bartlett's decomposition)."""
    height = min(rows, width)
    root = np.triu(random.standard_normal((height, width)))
    diagonal = np.arange(height)
    root[diagonal, diagonal] = np.sqrt(random.chisquare(rows - diagonal))
    return root


@dataclass(eq=False)
class _Tails:
    """Histograms of outliers, as columns x bins.

    Bins go from the farthest inwards, alternately above and below the mean.
    """

    counts: Array
    sums: Array
    peaks: Array
    """Along each candidate axis, the largest squared score."""

    @classmethod
    def of(cls, axes: Array, block: Block) -> Self:
        peaks = np.max(block.times(axes) ** 2, axis=0)
        columns, values, copies = entries_where(block, lambda _, values: np.abs(values) > _OUTLYING)
        steps = (_BINS_PER_DOUBLING * np.log2(np.abs(values) / _OUTLYING)).astype(np.intp)
        bins = np.maximum(_BINS - 1 - steps, 0)
        cells = 2 * (columns * _BINS + bins) + np.where(values < 0, 1, 0)
        size = 2 * _BINS * block.shape[1]
        totals = (np.bincount(cells, weights, size) for weights in (copies, copies * values))
        counts, sums = (total.astype(float).reshape(-1, 2 * _BINS) for total in totals)
        return cls(counts, sums, peaks)

    def __iadd__(self, other: Self) -> Self:
        self.counts += other.counts
        self.sums += other.sums
        np.maximum(self.peaks, other.peaks, out=self.peaks)
        return self

    def outliers(self, rows: int) -> _Outliers:
        """Each column's farthest outliers, with the mean of a bin standing for its values."""
        means, most = self.sums / np.maximum(self.counts, 1), _most_placed(len(self.counts))
        reached = np.minimum(np.cumsum(self.counts, axis=1), most).astype(np.intp)
        taken, counts = np.diff(reached, axis=1, prepend=0), reached[:, -1]
        others = -np.sum(taken * means, axis=1) / (rows - counts)
        return _Outliers(rows, counts, np.repeat((means - others[:, None]).ravel(), taken.ravel()))


def _find_tails(standardized: Dataset, axes: Array) -> _Tails:
    footprint = replace(outliers_footprint(standardized), line=8 * axes.shape[1])
    return reduce_blocks(standardized, partial(_Tails.of, axes), footprint, label="outliers")
