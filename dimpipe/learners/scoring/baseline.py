"""The score of using no column, and how much evidence a better score is."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import total_weight, weighted, weights_at
from dimpipe.learners.folds import group_codes
from dimpipe.learners.problem import FitError, LearningProblem
from dimpipe.learners.scoring.logits import brier_losses, log_losses
from dimpipe.learners.scoring.metrics import AUCS, BRIER, FROM_COUNTS, FROM_ERRORS, LOG_LOSS
from dimpipe.storage.labels import BAND, is_long, sum_bands
from dimpipe.storage.masks import is_constant, thinned, true_rows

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

    None unless the scoring is a log loss or a squared error. Rows with one of `unit_keys`
    are not independent, and count for less. So does a heavy row, which one fold tests whole.
    """
    folds, scoring = problem.folds, problem.scoring
    rows = float(folds.test.any(axis=0) @ problem.part_weights)
    if problem.target is not None and (units is not None or problem.weights is not None):
        rows /= max(_design_effect(problem, units), 1)
    if scoring == LOG_LOSS:
        return lambda score: rows * max(score - base, 0)
    if scoring != BRIER and scoring not in FROM_ERRORS:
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


def _design_effect(problem: LearningProblem, units: Any) -> float:
    """How many rows are worth one independent row. Of many rows, a sample says."""
    y, weights, n_rows = problem.y, problem.weights, len(problem.folds.part)
    if not is_long(n_rows):
        return _kish(problem.n_classes, y, weights, np.arange(n_rows) if units is None else units)
    kept = true_rows(thinned(n_rows))[:]
    y, weights = y[kept], weights_at(weights, kept)
    alone = _kish(problem.n_classes, y, weights, np.arange(len(y)))
    if units is None:
        return alone
    # Thinning leaves a row that share of the others in its unit.
    together = _kish(problem.n_classes, y, weights, group_codes(units[kept]))
    return alone + (together - alone) * n_rows / len(kept)


def _kish(n_classes: int, y: Array, weights: Array | None, units: Array) -> float:
    """Kish's design effect, judged by the target within units."""
    if is_constant(y):  # as a sample may be, if a class is very rare
        return 1.0
    if not n_classes:
        centered = y - np.average(y, weights=weights)
        terms = weighted(centered, weights)
        return float(np.sum(np.bincount(units, terms) ** 2) / (terms @ centered))
    # The same ratio, summed over an indicator of each class.
    sizes, total = np.bincount(units, weights).astype(float), total_weight(weights, len(y))
    shares = np.bincount(y, weights) / total
    cells = np.unique(units * len(shares) + y, return_inverse=True)[1]
    counts = np.bincount(cells, weights).astype(float)
    cross = weighted(sizes[units], weights) @ shares[y]
    between = counts @ counts - 2 * cross + (sizes @ sizes) * (shares @ shares)
    return float(between / (total * (1 - shares @ shares)))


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
    if scoring in FROM_COUNTS:
        guessed = labels == shares.argmax()
        return float(problem.of_classes(tested * guessed, tested.sum() * guessed, tested).values)
    if scoring in FROM_ERRORS:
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


def _sums_by_part(origin: float, parts: int, part: Array, y: Array, weights: Array | None) -> Array:
    terms = weighted(values := y - origin, weights)
    return np.array([np.bincount(part, one, parts) for one in (terms, terms * values)])


def _of_the_mean(problem: LearningProblem) -> Array | list[float]:
    folds, y = problem.folds, problem.y
    origin = y[:BAND].mean()
    of_band = partial(_sums_by_part, origin, folds.parts)
    sums, squares = sum_bands(of_band, folds.part, y, problem.weights)
    guesses = (folds.train @ sums) / (folds.train @ problem.part_weights)
    if problem.scoring not in FROM_ERRORS:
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
