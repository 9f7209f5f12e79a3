"""How many factors a correlation matrix supports, by parallel analysis (Horn, 1965).

Each eigenvalue in turn must beat the one of its rank in data whose columns are shuffled apart
(Buja and Eyuboglu, 1992). Gaussian noise would not do in its place: skewed or sparse columns
correlate strongly whenever their outliers share a row by chance. For the same reason, an
eigenvalue is not credited with what one outlying row adds to it.

Most eigenvalues are too small or too large for the shuffles to matter, and then none is made.
Tall data is not itself shuffled. One pass finds each column's outliers; a shuffle puts those in
random rows and takes the rest to be Gaussian, which can be drawn without forming any row.

Whole weights are repeated rows. Fractional ones stay where they are as the values are shuffled: the
heaviest rows are drawn one by one, and the rest count as Kish's effective number of equal rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor, root_weighted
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
# So many of the heaviest rows are drawn one by one, or as many as there are columns.
_HEAVY_ROWS = 256
# A row's squared length is seldom more than this many times the mean.
_HEAVY_MARGIN = 3
# Keeps a drawn column from being constant, if none of its outliers falls in it.
_LEAST_NOISE = 1e-6


def supported_factors(correlation: Array, standardized: Dataset) -> int:
    """The number of factors. `correlation` is that of these columns, or its wide root."""
    weighting, width = standardized.weighting, standardized.shape[1]
    rows, wide = max(round(standardized.effective_size), 2), len(correlation) < width
    heavy, weights = np.zeros(0), None
    if weighting is not None and not weighting.totals.whole:
        heavy = weighting.heaviest(max(_HEAVY_ROWS, width)) / weighting.totals.total
        weights = weighting[:] if wide else None
    elif weighting is not None and wide:
        repeats = weighting[:]
        correlation = root_weighted(correlation.copy(), 1 / repeats).repeat(repeats.astype(int), 0)
    square = correlation @ correlation.T if wide else correlation
    values = _eigenvalues(square)[: min(rows - 1, width)]
    gaussian = _gaussian_eigenvalues(rows - 1, width)
    possible = _leading(values > np.maximum(gaussian, 1))
    # A row with this share of the weight adds that share of its squared length to an eigenvalue.
    bound = _most_by_chance(rows - 1, width) + _HEAVY_MARGIN * width * heavy.max(initial=0)
    if not possible or (not wide and values[possible - 1] > bound):
        return possible

    vectors, candidates = leading_eigenpairs(square, possible).vectors, values[:possible]
    if wide:
        shuffle: Shuffle = partial(_shuffled_gram, correlation, weights)
        peaks = np.max(vectors**2, axis=0)
    else:
        tails = _find_tails(standardized, vectors, fractional=len(heavy) > 0)
        shuffle = _tall_shuffle(tails, heavy, standardized)
        peaks = tails.peaks / (standardized.total_weight - 1) / candidates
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
    rows, width = round(data.total_weight), data.shape[1]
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


def _shuffled_gram(root: Array, weights: Array | None, random: np.random.Generator) -> Array:
    if weights is None:
        shuffled = random.permuted(root, axis=0)
    else:
        shuffled = root / np.sqrt(weights)[:, None]
        random.permuted(shuffled, axis=0, out=shuffled)
        shuffled -= weights @ shuffled / weights.sum()
        shuffled = root_weighted(shuffled, weights)
        shuffled /= np.sqrt(np.einsum("ij,ij->j", shuffled, shuffled))
    return shuffled @ shuffled.T


def _tall_shuffle(tails: "_Tails", heavy: Array, data: Dataset) -> Shuffle:
    """`heavy` holds the heaviest rows' shares of the weight, if weights are fractional."""
    if not len(heavy):
        return tails.outliers(round(data.total_weight)).shuffled_correlation
    light, rows = max(1 - heavy.sum(), 0), data.shape[0]
    squares = max(1 / data.effective_size - heavy @ heavy, np.finfo(float).eps)
    effective = int(np.clip(light**2 / squares, 2, rows))
    kept = effective / rows
    thinned = replace(tails, counts=tails.counts * kept, sums=tails.sums * kept)
    return partial(_with_heavy_rows, thinned.outliers(effective), tails.outliers(rows), heavy)


def _with_heavy_rows(
    light: "_Outliers", every: "_Outliers", shares: Array, random: np.random.Generator
) -> Array:
    """A shuffle of the light rows, plus heavy rows with these shares of the weight."""
    heavy = every.drawn_rows(len(shares), random)
    heavy -= shares @ heavy
    heavy = root_weighted(heavy, shares)
    scatter = light.shuffled_correlation(random)
    scatter *= max(1 - shares.sum(), 0)
    scatter += heavy.T @ heavy
    return _as_correlation(scatter)


def _as_correlation(scatter: Array) -> Array:
    lengths = np.sqrt(scatter.diagonal())
    scatter /= lengths
    scatter /= lengths[:, None]
    return scatter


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
        return _as_correlation(scatter)

    def drawn_rows(self, count: int, random: np.random.Generator) -> Array:
        """So many of the rows of a shuffle: Gaussian noise, and the outliers that fall in them."""
        width = len(self.counts)
        columns = np.repeat(np.arange(width), self.counts)
        rest = 1 - np.bincount(columns, self.values**2, width) / self.rows
        rows = random.standard_normal((count, width)) * np.sqrt(np.maximum(rest, _LEAST_NOISE))
        places = random.integers(self.rows, size=len(columns))
        fallen = places < count
        rows[places[fallen], columns[fallen]] += self.values[fallen]
        return rows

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
    def of(cls, axes: Array, fractional: bool, block: Block) -> Self:
        # A row of fractional weight is one row, however heavy; one of whole weight is several.
        scores = root_weighted(block.times(axes), block.weights if fractional else None)
        peaks = np.max(scores**2, axis=0)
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
        means, most = self.sums / divisor(self.counts), _most_placed(len(self.counts))
        reached = np.minimum(np.cumsum(self.counts, axis=1), most).astype(np.intp)
        taken, counts = np.diff(reached, axis=1, prepend=0), reached[:, -1]
        others = -np.sum(taken * means, axis=1) / (rows - counts)
        return _Outliers(rows, counts, np.repeat((means - others[:, None]).ravel(), taken.ravel()))


def _find_tails(standardized: Dataset, axes: Array, *, fractional: bool = False) -> _Tails:
    footprint = replace(outliers_footprint(standardized), line=8 * axes.shape[1])
    summarize = partial(_Tails.of, axes, fractional)
    return reduce_blocks(standardized, summarize, footprint, label="outliers")
