"""Any scikit-learn-style estimator, fitted afresh for each subset and fold."""

from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily
from dimpipe.learners.scoring.logits import EPSILON, score_model
from dimpipe.learners.scoring.metrics import AUCS, BRIER, LOG_LOSS, OF_ERRORS, is_from_predictions

# The subset's own rows, and the copies that scikit-learn's estimators commonly make.
_COPIES = 4


class Refit(InMemory):
    method = "by a fit for each subset and fold"
    tasks_per_thread = 25

    def __init__(self, problem: LearningProblem, estimator: Any, *, sparse: bool = False) -> None:
        super().__init__(problem, partial(_score_family, estimator), sparse=sparse)

    def task_bytes(self, size: int) -> int:
        columns = 2 * self.problem.n_classes + (1 if self.sparse else size)
        return 8 * _COPIES * self.problem.rows.shape[0] * columns


def _score_family(
    estimator: Any, problem: LearningProblem, split: SplitValues, family: SubsetFamily
) -> Scores:
    from sklearn import clone, config_context

    scores = []
    for member, columns in enumerate(family.members):
        train, test = (_as_rows(side[columns]) for side in (split.train, split.test))
        try:
            # Values were checked as they were read, and the first fit checks the parameters.
            with config_context(assume_finite=True, skip_parameter_validation=member > 0):
                found = _score(clone(estimator), problem, split, train, test)
        except Exception as error:  # whatever another library raises
            reason = " ".join(str(error).split()).rstrip(".")
            raise FitError(member, f"{reason} ({type(error).__name__}).") from error
        if not np.isfinite(found.values).all():
            raise FitError(member, f"its {problem.scoring} is not a number. Use fewer folds.")
        scores.append(found)
    return Scores.joined(scores)


def _as_rows(columns: Matrix) -> Matrix:
    if isinstance(columns, np.ndarray):
        return np.ascontiguousarray(columns.T)
    rows = columns.T.tocsr()
    # Many estimators take only 32-bit indices.
    rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)
    return rows


def _score(
    model: Any, problem: LearningProblem, split: SplitValues, train: Matrix, test: Matrix
) -> Scores:
    assert problem.target is not None and split.y_train is not None and split.y_test is not None
    classes, weights = problem.target.classes, split.test_weights
    if classes is not None and problem.scoring in OF_ERRORS:
        indicators = split.y_train[:, None] == np.arange(len(classes))
        _fit(model, train, indicators.astype(float), split.train_weights)
        fitted = model.predict(test).T[None]
        return problem.of_indicators(fitted, split.y_test, indicators.any(axis=0), weights)
    # The estimator sees the user's own labels, which its parameters may name.
    labels = split.y_train if classes is None else classes[split.y_train]
    _fit(model, train, labels, split.train_weights)
    if is_from_predictions(problem.scoring):
        predicted = np.asarray(model.predict(test)).reshape(1, test.shape[0])
        if classes is not None:
            predicted = _codes(predicted, classes)
        return problem.of_predictions(predicted, split.y_test, weights)
    if classes is not None and problem.scoring in (LOG_LOSS, BRIER, *AUCS):
        logits = _logits(model, test, problem, np.unique(split.y_train))
        priors = problem.priors(split.y_train, split.train_weights)
        return problem.of_logits(logits[None], split.y_test, priors, weights)
    true = split.y_test if classes is None else classes[split.y_test]
    return Scores.uncounted(np.array([score_model(problem.scoring, model, test, true, weights)]))


def _fit(model: Any, rows: Matrix, labels: Array, weights: Array | None) -> None:
    from sklearn import config_context

    if weights is None:
        model.fit(rows, labels)
        return
    names = weight_parameters(model)
    assert names is not None
    with config_context(enable_metadata_routing=False):
        model.fit(rows, labels, **dict.fromkeys(names, weights))


def weight_parameters(model: Any) -> list[str] | None:
    """The keywords of `fit` that weight the rows; None if it, or any step of it, takes none."""
    from sklearn.pipeline import Pipeline

    if not isinstance(model, Pipeline):
        return ["sample_weight"] if "sample_weight" in signature(model.fit).parameters else None
    names = []
    for name, step in model.steps:
        own = [] if step in (None, "passthrough") else weight_parameters(step)
        if own is None:
            return None
        names += [f"{name}__{keyword}" for keyword in own]
    return names


def _logits(model: Any, test: Matrix, problem: LearningProblem, trained: Array) -> Array:
    """The model's outputs as classes x rows. For roc_auc, `decision_function` is preferred."""
    logits = np.full((problem.n_classes, test.shape[0]), -np.inf)
    by_decision = problem.scoring == "roc_auc" and hasattr(model, "decision_function")
    if problem.probabilistic and not by_decision:
        logits[trained] = np.log(np.maximum(model.predict_proba(test), EPSILON**2)).T
    elif (decisions := model.decision_function(test)).ndim == 1:
        logits[trained] = np.zeros(len(decisions)), decisions
    else:
        logits[trained] = decisions.T
    return logits


def _codes(predicted: Array, classes: Array) -> Array:
    codes = np.minimum(np.searchsorted(classes, predicted), len(classes) - 1)
    if (classes[codes] != predicted).any():
        raise ValueError("it predicts values that are not among the classes")
    return codes
