"""The standard error of a score: over folds, over repeats, or on one set of test rows."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.scoring.jackknife import Jackknife, is_made_of_sums
from dimpipe.learners.scoring.metrics import AUCS
from dimpipe.storage.labels import hashed, labels_from, mapped_labels

WITH_A_FORMULA = ("accuracy", *AUCS)

# A jackknife of G parts finds an error to within about 1 / sqrt(2 G) of itself. A scoring that is
# not made of sums is computed again for each part. Spans of time must outlast any correlation.
_PARTS, _RESCORED_PARTS, _SPANS = 100, 40, 20


def over_splits(scores: Sequence[float], test_ratio: float, repeats: int) -> float:
    """That of the mean over splits. `test_ratio` is their test rows for each training row.

    Repeats use the same rows again, so they get Nadeau and Bengio's corrected variance, which does
    not fall to zero with their number.
    """
    correction = test_ratio if repeats > 1 else 0
    return statistics.stdev(scores) * math.sqrt(1 / len(scores) + correction)


def jackknife_for(test: Dataset, scoring: str, *, ordered: bool) -> Jackknife:
    """Parts of the test rows: spans of time, or else draws of whole groups or of rows."""
    n_rows = test.shape[0]
    if ordered:
        return Jackknife(labels_from(partial(_spans, n_rows), n_rows), _SPANS)
    units: Any = test.duplicates if test.groups is None else test.groups
    copies = test.groups is None and test.weighting is not None and test.weighting.totals.whole
    if independent := units is None:
        units = labels_from(np.arange, n_rows)
    count = _PARTS if is_made_of_sums(scoring) else _RESCORED_PARTS
    return Jackknife(
        mapped_labels(partial(_parts, count), hashed(units)), count, independent, copies
    )


def _spans(n_rows: int, start: int, stop: int) -> Array:
    return (np.arange(start, stop) * _SPANS // n_rows).astype(np.int8)


def _parts(count: int, hashes: Array) -> Array:
    return (hashes % count).astype(np.int8)


def by_formula(problem: LearningProblem, score: float) -> float:
    """The binomial standard error of an accuracy, or Hanley and McNeil's (1982) of an AUC."""
    sums = problem.tested_sums(0)
    if problem.scoring == "accuracy":
        return math.sqrt(max(score * (1 - score), 0) / sums.effective_size)
    counts = sums.effective_sizes
    counts = counts[counts > 0]
    fewer, more = np.sort([counts, counts.sum() - counts], axis=0)
    variances = (
        score * (1 - score)
        + (fewer - 1) * (score / (2 - score) - score**2)
        + (more - 1) * (2 * score**2 / (1 + score) - score**2)
    ) / (fewer * more)
    return float(np.sqrt(np.maximum(variances, 0)).mean())
