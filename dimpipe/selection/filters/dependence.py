"""Criteria from each column's moments, and its products with the target, in one pass."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Self

import numpy as np

from dimpipe.algorithms.grouped import Grouping
from dimpipe.algorithms.moments import column_moments, finite, plan_column_moments
from dimpipe.core.block import Block
from dimpipe.core.budget import Footprint
from dimpipe.core.layout import Access, access
from dimpipe.core.passes import reduce_blocks
from dimpipe.declare import Fraction, doc
from dimpipe.errors import DataError
from dimpipe.learners.metrics import ratio
from dimpipe.numerics.arrays import Array
from dimpipe.numerics.moments import Moments
from dimpipe.numerics.stack import Stack
from dimpipe.selection.filters.criterion import Evidence, Filter, Ranking

# Keeps the F of a column that predicts the target perfectly finite.
_LEAST_UNEXPLAINED = 1e-15


def by_class(evidence: Evidence) -> Grouping:
    return Grouping(evidence.rows, evidence.y, evidence.n_classes, diagonal=True)


def class_moments(evidence: Evidence) -> tuple[Stack, Stack]:
    """Of each column: in each class, and over all the rows."""
    classes = by_class(evidence).stack()
    return classes, classes.pooled(np.ones((1, evidence.n_classes), bool))


@dataclass(eq=False)
class _Products:
    moments: Moments
    products: Array

    def __iadd__(self, other: Self) -> Self:
        self.moments += other.moments
        self.products += other.products
        return self


def _products_of(response: Array, block: Block) -> _Products:
    return _Products(block.column_moments(), block.transposed_times(response[block.rows, None]))


def _footprint(evidence: Evidence) -> Footprint:
    rows, width = evidence.data.shape
    return Footprint(summary=4 * 8 * width, held=8 * rows)


def _with_response(evidence: Evidence, response: Array) -> tuple[Moments, Array]:
    data, summarize = evidence.data, partial(_products_of, response)
    found = reduce_blocks(data, summarize, _footprint(evidence), label="products with the target")
    return finite(data, found.moments), found.products[:, 0]


def explained_shares(evidence: Evidence) -> Array:
    """The share of each column's variance that the classes, or a line in the target, explain."""
    if evidence.n_classes:
        classes, overall = class_moments(evidence)
        between = classes.counts @ (classes.means - overall.means) ** 2
        return np.minimum(ratio(between, (overall.squares * overall.varies)[0]), 1)
    centred = evidence.y - evidence.y.mean()
    moments, products = _with_response(evidence, centred / np.linalg.norm(centred))
    return np.minimum(ratio(products**2, moments.variance * (moments.count - 1)), 1)


class _OnePass(Filter):
    def plan(self, evidence: Evidence, size: int) -> Access:
        if evidence.n_classes:
            return by_class(evidence).plan()
        return access(evidence.data, _footprint(evidence))


class Variance(Filter, title="variance"):
    """Each column's variance. It needs no target."""

    supervised = False

    def plan(self, evidence: Evidence, size: int) -> Access:
        return plan_column_moments(evidence.data)

    def ranking(self, evidence: Evidence) -> Ranking:
        return Ranking(column_moments(evidence.data).variance)


class Correlation(_OnePass, title="correlation"):
    """The size of Pearson's correlation with the target; for classes, the correlation ratio."""

    def ranking(self, evidence: Evidence) -> Ranking:
        return Ranking(np.sqrt(explained_shares(evidence)))


class Cosine(_OnePass, title="cosine"):
    """The size of the cosine with the target; for classes, with the nearest class's indicator."""

    def ranking(self, evidence: Evidence) -> Ranking:
        if evidence.n_classes:
            classes, overall = class_moments(evidence)
            products = (np.abs(classes.means) * np.sqrt(classes.counts)[:, None]).max(axis=0)
            squares = (overall.squares + overall.counts * overall.means**2)[0]
        else:
            moments, products = _with_response(evidence, evidence.y / np.linalg.norm(evidence.y))
            squares = moments.squares + moments.count * moments.mean**2
        return Ranking(ratio(np.abs(products), np.sqrt(squares)))


class _Test(_OnePass):
    tests = True

    fdr: Annotated[
        Fraction, doc("Under n_features: auto, the false discovery rate (Benjamini-Hochberg).")
    ] = 0.05


class FTest(_Test, title="f_test"):
    """The F of an analysis of variance, or of a regression on a numeric target."""

    def ranking(self, evidence: Evidence) -> Ranking:
        from scipy.special import fdtrc

        explained = explained_shares(evidence)
        model = max(len(np.unique(evidence.y)) - 1, 1) if evidence.n_classes else 1
        residual = max(len(evidence.y) - model - 1, 1)
        scores = explained / np.maximum(1 - explained, _LEAST_UNEXPLAINED) * residual / model
        return Ranking(scores, fdtrc(model, residual, scores))


class Chi2(_Test, title="chi2"):
    """For counts: how far each class's total of a column is from its share of the rows."""

    only = "classification"

    def plan(self, evidence: Evidence, size: int) -> Access:
        return access(evidence.data, self._footprint(evidence))

    def _footprint(self, evidence: Evidence) -> Footprint:
        classes = evidence.n_classes
        return Footprint(16, 9 * classes, summary=8 * (classes + 1) * evidence.data.shape[1])

    def ranking(self, evidence: Evidence) -> Ranking:
        from scipy.special import chdtrc

        data, classes = evidence.data, evidence.n_classes
        summarize = partial(_class_totals, evidence.y, classes)
        totals = reduce_blocks(data, summarize, self._footprint(evidence), label="class totals")
        if totals[-1].any():
            first = int(np.argmax(totals[-1] > 0))
            column = first if data.columns is None else f'"{data.columns[first]}"'
            raise DataError(
                f"{data.name}, column {column}: chi2 is for counts, but this column has negative "
                'values. Use "f_test", or put this step before any "standardize".'
            )
        observed, counts = totals[:-1], np.bincount(evidence.y, minlength=classes)
        expected = np.outer(counts / counts.sum(), observed.sum(axis=0))
        scores = (ratio(observed - expected, expected) * (observed - expected)).sum(axis=0)
        return Ranking(scores, chdtrc(classes - 1, scores))


def _class_totals(codes: Array, classes: int, block: Block) -> Array:
    """A row for each class, and one more that counts negative values."""
    values = block.values(np.dtype(float))
    indicators = (codes[block.rows] == np.arange(classes)[:, None]).astype(float)
    return np.vstack([indicators @ values, (values < 0).sum(axis=0)])
