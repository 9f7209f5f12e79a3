"""Rows with gaps, for criteria that have no bin to put them in.

One pass over the columns with gaps sums their powers, and what the test needs of the target and the
weights on the rows that each has. Each is then tested as if those rows were all the data.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import divisor
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.data.row_edits import Filling
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse
from dimpipe.learners.scoring.metrics import ratio
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.filter.higher_moments import HigherMoments
from dimpipe.selection.filter.significance import DEFAULT_FDR, Association, f_pvalues
from dimpipe.stats.class_sums import ClassSums
from dimpipe.stats.column_stats import ColumnStats, column_stats
from dimpipe.stats.columns import StackedRows


@dataclass(frozen=True, eq=False)
class GappyData(LabelledData):
    """`rows` has its column's mean in each gap, which speaks for no class and no direction.

    A criterion that scores columns alone then corrects for the gaps, from the other fields.
    """

    original: Dataset
    stats: ColumnStats
    means: Array

    @classmethod
    def of(cls, labelled: LabelledData) -> Self:
        """One pass."""
        data = labelled.dataset.allowing_missing()
        stats, dtype, width = column_stats(data), data.float_dtype, data.shape[1]
        # Clipping keeps a constant column constant, whatever the rounding of its sum.
        means = np.clip(stats.total / divisor(stats.present), stats.lowest, stats.highest)
        means = np.nan_to_num(means)
        density = data.density if stays_sparse(data) else None
        row_bytes = round(16 * width * (1 if density is None else density))
        filling = RowMap(Filling(means, dtype), width, dtype, density, row_bytes)
        rows = StackedRows((data.mapped(filling, data.columns),))
        return cls(rows, labelled.target, data, stats, means, weights=labelled.weights)

    @property
    def gappy(self) -> Array:
        """The features that have gaps."""
        return np.flatnonzero(self.stats.missing)


def association_of(labelled: LabelledData) -> Association:
    complete = Association.of(labelled)
    if not isinstance(labelled, GappyData):
        return complete
    return _GappyAssociation.joining(complete, _OnOwnRows.of(labelled, complete), labelled.gappy)


@dataclass(eq=False)
class _Sums:
    """Over each column's own rows, of u = (x - mean) / range. Columns are on the last axis."""

    powers: Array
    """Of u to the powers 1 to 5: weighted, and then with each row counted once."""
    products: Array
    """The weighted sum of u in each class, or of u times a standardized target."""
    labels: Array
    """Of each of `_label_terms`."""
    inner: Array
    """The least value above the minimum, and minus the greatest below the maximum."""

    def __iadd__(self, other: Self) -> Self:
        self.powers += other.powers
        self.products += other.products
        self.labels += other.labels
        np.fmin(self.inner, other.inner, out=self.inner)
        return self


def _label_terms(y: Array, n_classes: int, weights: Array) -> Array:
    """Terms x rows. For each class its rows, weights and their squares; or powers of a target."""
    if n_classes:
        members = y == np.arange(n_classes)[:, None]
        return np.vstack([members, members * weights, members * weights**2])
    powers = y ** np.arange(6)[:, None]
    return np.vstack([np.ones(len(y)), powers * weights, powers[:3] * weights**2])


def _summarize(
    y: Any, n_classes: int, target: HigherMoments | None, ends: Array, block: Block
) -> _Sums:
    (low, mean, high), x, y = ends, block.dense(), np.asarray(y[block.rows])
    weights = np.ones(len(x)) if block.weights is None else block.weights
    if target is not None:
        y = (y - target.mean) / target.std
    present, terms = ~np.isnan(x), _label_terms(y, n_classes, weights)
    u = np.where(present, x - mean, 0) / divisor(high - low)
    power, both, powers = u, np.array([weights, np.ones(len(x))]), []
    for _ in range(5):
        powers.append(both @ power)
        power = power * u
    outputs = terms[n_classes : 2 * n_classes] if n_classes else terms[2:3]
    above = x.min(axis=0, where=x > low, initial=np.inf)
    below = x.max(axis=0, where=x < high, initial=-np.inf)
    return _Sums(np.stack(powers, 1), outputs @ u, terms @ present, np.array([above, -below]))


