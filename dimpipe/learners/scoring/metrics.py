"""Scores under scikit-learn's names. The common ones come from sums, which merge over blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from dimpipe.arrays.core import Array
from dimpipe.errors import suggestion
from dimpipe.learners.target import Task
from dimpipe.params import doc, mistake_at

SILHOUETTE = "silhouette"
LOG_LOSS, BRIER, SQUARED_ERROR = "neg_log_loss", "neg_brier_score", "neg_mean_squared_error"
AUCS = ("roc_auc", "roc_auc_ovr")
AVERAGE_PRECISION = "average_precision"


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, or 0 where bottom is not positive."""
    return top / np.where(bottom > 0, bottom, np.inf)


def _weighted_mean(values: Array, weights: Array) -> Array:
    return (values * weights).sum(-1) / weights.sum(-1)


@dataclass(frozen=True, eq=False)
class ClassCounts:
    """Counts of test rows, with the class on the last axis."""

    true_positives: Array
    n_predicted: Array
    n_true: Array

    def accuracy(self) -> Array:
        return self.true_positives.sum(-1) / self.n_true.sum(-1)

    def balanced_accuracy(self) -> Array:
        return _weighted_mean(ratio(self.true_positives, self.n_true), self.n_true > 0)

    def f1_macro(self) -> Array:
        return _weighted_mean(self._f1(), self.n_predicted + self.n_true > 0)

    def f1_weighted(self) -> Array:
        return _weighted_mean(self._f1(), self.n_true)

    def _f1(self) -> Array:
        return ratio(2 * self.true_positives, self.n_predicted + self.n_true)

    def matthews_corrcoef(self) -> Array:
        rows = self.n_true.sum(-1)
        covariance = self.true_positives.sum(-1) * rows - (self.n_predicted * self.n_true).sum(-1)
        variances = [rows**2 - (counts**2).sum(-1) for counts in (self.n_predicted, self.n_true)]
        return ratio(covariance, np.sqrt(variances[0] * variances[1]))


FROM_COUNTS = ("accuracy", "balanced_accuracy", "f1_macro", "f1_weighted", "matthews_corrcoef")
"""The scorings that are methods of `ClassCounts`."""

FROM_ERRORS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "r2": lambda errors, squares, rows: np.where(
        squares > 0, 1 - ratio(errors, squares), errors == 0
    ),
    "neg_mean_squared_error": lambda errors, squares, rows: -errors / rows,
    "neg_root_mean_squared_error": lambda errors, squares, rows: -np.sqrt(errors / rows),
}
"""Scorings of the sum of squared errors, the target's sum of squares and the number of rows."""

BINARY_SCORINGS = ("f1", "precision", "recall", "jaccard")
"""Scorings that scikit-learn computes for the class labelled 1, of two classes."""

UNDEFINED_IF_CONSTANT = (
    "r2",
    "explained_variance",
    "d2_absolute_error_score",
    "matthews_corrcoef",
    *AUCS,
)
"""Scorings that are undefined on rows that all have the same target."""

CLASS_AVERAGES = ("balanced_accuracy", "f1_macro", "f1_weighted")
"""Averages over classes, which reduce to accuracy on rows of one class."""

WITHOUT_WEIGHTS = (
    *("adjusted_mutual_info_score", "mutual_info_score", "normalized_mutual_info_score"),
    *("adjusted_rand_score", "rand_score", "fowlkes_mallows_score"),
    *("completeness_score", "homogeneity_score", "v_measure_score"),
    *("positive_likelihood_ratio", "neg_negative_likelihood_ratio"),
)
"""Scorings for which scikit-learn takes no weights."""

_OF_NUMBERS = ("r2", "error", "explained_variance", "deviance")


def is_from_predictions(scoring: str) -> bool:
    return scoring in FROM_COUNTS or scoring in FROM_ERRORS


def task_of(scoring: str | None) -> Task:
    if scoring is None or scoring == SILHOUETTE:
        return "auto"
    return "regression" if any(word in scoring for word in _OF_NUMBERS) else "classification"


def _known(scoring: str) -> str:
    if is_from_predictions(scoring) or scoring in (SILHOUETTE, LOG_LOSS, BRIER, *AUCS):
        return str(scoring)
    from sklearn.metrics import get_scorer_names

    if scoring not in (names := get_scorer_names()):
        raise mistake_at((), f'there is no scoring "{scoring}". {suggestion(scoring, names)}')
    return str(scoring)


Scoring = Annotated[
    Annotated[str, AfterValidator(_known)] | None,
    doc(
        "One of scikit-learn's names; higher is better. By default r2 for numbers, and for classes "
        "log loss; or with knn, Brier's score, and with ridge, the squared error."
    ),
]
