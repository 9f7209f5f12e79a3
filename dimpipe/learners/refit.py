"""Any scikit-learn-style estimator, fitted afresh for each subset and fold."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.arrays.points import as_dense
from dimpipe.learners.clusters import SILHOUETTE_ROWS, mean_silhouettes, silhouettes
from dimpipe.learners.in_memory import InMemory, SplitValues
from dimpipe.learners.native import (
    as_codes,
    declare_categories,
    on_threads,
    takes_categories,
    takes_gaps,
)
from dimpipe.learners.outputs import Observer, observed
from dimpipe.learners.problem import FitError, LearningProblem, Scores, SubsetFamily
from dimpipe.learners.scoring.logits import EPSILON, score_model
from dimpipe.learners.scoring.metrics import (
    AUCS,
    AVERAGE_PRECISION,
    BRIER,
    FROM_ERRORS,
    LOG_LOSS,
    is_from_predictions,
)
from dimpipe.stats.sampling import draw_rows

# The subset's own rows, and the copies that scikit-learn's estimators commonly make.
_COPIES = 4


class Refit(InMemory):
    method = "by a fit for each subset and fold"
    tasks_per_thread = 25

    def __init__(self, problem: LearningProblem, estimator: Any, *, sparse: bool = False) -> None:
        if takes_gaps(estimator):
            problem = replace(problem, rows=problem.rows.allowing_missing())
        first, category_of = problem.rows.parts[0], None
        if first.schema and first.categories and not sparse and takes_categories(estimator):
            category_of = first.schema.category_of
        super().__init__(problem, partial(_score_family, estimator, category_of), sparse=sparse)

    def task_bytes(self, size: int) -> int:
        columns = 2 * self.problem.n_classes + (1 if self.sparse else size)
        return 8 * _COPIES * self.problem.rows.shape[0] * columns


def _score_family(
    estimator: Any,
    category_of: Array | None,
    problem: LearningProblem,
    split: SplitValues,
    family: SubsetFamily,
) -> Scores:
    from sklearn import clone, config_context

    scores, estimator = [], clone(estimator)
    with on_threads(estimator, 1):
        for member, columns in enumerate(family.members):
            train, test, categories = split.train[columns], split.test[columns], list[int]()
            if category_of is not None:
                train, categories = as_codes(train, category_of[family.subset(member)])
                test, _ = as_codes(test, category_of[family.subset(member)])
            # Values were checked as they were read, and the first fit checks the parameters.
            checks = config_context(assume_finite=True, skip_parameter_validation=member > 0)
            with checks, as_fit_error(member):
                model, rows = clone(estimator), as_rows(train)
                fit_model(model, problem, rows, split.y_train, split.train_weights, categories)
                score = score_fitted if problem.observer is None else _score_observed
                found = score(model, problem, split, as_rows(test))
            if not np.isfinite(found.values).all():
                raise FitError(member, f"its {problem.scoring} is not a number. Use fewer folds.")
            scores.append(found)
    return Scores.joined(scores)


@contextmanager
def as_fit_error(member: int = 0) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever another library raises
        reason = " ".join(str(error).split()).rstrip(".")
        raise FitError(member, f"{reason} ({type(error).__name__}).") from error


def as_rows(columns: Matrix) -> Matrix:
    if isinstance(columns, np.ndarray):
        return np.ascontiguousarray(columns.T)
    rows = columns.T.tocsr()
    # Many estimators take only 32-bit indices.
    rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)
    return rows


def fit_model(
    model: Any,
    problem: LearningProblem,
    rows: Matrix,
    y: Array | None,
    weights: Array | None,
    categories: list[int],
) -> None:
    """`y` is the encoded target, and `categories` are the columns that hold codes."""
    from sklearn import config_context

    classes = None if problem.target is None else problem.target.classes
    if y is not None and classes is not None:
        # The estimator sees the user's own labels, which its parameters may name.
        y = np.eye(len(classes))[y] if problem.scoring in FROM_ERRORS else classes[y]
    keywords = declare_categories(model, categories)
    if weights is not None:
        keywords |= dict.fromkeys(weight_parameters(model) or (), weights)
    with config_context(enable_metadata_routing=False):
        model.fit(rows, y, **keywords)


def score_fitted(model: Any, problem: LearningProblem, split: SplitValues, test: Matrix) -> Scores:
    """The score on `test`, which holds the split's test rows."""
    if problem.target is None:
        return score_clusters(model, test, test, problem.seed, problem.observer)
    assert split.y_train is not None and split.y_test is not None
    classes, weights = problem.target.classes, split.test_weights
    if classes is not None and problem.scoring in FROM_ERRORS:
        trained = np.bincount(split.y_train, minlength=len(classes)) > 0
        return problem.of_indicators(model.predict(test).T[None], split.y_test, trained, weights)
    if is_from_predictions(problem.scoring):
        predicted = np.asarray(model.predict(test)).reshape(1, test.shape[0])
        if classes is not None:
            predicted = _codes(predicted, classes)
        return problem.of_predictions(predicted, split.y_test, weights)
    if problem.ranks_two_classes or (
        classes is not None and problem.scoring in (LOG_LOSS, BRIER, *AUCS)
    ):
        logits = _logits(model, test, problem, np.unique(split.y_train))
        priors = problem.priors(split.y_train, split.train_weights)
        return problem.of_logits(logits[None], split.y_test, priors, weights)
    true = split.y_test if classes is None else classes[split.y_test]
    return Scores.uncounted(np.array([score_model(problem.scoring, model, test, true, weights)]))


