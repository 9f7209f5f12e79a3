"""Criteria that score each column alone, from its moments and its products with the target."""

from dataclasses import replace
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.access import Access
from dimpipe.errors import DataError
from dimpipe.learners.scoring.metrics import ratio
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import Fraction, doc
from dimpipe.selection.filter.criterion import Filter, Ranking
from dimpipe.selection.filter.gaps import GappyData, association_of
from dimpipe.selection.filter.higher_moments import plan_higher_moments
from dimpipe.selection.filter.markers import Markers
from dimpipe.selection.filter.significance import DEFAULT_FDR
from dimpipe.selection.variables import Variables
from dimpipe.stats.moments import column_moments, plan_column_moments


class Variance(Filter, title="variance"):
    """Each column's variance; for a category, its indicators' total. It needs no target."""

    supervised = False
    takes_weights = True

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        data = labelled.dataset
        moments = column_moments(data)
        variances = moments.variance
        if isinstance(labelled, GappyData):
            # A gap's mean adds to the count, but not to the squares.
            variances *= max(moments.count - 1, 1) / np.maximum(labelled.stats.present - 1, 1)
        return Ranking(Variables.of(data).sum(variances))

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        return plan_column_moments(labelled.dataset)

    def uses_numba(self, labelled: LabelledData, auto_size: bool) -> bool:
        return False


class _FromAssociation(Filter):
    takes_weights = True

    def plan(self, labelled: LabelledData, size: int, auto_size: bool) -> Access:
        return plan_higher_moments(labelled)


class Correlation(_FromAssociation, title="correlation"):
    """The size of Pearson's correlation with the target; for classes, the correlation ratio."""

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        association = association_of(labelled)
        return association.ranking(np.sqrt(association.r_squared), np.sqrt)


class Cosine(_FromAssociation, title="cosine"):
    """The size of the cosine with the target; for classes, with the nearest class's indicator."""

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        association = association_of(labelled)
        columns, counts = association.columns, association.totals
        target = association.numeric_target
        centered, total = columns.products * columns.std, counts.sum(axis=0)
        if target is None:
            projections = ratio(centered + counts * columns.mean, np.sqrt(counts))
            centered_shares = 1 - ratio(counts.min(axis=0), total)
        else:
            mean, std = ratio(
                np.array([target.mean, target.std]), np.hypot(target.mean, target.std)
            )
            projections = ratio(centered * std + total * mean * columns.mean, np.sqrt(total))
            centered_shares = std**2
        centered_share = centered_shares[total.argmax()]  # a category has every row
        norms = np.sqrt(total) * np.hypot(columns.mean, columns.std)
        scores = ratio(np.abs(projections).max(axis=0), norms)[association.variables.first]

        def of_centered(r_squared: Array) -> Array:
            return np.sqrt(centered_share * r_squared)

        # A category has no zero to measure from, and is scored as a centred column would be.
        is_category = association.variables.is_category
        scores[is_category] = of_centered(association.r_squared[is_category])
        # The score alone cannot rank: any column far from zero has a large cosine with a large
        # class.
        return association.ranking(scores, of_centered)


class _Test(_FromAssociation):
    has_pvalues = True

    fdr: Annotated[
        Fraction, doc("Under n_features: auto, the false discovery rate (Benjamini-Hochberg).")
    ] = DEFAULT_FDR


class FTest(_Test, title="f_test"):
    """The F of an analysis of variance, or of a regression on a numeric target."""

    has_markers = True

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        association = association_of(labelled)
        ranking = association.ranking(association.f_statistics(), association.numeric_f, self.fdr)
        if not labelled.n_classes:
            return ranking
        return replace(
            ranking, markers=Markers.of(association.columns, association.totals, labelled)
        )


class Chi2(_Test, title="chi2"):
    """For counts: how far each class's total of a column is from its share of the rows."""

    only = "classification"

    def rank(self, labelled: LabelledData, size: int, seed: int) -> Ranking:
        data, association = labelled.dataset, association_of(labelled)
        columns = association.columns
        if (columns.minimum < 0).any():
            first = int(np.argmax(columns.minimum < 0))
            name = first if data.columns is None else f'"{data.columns[first]}"'
            raise DataError(
                f"{data.name}, column {name}: chi2 is for counts, but this column has negative "
                'values. Use "f_test", or put this step before any "standardize".'
            )
        # Pearson's statistic is n R^2 variance / mean. Shuffling the labels changes only R^2, so
        # its permutation test is that of F.
        dispersion = ratio(columns.std, columns.mean) * columns.std
        n_rows = association.n_rows
        scores = (
            association.rows_tested * association.tested * dispersion[association.variables.first]
        )
        for variable, levels in association.categories.items():
            scores[variable] = levels.statistic
        return association.ranking(scores, lambda r_squared: n_rows * r_squared, self.fdr)
