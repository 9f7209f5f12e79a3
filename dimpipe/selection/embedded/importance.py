"""How much a fitted model owes to each variable: by its own account, or by permutation."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.arrays.points import as_dense
from dimpipe.arrays.weights import weighted, weights_at
from dimpipe.learners.in_memory import SplitValues
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.refit import as_rows, score_clusters, score_fitted
from dimpipe.learners.scoring.metrics import WITHOUT_WEIGHTS
from dimpipe.selection.variables import Variables
from dimpipe.stats.sampling import draw_rows, draw_stratified

PERMUTED_ROWS = 5000
"""Every variable costs a prediction for each held-out row, so no more than these are used."""
# Fewer rows than this are shuffled several times.
_ENOUGH_ROWS, _MOST_REPEATS = 2000, 5


def own_importances(
    model: Any, rows: Matrix, weights: Array | None, variables: Variables
) -> Array | None:
    """From `feature_importances_`, or `coef_` times each column's spread. None if it has neither.

    A pipeline has them if its last step does, and the others keep the columns apart.
    """
    from sklearn.preprocessing import StandardScaler

    steps = getattr(model, "steps", ())
    last = model[-1] if steps else model
    of_trees = hasattr(last, "feature_importances_")
    if not (of_trees or hasattr(last, "coef_")):
        return None
    importances = np.zeros(rows.shape[1])
    seen = _passed_columns(model[:-1], rows.shape[1]) if len(steps) > 1 else slice(None)
    if seen is None:
        return None
    if of_trees:
        importances[seen] = last.feature_importances_
        return variables.sum(importances)
    rows = model[:-1].transform(rows) if len(steps) > 1 else rows
    variances = StandardScaler(with_mean=False).fit(rows, sample_weight=weights).var_
    importances[seen] = (np.atleast_2d(as_dense(last.coef_)) ** 2).sum(axis=0) * variances
    return np.sqrt(variables.sum(importances))


def _passed_columns(steps: Any, width: int) -> list[int] | None:
    """The input column that each output of a pipeline's steps is; None if they make new ones."""
    positions = {f"x{column}": column for column in range(width)}
    try:
        return [positions[name] for name in steps.get_feature_names_out(list(positions))]
    except (AttributeError, KeyError):
        return None


def permutation_rows(
    problem: LearningProblem, split: SplitValues, count: int, seed: int
) -> tuple[Array, Array, SplitValues]:
    """Among `count` test rows: those to score, those whose values they get, and their labels.

    A sample keeps more than its share of a rare class, and weights make up for that.
    """
    y, weights = split.y_test, split.test_weights
    if count <= PERMUTED_ROWS:
        at = np.tile(np.arange(count), int(np.clip(_ENOUGH_ROWS // count, 1, _MOST_REPEATS)))
        weights = weights_at(weights, at)
    elif y is not None and problem.n_classes and problem.scoring not in WITHOUT_WEIGHTS:
        at = draw_stratified(y, PERMUTED_ROWS, seed, floor=PERMUTED_ROWS)
        stands_for = np.bincount(y)[y[at]] / np.bincount(y[at])[y[at]]
        weights = weighted(stands_for, weights_at(weights, at))
    else:
        at = draw_rows(count, PERMUTED_ROWS, seed)
        weights = weights_at(weights, at)
    random = np.random.default_rng([seed, 1])
    donors = np.concatenate([random.permutation(count) for _ in range(-(-len(at) // count))])
    labels = replace(split, y_test=None if y is None else y[at], test_weights=weights)
    return at, donors[: len(at)], labels


def permutation_importances(
    model: Any,
    problem: LearningProblem,
    split: SplitValues,
    shuffled: Matrix,
    variables: Variables,
    used: Array,
) -> Array:
    """How far the score on `split.test` falls when a variable has its values from `shuffled`.

    Both are columns x rows. A category's indicators move together.
    """
    intact = as_rows(split.test)
    changed = intact.copy()

    def score(rows: Matrix) -> Array:
        if problem.target is None:
            return score_clusters(model, rows, intact, problem.seed).values
        return score_fitted(model, problem, split, rows).values.ravel()

    scores, importances = score(intact), np.zeros(len(variables))
    temperature = scores.argmax()  # there is just one, unless log loss is tempered
    for variable in used:
        start, stop = variables.starts[variable : variable + 2]
        if isinstance(changed, np.ndarray):
            changed[:, start:stop] = shuffled[start:stop].T
            fallen = score(changed)
            changed[:, start:stop] = intact[:, start:stop]
        else:
            parts = split.test[:start], shuffled[start:stop], split.test[stop:]
            fallen = score(as_rows(scipy.sparse.vstack(parts)))
        importances[variable] = scores[temperature] - fallen[temperature]
    return importances
