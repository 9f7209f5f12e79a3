"""Any scikit-learn-style estimator, fitted afresh for each subset and fold."""

from functools import partial
from typing import Any

import numpy as np

from dimpipe.algorithms.sampling import draw_rows
from dimpipe.learners.in_memory import InMemory, Split
from dimpipe.learners.metrics import SILHOUETTE, is_tallied
from dimpipe.learners.problem import Family, FitError, Problem, Scores
from dimpipe.numerics.arrays import Array

# A silhouette takes every pair of rows, so it is measured on at most this many.
_SILHOUETTE_ROWS = 2000
# The subset's own rows, and the copies that scikit-learn's estimators commonly make.
_COPIES = 4


class Refit(InMemory):
    method = "by a fit for each subset and fold"
    tasks_per_thread = 25

    def __init__(self, problem: Problem, estimator: Any) -> None:
        super().__init__(problem, partial(_score_family, estimator))

    def task_bytes(self, size: int) -> int:
        pairs = 16 * _SILHOUETTE_ROWS**2 * (self.problem.scoring == SILHOUETTE)
        return 8 * _COPIES * self.problem.rows.shape[0] * (size + self.problem.n_classes) + pairs


def _score_family(estimator: Any, problem: Problem, split: Split, family: Family) -> Scores:
    from sklearn import clone, config_context

    scores = Scores.unknown(len(family.members), 1)
    for member, columns in enumerate(family.members):
        train, test = (np.ascontiguousarray(side[columns].T) for side in (split.train, split.test))
        try:
            # Values were checked as they were read, and the first fit checks the parameters.
            with config_context(assume_finite=True, skip_parameter_validation=member > 0):
                found = _score(clone(estimator), problem, split, train, test)
        except Exception as error:  # whatever another library raises
            reason = " ".join(str(error).split()).rstrip(".")
            raise FitError(member, f"{reason} ({type(error).__name__}).") from error
        if not np.isfinite(found.values).all():
            raise FitError(member, f"its {problem.scoring} is not a number. Use fewer folds.")
        scores.put(member, found)
    return Scores(scores.values[:, 0], scores.correct[:, 0])


def _score(model: Any, problem: Problem, split: Split, train: Array, test: Array) -> Scores:
    from sklearn.metrics import get_scorer

    if problem.target is None:
        value = _silhouette(model.fit(train), test, problem.seed)
        return Scores(np.array([value]), np.array([np.nan]))
    assert split.y_train is not None and split.y_test is not None
    classes = problem.target.classes
    # The estimator sees the user's own labels, which its parameters may name.
    model.fit(train, split.y_train if classes is None else classes[split.y_train])
    if is_tallied(problem.scoring):
        predicted = np.asarray(model.predict(test)).reshape(1, len(test))
        if classes is not None:
            predicted = _codes(predicted, classes)
        return problem.of_predictions(predicted, split.y_test)
    true = split.y_test if classes is None else classes[split.y_test]
    return Scores(np.array([get_scorer(problem.scoring)(model, test, true)]), np.array([np.nan]))


def _codes(predicted: Array, classes: Array) -> Array:
    codes = np.minimum(np.searchsorted(classes, predicted), len(classes) - 1)
    if (classes[codes] != predicted).any():
        raise ValueError("it predicts values that are not among the classes")
    return codes


def _silhouette(model: Any, test: Array, seed: int) -> float:
    from sklearn.metrics import silhouette_score

    test = test[draw_rows(len(test), _SILHOUETTE_ROWS, seed)]
    clusters = model.predict(test)
    # By Rousseeuw's convention a row with no other cluster, or alone in its own, counts as 0.
    return silhouette_score(test, clusters) if 1 < len(set(clusters)) < len(test) else 0.0
