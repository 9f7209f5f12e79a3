"""Criteria from each column's moments, and its products with the target, in one pass."""

from typing import Annotated

import numpy as np

from dimpipe.engine.access import Access
from dimpipe.errors import DataError
from dimpipe.learners.scoring.metrics import ratio
from dimpipe.params import Fraction, doc
from dimpipe.selection.filter.criterion import Evidence, Filter, Ranking
from dimpipe.selection.filter.higher_moments import plan_shapes
from dimpipe.selection.filter.significance import USUAL_FDR, Association
from dimpipe.stats.moments import column_moments, plan_column_moments


class _OnePass(Filter):
    def plan(self, evidence: Evidence, size: int) -> Access:
        return plan_shapes(evidence.data, evidence.n_classes)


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
        association = Association.of(evidence)
        return association.ranking(np.sqrt(association.explained))


class Cosine(_OnePass, title="cosine"):
    """The size of the cosine with the target; for classes, with the nearest class's indicator."""

    def ranking(self, evidence: Evidence) -> Ranking:
        association, y = Association.of(evidence), evidence.y
        shapes = association.shapes
        sums = shapes.products * shapes.deviation
        if evidence.n_classes:
            counts = np.bincount(y)[:, None]
            products = (sums + counts * shapes.mean) / np.sqrt(counts)
        else:
            y = y / np.abs(y).max()
            products = (sums * y.std() + y.sum() * shapes.mean) / np.linalg.norm(y)
        lengths = np.sqrt(len(y)) * np.hypot(shapes.mean, shapes.deviation)
        # A column far from zero has a large cosine with a large class, whatever its rows hold.
        return association.ranking(ratio(np.abs(products).max(axis=0), lengths))


class _Test(_OnePass):
    tests = True

    fdr: Annotated[
        Fraction, doc("Under n_features: auto, the false discovery rate (Benjamini-Hochberg).")
    ] = USUAL_FDR


class FTest(_Test, title="f_test"):
    """The F of an analysis of variance, or of a regression on a numeric target."""

    def ranking(self, evidence: Evidence) -> Ranking:
        association = Association.of(evidence)
        return association.ranking(association.f_statistics(association.explained), self.fdr)


class Chi2(_Test, title="chi2"):
    """For counts: how far each class's total of a column is from its share of the rows."""

    only = "classification"

    def ranking(self, evidence: Evidence) -> Ranking:
        data, association = evidence.data, Association.of(evidence)
        shapes = association.shapes
        if (shapes.least < 0).any():
            first = int(np.argmax(shapes.least < 0))
            column = first if data.columns is None else f'"{data.columns[first]}"'
            raise DataError(
                f"{data.name}, column {column}: chi2 is for counts, but this column has negative "
                'values. Use "f_test", or put this step before any "standardize".'
            )
        # Pearson's statistic is the sum of squares between classes over the mean. A shuffle
        # changes neither the mean nor the variance, so one permutation test serves it and F.
        dispersion = ratio(shapes.deviation, shapes.mean) * shapes.deviation
        return association.ranking(data.shape[0] * association.explained * dispersion, self.fdr)
