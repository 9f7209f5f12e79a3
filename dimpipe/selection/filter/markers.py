"""How each class differs from the rest in each column, from the sums that `f_test` has."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Columns
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.filter.higher_moments import HigherMoments
from dimpipe.selection.variables import Variables
from dimpipe.storage.labels import as_text

LEAST_UNEXPLAINED = 1e-15
"""Keeps the F and the effect size finite for a column that predicts the target perfectly."""


@dataclass(frozen=True, eq=False)
class Markers:
    """Arrays of classes x features. A category's levels have no order, so it has NaN."""

    classes: Array
    differences: Array
    """The class's mean less that of all other rows."""
    effect_sizes: Array
    """Cohen's d: the difference over the standard deviation pooled within the two sides."""

    @classmethod
    def of(cls, columns: HigherMoments, counts: Array, labelled: LabelledData) -> Self:
        """`counts` is classes x 1; or with gaps, the rows that each feature has of each class."""
        assert labelled.target is not None and labelled.target.classes is not None
        total = counts.sum(axis=0)
        counts = np.where((counts > 0) & (counts < total), counts, np.nan)
        # Standardized values sum to zero, so the other rows' sum is minus the class's.
        gaps = columns.products * (1 / counts + 1 / (total - counts))
        within = np.maximum(1 - gaps * columns.products / total, LEAST_UNEXPLAINED)
        variables = Variables.of(labelled.dataset)
        gaps[:, variables.repeat(variables.is_category)] = np.nan
        effect_sizes = gaps / np.sqrt(within * total / np.maximum(total - 2, 1))
        return cls(labelled.target.classes, gaps * columns.std, effect_sizes)

    def columns(self, features: Array) -> Columns:
        """For a table with a row for each of these features."""
        columns = {}
        for number, label in enumerate(as_text(self.classes)):
            columns[f"difference_{label}"] = self.differences[number, features]
            columns[f"effect_size_{label}"] = self.effect_sizes[number, features]
        return columns
