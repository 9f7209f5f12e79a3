"""Scores under scikit-learn's names. The common ones come from tallies, which merge."""

from collections.abc import Callable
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


def ratio(top: Array, bottom: Array) -> Array:
    return top / np.where(bottom > 0, bottom, np.inf)


def _mean_where(values: Array, counted: Array) -> Array:
    return (values * counted).sum(-1) / counted.sum(-1)


def _matthews(hits: Array, said: Array, true: Array) -> Array:
    rows = true.sum(-1)
    spreads = (rows**2 - (said**2).sum(-1)) * (rows**2 - (true**2).sum(-1))
    return ratio(hits.sum(-1) * rows - (said * true).sum(-1), np.sqrt(spreads))


OF_CLASSES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "accuracy": lambda hits, said, true: hits.sum(-1) / true.sum(-1),
    "balanced_accuracy": lambda hits, said, true: _mean_where(ratio(hits, true), true > 0),
    "f1_macro": lambda hits, said, true: _mean_where(ratio(2 * hits, said + true), said + true > 0),
    "f1_weighted": lambda hits, said, true: _mean_where(ratio(2 * hits, said + true), true),
    "matthews_corrcoef": _matthews,
}
"""From each class's counts, on the last axis, of right answers, of predictions and of rows."""

OF_ERRORS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "r2": lambda errors, squares, rows: np.where(
        squares > 0, 1 - ratio(errors, squares), errors == 0
    ),
    "neg_mean_squared_error": lambda errors, squares, rows: -errors / rows,
    "neg_root_mean_squared_error": lambda errors, squares, rows: -np.sqrt(errors / rows),
}
"""From the sum of squared errors, the target's own sum of squares, and the number of rows."""

OF_ONE_CLASS = ("f1", "precision", "recall", "jaccard")
"""Those that scikit-learn takes for the class 1, of two."""

NEED_VARIETY = ("r2", "explained_variance", "d2_absolute_error_score", "matthews_corrcoef", *AUCS)
"""Those that have no value on rows with one target, where scikit-learn puts a constant."""

OVER_CLASSES = ("balanced_accuracy", "f1_macro", "f1_weighted")
"""Those that are mere accuracy, or no more telling, on rows of one class."""

_OF_NUMBERS = ("r2", "error", "explained_variance", "deviance")


def is_from_predictions(scoring: str) -> bool:
    return scoring in OF_CLASSES or scoring in OF_ERRORS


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