@dataclass(frozen=True, eq=False)
class _OnOwnRows:
    """As in `Association`, but each column has rows of its own. Columns are on the last axis."""

    columns: HigherMoments
    totals: Array
    r_squared: Array
    tested: Array
    n_rows: Array
    sizes: ClassSums | None = None
    target: HigherMoments | None = None

    @classmethod
    def of(cls, data: GappyData, complete: Association) -> Self:
        gappy, n_classes, target = data.gappy, data.n_classes, complete.numeric_target
        ends = np.nan_to_num([data.stats.lowest, data.means, data.stats.highest])[:, gappy]
        terms = max(3 * n_classes, 10)
        summary = 8 * len(gappy) * (12 + 2 * terms)
        footprint = Footprint(48, 24 * terms, summary, finish=4 * summary, densifies=True)
        summarize = partial(_summarize, data.y, n_classes, target, ends)
        original = data.original.select_columns(gappy)
        sums = reduce_blocks(original, summarize, footprint, label="columns with gaps")
        extremes = np.array([ends[0], sums.inner[0], -sums.inner[1], ends[2]])

        def moments(powers: Array, total: Array) -> HigherMoments:
            products = sums.products * (ends[2] - ends[0])
            return HigherMoments.of_means(extremes, ends[1], powers / divisor(total), products)

        all_rows = ClassSums.of(data.y, data.weights, n_classes)
        if target is not None:
            columns = moments(sums.powers[0], sums.labels[1])
            return cls._of_numbers(columns, sums.labels, target, all_rows.whole)
        rows, totals, squares = np.split(sums.labels, 3)
        columns = moments(sums.powers[0], totals.sum(axis=0))
        columns = replace(columns, unweighted=moments(sums.powers[1], rows.sum(axis=0)))
        # The heaviest row of a class may be absent, which only makes the test more cautious.
        largest = np.minimum(all_rows.largest[:, None], np.sqrt(squares))
        return cls._of_classes(columns, ClassSums(rows, totals, squares, largest, all_rows.whole))

    @classmethod
    def _of_classes(cls, columns: HigherMoments, sizes: ClassSums) -> Self:
        means, shares = ratio(columns.products, sizes.totals), []
        for counts in (sizes.totals, sizes.effective_sizes):
            n_rows = counts.sum(axis=0)
            deviations = means - ratio((counts * means).sum(axis=0), n_rows)
            shares.append(np.minimum(ratio((counts * deviations**2).sum(axis=0), n_rows), 1))
        return cls(columns, sizes.totals, shares[0], shares[1], n_rows, sizes=sizes)

    @classmethod
    def _of_numbers(
        cls, columns: HigherMoments, labels: Array, whole_target: HigherMoments, whole: bool
    ) -> Self:
        # The target's extremes over all rows bound those over a column's own.
        (low, high), gap = whole_target.standardized[:2, 0], whole_target.end_gap[0]
        total = labels[1]
        extremes = np.tile([[low], [low + gap], [high - gap], [high]], len(total))
        powers = labels[2:7] / divisor(total) / (high - low) ** np.arange(1, 6)[:, None]
        target = HigherMoments.of_means(extremes, 0 * total, powers, 0 * total[None])
        n_rows, (squares, linear, quadratic) = total, labels[7:]
        if not whole:
            spread = quadratic - 2 * target.mean * linear + target.mean**2 * squares
            n_rows = ratio(total**2, np.maximum(squares, ratio(spread, target.std**2)))
        columns = replace(columns, products=ratio(columns.products, target.std))
        r_squared = np.minimum(ratio(columns.products[0], total) ** 2, 1)
        mean = whole_target.mean + whole_target.std * target.mean
        target = replace(target, mean=mean, std=whole_target.std * target.std)
        return cls(columns, total[None], r_squared, r_squared, n_rows, target=target)

    @cached_property
    def degrees(self) -> Array:
        """The model's and the residual's. Either may be 0."""
        fitted = 2 + 0 * self.n_rows if self.sizes is None else (self.totals > 0).sum(axis=0)
        return np.array([fitted - 1, self.n_rows - fitted])

    def alone(self, at: int) -> Association:
        """One column, with its own rows for all the data."""
        columns = self.columns.select([at])
        if self.sizes is None:
            assert self.target is not None
            target, total = self.target.select([at]), self.totals[0, at]
            return Association.of_numbers(columns, target, total, self.n_rows[at])
        found, sizes = self.totals[:, at] > 0, self.sizes
        each = (one[found, at] for one in (sizes.rows, sizes.totals, sizes.squares, sizes.largest))
        rows, totals, squares, largest = each
        columns = replace(columns, products=columns.products[found])
        own = ClassSums(rows, totals, squares, largest, sizes.whole)
        return Association.of_classes(columns, own)


@dataclass(frozen=True, eq=False, kw_only=True)
class _GappyAssociation(Association):
    complete: Association
    """Right for the columns that have no gaps."""
    present: _OnOwnRows
    gappy: Array
    """The numbers of the variables that `present` describes."""

    @classmethod
    def joining(cls, complete: Association, present: _OnOwnRows, features: Array) -> Self:
        variables = complete.variables
        gappy, width = np.searchsorted(variables.first, features), variables.starts[-1]

        def by_feature(whole: Any, own: Any, *names: str) -> Any:
            arrays = {one: (getattr(whole, one), getattr(own, one)) for one in names}
            return replace(
                whole, **{k: _put(a, width, features, b) for k, (a, b) in arrays.items()}
            )

        given = {one.name: getattr(complete, one.name) for one in fields(complete)}
        testable = (present.degrees >= 1).all(axis=0)
        for name in ("r_squared", "tested"):
            given[name] = _put(
                given[name], len(variables), gappy, getattr(present, name) * testable
            )
        given["totals"] = _put(complete.totals, width, features, present.totals)
        given["columns"] = by_feature(complete.columns, present.columns, "std", "products")
        if present.target is not None:
            whole = complete.numeric_target
            given["numeric_target"] = by_feature(whole, present.target, "mean", "std")
        return cls(**given, complete=complete, present=present, gappy=gappy)

    @property
    def rows_tested(self) -> Array:
        return _put(self.complete.rows_tested, len(self.variables), self.gappy, self.present.n_rows)

    @cached_property
    def _degrees(self) -> Array:
        own = np.maximum(self.present.degrees, 1)
        return _put(self.complete._degrees, len(self.variables), self.gappy, own)

    def _test(self, fdr: float) -> tuple[Array, Array]:
        (corrected, pvalues), gappy = self.complete._test(fdr), self.gappy
        pvalues[gappy] = f_pvalues(self.tested[gappy], self._degrees[:, gappy])
        for at in np.flatnonzero(pvalues[gappy] <= max(fdr, DEFAULT_FDR)).tolist():
            [pvalues[gappy[at]]] = self.present.alone(at).pvalues(fdr)
        return corrected, pvalues


def _put(values: Array, width: int, at: Array, own: Array) -> Array:
    """`values` for each of `width` columns on the last axis, but `own` for those `at`."""
    joined = np.array(np.broadcast_to(values, (*np.shape(values)[:-1], width)), float)
    joined[..., at] = own
    return joined
