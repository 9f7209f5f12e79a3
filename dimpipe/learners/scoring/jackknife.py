"""The standard error of any score on one set of test rows, by the delete-a-group jackknife.

The rows fall into G parts. With s_g the score of all but part g, the variance is (G - 1) / G times
the sum of the squared deviations of the s_g. Rows that are not independent share a part.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import weighted, weights_at
from dimpipe.learners.problem import FitError, LearningProblem
from dimpipe.learners.scoring.logits import brier_losses, log_losses
from dimpipe.learners.scoring.metrics import BRIER, LOG_LOSS, OF_CLASSES, OF_ERRORS


@dataclass(frozen=True, eq=False)
class Outputs:
    """What one model says of consecutive rows."""

    predicted: Array
    """Numbers, or the codes of classes."""
    logits: Array | None = None
    """Classes x rows. For a learner with no probabilities, its decision values."""

    @classmethod
    def of(cls, values: Array) -> Self:
        """From logits, or from a row of predictions."""
        return cls(values) if values.ndim == 1 else cls(values.argmax(axis=0), values)


@dataclass(eq=False)
class Tally:
    """Of some test rows: the sums in each part, if the scoring is made of sums; or the outputs."""

    sums: Array = field(default_factory=lambda: np.zeros(0))
    outputs: list[Array] = field(default_factory=list)

    def __iadd__(self, other: Self) -> Self:
        self.sums += other.sums
        self.outputs += other.outputs
        return self


def is_made_of_sums(scoring: str) -> bool:
    return scoring in (*OF_CLASSES, *OF_ERRORS, LOG_LOSS, BRIER)


@dataclass(frozen=True, eq=False)
class Jackknife:
    """Below, `first` is the position of the first test row among the problem's rows."""

    part: Any
    """Each test row's part, perhaps lazy. A part may have no row."""
    n_parts: int

    def tally_bytes(self, problem: LearningProblem) -> int:
        return 32 * self.n_parts * max(problem.n_classes, 1)

    def tallies(
        self, problem: LearningProblem, first: int, start: int, models: list[Outputs]
    ) -> list[Tally]:
        """Of each model's outputs from test row `start` on."""
        if not is_made_of_sums(problem.scoring):
            values = (one.predicted if one.logits is None else one.logits for one in models)
            return [Tally(outputs=[one.copy()]) for one in values]
        stop = start + len(models[0].predicted)
        part, rows = self.part[start:stop].astype(np.intp), slice(first + start, first + stop)
        true, weights = problem.y[rows], weights_at(problem.weights, rows)
        ones = weighted(np.ones(len(true)), weights)

        def by_class(codes: Array, terms: Array) -> Array:
            cells = part * problem.n_classes + codes.astype(np.intp)
            sums = np.bincount(cells, terms, self.n_parts * problem.n_classes)
            return sums.reshape(self.n_parts, -1)

        if problem.scoring in OF_CLASSES:
            n_true, guesses = by_class(true, ones), (one.predicted for one in models)
            return [
                Tally(np.array([by_class(one, ones * (one == true)), by_class(one, ones), n_true]))
                for one in guesses
            ]
        deviations = true.astype(float) - problem.y[first : first + 1]
        moments = [self._sums(part, ones * deviations**power) for power in range(3)]
        losses = (self._sums(part, ones * _losses(problem, one, true)) for one in models)
        return [Tally(np.array([one, *moments])) for one in losses]

    def error(self, problem: LearningProblem, first: int, tally: Tally) -> float:
        """NaN if all rows are in one part, or the scoring has no value without some part."""
        if tally.outputs:
            try:
                return _spread(self._rescored(problem, first, np.concatenate(tally.outputs, -1)))
            except FitError:
                return math.nan
        sums = tally.sums[:, tally.sums.reshape(len(tally.sums), self.n_parts, -1).any(axis=(0, 2))]
        if sums.shape[1] < 2:
            return math.nan
        rest = sums.sum(axis=1, keepdims=True) - sums
        if problem.scoring in OF_CLASSES:
            return _spread(problem.of_classes(*rest).values)
        losses, rows, sums, squares = rest
        if problem.scoring in OF_ERRORS:
            return _spread(problem.of_errors(losses, squares - sums**2 / rows, rows).values)
        return _spread(losses / rows)

    def error_of_mean(self, values: Array, rows: Array, weights: Array | None = None) -> float:
        """That of the mean of a value for each of these test rows."""
        part = self.part[rows].astype(np.intp)
        sums = self._sums(part, weighted(values, weights))
        counts = np.bincount(part, weights, self.n_parts)
        sums, counts = sums[counts > 0], counts[counts > 0]
        if len(counts) < 2:
            return math.nan
        return _spread((sums.sum() - sums) / (counts.sum() - counts))

    def _sums(self, part: Array, terms: Array) -> Array:
        return np.bincount(part, terms, self.n_parts)

    def _rescored(self, problem: LearningProblem, first: int, values: Array) -> Array:
        part, rows = self.part[:], slice(first, first + values.shape[-1])
        true, weights = problem.y[rows], weights_at(problem.weights, rows)
        score = problem.of_predictions if values.ndim == 1 else problem.of_logits
        scores, present = [], np.unique(part)
        if len(present) < 2:
            return np.full(2, np.nan)
        for left_out in present:
            kept = part != left_out
            found = score(values[None, ..., kept], true[kept], weights=weights_at(weights, kept))
            scores.append(found.values.item())
        return np.array(scores)


def _losses(problem: LearningProblem, outputs: Outputs, true: Array) -> Array:
    if outputs.logits is None:
        return (outputs.predicted - true) ** 2
    if problem.scoring in OF_ERRORS:  # least squares on an indicator of each class
        indicators = true == np.arange(problem.n_classes)[:, None]
        return ((outputs.logits - indicators) ** 2).mean(axis=0)
    losses = log_losses if problem.scoring == LOG_LOSS else brier_losses
    return losses(outputs.logits[None], true)[0]


def _spread(scores: Array) -> float:
    return math.sqrt((len(scores) - 1) * scores.var())