def _score_observed(
    model: Any, problem: LearningProblem, split: SplitValues, test: Matrix
) -> Scores:
    """As `score_fitted`, and the problem's observer sees the model's outputs."""
    if problem.target is None:
        return score_fitted(model, problem, split, test)
    assert split.y_train is not None and split.y_test is not None
    classes, predicted = problem.target.classes, np.asarray(model.predict(test))
    if classes is not None and problem.scoring in FROM_ERRORS:
        return observed(problem, score_fitted(model, problem, split, test), predicted.T[None])
    values = predicted = predicted.reshape(1, test.shape[0])
    if classes is not None:
        predicted = _codes(predicted, classes)
        if problem.probabilistic or hasattr(model, "decision_function"):
            # With no scoring, probabilities come before decision values.
            unscored = replace(problem, scoring="")
            values = _logits(model, test, unscored, np.unique(split.y_train))[None]
        else:
            values = np.eye(len(classes))[predicted].mT
    if is_from_predictions(problem.scoring):
        scores = problem.of_predictions(predicted, split.y_test, split.test_weights)
    else:
        scores = score_fitted(model, problem, split, test)
    return observed(problem, scores, values, predicted)


def score_clusters(
    model: Any, assigned: Matrix, measured: Matrix, seed: int, observer: Observer | None = None
) -> Scores:
    """The silhouette, among the `measured` rows, of the clusters that the `assigned` ones get."""
    sample = draw_rows(measured.shape[0], SILHOUETTE_ROWS, seed)
    labels, rows = model.predict(assigned[sample]), measured[sample]
    if len(getattr(model, "steps", ())) > 1:  # distances are those that the clusterer saw
        rows = model[:-1].transform(rows)
    rows = np.asarray(as_dense(rows), float)
    return mean_silhouettes([silhouettes(rows - rows.mean(axis=0), labels)], sample, observer)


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
    """The model's outputs as classes x rows. For ranking, `decision_function` is preferred."""
    logits = np.full((problem.n_classes, test.shape[0]), -np.inf)
    ranks = problem.scoring in ("roc_auc", AVERAGE_PRECISION)
    by_decision = ranks and hasattr(model, "decision_function")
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
