"""The score of using no column, and how much evidence a better score is."""

import math
from collections.abc import Callable

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import total_weight, weighted, weights_at
from dimpipe.learners.problem import FitError, LearningProblem
from dimpipe.learners.scoring.logits import brier_losses, log_losses
from dimpipe.learners.scoring.metrics import AUCS, BRIER, LOG_LOSS, OF_CLASSES, OF_ERRORS

# Labels are summed in bands of this many rows, so that no temporary array is as long as they are.
_BAND = 2**18
# A loss below this share of the baseline's is only rounding.
_PERFECT = 1e-12


def baseline(problem: LearningProblem) -> float:
    """The mean score over the splits of predicting the training rows' mean or class shares.

    NaN if the scoring has no value for such a prediction.
    """
    if problem.target is None:
        return 0.0  # the silhouette of a single cluster
    if problem.scoring in AUCS:
        return 0.5
    try:
        scores = _of_class_shares(problem) if problem.n_classes else _of_the_mean(problem)
    except FitError:
        return math.nan
    return float(np.mean(scores))


def evidence(
    problem: LearningProblem, base: float, units: Array | None
) -> Callable[[float], float] | None:
    """From a mean score, the log likelihood that it gains over the baseline on held-out rows.

    None unless the scoring is a log loss or a squared error. Rows with one number in `units`
    are not independent, and count for less. So does a heavy row, which one fold tests whole.
    """
    folds, scoring = problem.folds, problem.scoring
    rows = float(folds.test.any(axis=0) @ problem.part_weights)
    if units is None and problem.weights is not None:
        units = np.arange(len(problem.weights))
    if units is not None and problem.target is not None:
        rows /= _design_effect(problem, units)
    if scoring == LOG_LOSS:
        return lambda score: rows * max(score - base, 0)
    if scoring != BRIER and scoring not in OF_ERRORS:
        return None

    def squared_error(score: float) -> float:
        return 1 - score if scoring == "r2" else score**2 if "root" in scoring else -score

    outputs = _independent_outputs(problem.class_counts.sum(axis=0)) if problem.n_classes else 1
    whole = max(squared_error(base), 1e-300)
    if scoring == BRIER:
        # Its last errors are a few rows, so a ratio of them would overstate the evidence.
        return lambda score: rows * outputs / 2 * max(1 + score / whole, 0)
    return lambda score: (
        -rows * outputs / 2 * math.log(np.clip(squared_error(score) / whole, _PERFECT, 1))
    )


def _design_effect(problem: LearningProblem, units: Array) -> float:
    """How many rows are worth one independent row (Kish), judged by the target within units."""
    y, weights = problem.y, problem.weights
    if not problem.n_classes:
        centered = y - np.average(y, weights=weights)
        terms = weighted(centered, weights)
        return max(float(np.sum(np.bincount(units, terms) ** 2) / (terms @ centered)), 1)
    # The same ratio, summed over an indicator of each class.
    sizes, total = np.bincount(units, weights).astype(float), total_weight(weights, len(y))
    shares = np.bincount(y, weights) / total
    cells = np.unique(units * len(shares) + y, return_inverse=True)[1]
    counts = np.bincount(cells, weights).astype(float)
    cross = weighted(sizes[units], weights) @ shares[y]
    between = counts @ counts - 2 * cross + (sizes @ sizes) * (shares @ shares)
    return max(float(between / (total * (1 - shares @ shares))), 1)


def _independent_outputs(counts: Array) -> float:
    """Satterthwaite's degrees of freedom of class indicators: one fewer than classes, if equal."""
    shares = counts / counts.sum()
    squares, cubes = (shares**2).sum(), (shares**3).sum()
    return float((1 - squares) ** 2 / (squares - 2 * cubes + squares**2))


def _of_class_shares(problem: LearningProblem) -> list[float]:
    folds, counts = problem.folds, problem.class_counts
    sides = zip(folds.train @ counts, folds.test @ counts, strict=True)
    return [_share_score(problem, trained / trained.sum(), tested) for trained, tested in sides]


def _share_score(problem: LearningProblem, shares: Array, tested: Array) -> float:
    """The score of predicting these class shares for test rows with these class counts."""
    scoring, labels = problem.scoring, np.arange(len(shares))
    if scoring in OF_CLASSES:
        guessed = labels == shares.argmax()
        return float(problem.of_classes(tested * guessed, tested.sum() * guessed, tested).values)
    if scoring in OF_ERRORS:
        found = tested / tested.sum()
        return -float((found * (1 - found) + (found - shares) ** 2).mean())
    with np.errstate(divide="ignore"):
        logits = np.log(shares)[None, :, None]
    if scoring in (LOG_LOSS, BRIER):
        losses = log_losses if scoring == LOG_LOSS else brier_losses
        each = losses(logits.repeat(len(labels), axis=2), labels)[0]
        return -float(each @ tested / tested.sum())
    if problem.weights is None:
        true, weights = labels.repeat(tested), None
    else:
        true, weights = labels[tested > 0], tested[tested > 0]
    return problem.of_logits(logits.repeat(len(true), axis=2), true, weights=weights).values.item()


def _of_the_mean(problem: LearningProblem) -> Array | list[float]:
    folds, y = problem.folds, problem.y
    origin, sums, squares = y[:_BAND].mean(), np.zeros(folds.parts), np.zeros(folds.parts)
    for start in range(0, len(y), _BAND):
        part, values = folds.part[start : start + _BAND], y[start : start + _BAND] - origin
        terms = weighted(values, weights_at(problem.weights, slice(start, start + _BAND)))
        sums += np.bincount(part, terms, folds.parts)
        squares += np.bincount(part, terms * values, folds.parts)
    guesses = (folds.train @ sums) / (folds.train @ problem.part_weights)
    if problem.scoring not in OF_ERRORS:
        scores = []
        for split, guess in enumerate(guesses):
            true, weights = problem.tested_in(split)
            predicted = np.full((1, len(true)), origin + guess)
            scores.append(problem.of_predictions(predicted, true, weights).values.item())
        return scores
    rows = folds.test @ problem.part_weights
    means = folds.test @ sums / rows
    spread = folds.test @ squares - rows * means**2
    return problem.of_errors(spread + rows * (means - guesses) ** 2, spread, rows).values
