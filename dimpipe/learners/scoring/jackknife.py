"""The standard error of any score on one set of test rows, by the delete-a-group jackknife.

The rows fall into G parts. With s_g the score of all but part g, the variance is (G - 1) / G times
the sum of the squared deviations of the s_g. Rows that are not independent share a part.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import total_weight, weighted, weights_at
from dimpipe.learners.problem import FitError, LearningProblem
from dimpipe.learners.scoring.logits import brier_losses, log_losses
from dimpipe.learners.scoring.metrics import AUCS, BRIER, FROM_COUNTS, FROM_ERRORS, LOG_LOSS
from dimpipe.learners.scoring.ranking import binned_areas, binned_cells, decision_values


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
class JackknifeSums:
    """Of some test rows: sums without each part, if the scoring is made of sums; or the outputs."""

    present: Array
    """Whether each part has any of the rows."""
    sums: Array = field(default_factory=lambda: np.zeros(0))
    outputs: list[Array] = field(default_factory=list)

    def __iadd__(self, other: Self) -> Self:
        self.present = self.present | other.present
        self.sums += other.sums
        self.outputs += other.outputs
        return self


def is_made_of_sums(scoring: str) -> bool:
    return scoring in (*FROM_COUNTS, *FROM_ERRORS, LOG_LOSS, BRIER)


@dataclass(frozen=True, eq=False)
class Jackknife:
    """Below, `first` is the position of the first test row among the problem's rows."""

    part: Any
    """Each test row's part, perhaps lazy. A part may have no row."""
    n_parts: int
    independent: bool = False
    """Whether the parts were drawn row by row."""
    copies: bool = False
    """Whether weights count independent copies of a row. Those would fall in many parts; leaving
    out the root of their number with the row's one part gives the same variance."""
    edges: Array | None = None
    """For the area under a curve of many rows: those of its bins, as models x curves x edges."""

    def sums_bytes(self, problem: LearningProblem) -> int:
        if self.edges is not None:
            return 16 * self.n_parts * self.edges[0].size
        return 32 * self.n_parts * max(problem.n_classes, 1)

    def sums(
        self, problem: LearningProblem, first: int, start: int, models: list[Outputs]
    ) -> list[JackknifeSums]:
        """Of each model's outputs from test row `start` on."""
        stop = start + len(models[0].predicted)
        part, rows = self.part[start:stop].astype(np.intp), slice(first + start, first + stop)
        present = np.bincount(part, minlength=self.n_parts) > 0
        if self.edges is None and not is_made_of_sums(problem.scoring):
            values = (one.predicted if one.logits is None else one.logits for one in models)
            return [JackknifeSums(present, outputs=[one.copy()]) for one in values]
        true, rest = problem.y[rows], partial(self._rest, part, weights_at(problem.weights, rows))
        ones = np.ones(len(true))
        if self.edges is not None:
            logits, size = np.array([one.logits for one in models]), 2 * self.edges.shape[2] + 2
            pairs = zip(decision_values(logits, problem.probabilistic), self.edges, strict=True)
            binned = ([rest(ones, at, size) for at in binned_cells(*one, true)] for one in pairs)
            return [JackknifeSums(present, np.array(one)) for one in binned]
        if problem.scoring in FROM_COUNTS:
            by_class = partial(rest, n_codes=problem.n_classes)
            n_true, guesses = by_class(ones, true), (one.predicted for one in models)
            counts = ([by_class(one == true, one), by_class(ones, one), n_true] for one in guesses)
            return [JackknifeSums(present, np.array(one)) for one in counts]
        deviations = true.astype(float) - problem.y[first : first + 1]
        moments = [rest(ones), rest(deviations), rest(deviations**2)]
        losses = (rest(_losses(problem, one, true)) for one in models)
        return [JackknifeSums(present, np.array([one, *moments])) for one in losses]

    def error(self, problem: LearningProblem, first: int, summed: JackknifeSums) -> float:
        """NaN if all rows are in one part, or the scoring has no value without some part."""
        if np.count_nonzero(summed.present) < 2:
            return math.nan
        if summed.outputs:
            try:
                return _spread(self._rescored(problem, first, summed))
            except FitError:
                return math.nan
        rest = summed.sums[:, summed.present]
        if problem.scoring in AUCS:
            return _spread(binned_areas(rest.reshape(*rest.shape[:2], -1, 2).swapaxes(0, 1)))
        if problem.scoring in FROM_COUNTS:
            return _spread(problem.of_classes(*rest).values)
        losses, rows, sums, squares = rest
        if problem.scoring in FROM_ERRORS:
            return _spread(problem.of_errors(losses, squares - sums**2 / rows, rows).values)
        return _spread(losses / rows)

    def error_of_mean(self, values: Array, rows: Array, weights: Array | None = None) -> float:
        """That of the mean of a value for each of these test rows."""
        if self.independent:  # leaving out one row at a time has a closed form
            deviations = values - np.average(values, weights=weights)
            squares = np.sum(weighted(deviations, self._left_out(weights)) ** 2)
            total = total_weight(weights, len(values))
            size = total if self.copies else len(values)
            return math.sqrt(squares * size / (size - 1)) / total
        part = self.part[rows].astype(np.intp)
        if len(present := np.unique(part)) < 2:
            return math.nan
        sums, counts = (self._rest(part, weights, one) for one in (values, np.ones(len(values))))
        return _spread(sums[present] / counts[present])

    def _left_out(self, weights: Array | None) -> Array | None:
        """How much of each row's weight goes with its part."""
        return np.sqrt(weights) if self.copies and weights is not None else weights

    def _rest(
        self, part: Array, weights: Array | None, terms: Array, codes: Any = 0, n_codes: int = 1
    ) -> Array:
        """Parts x codes: the weighted sum of the terms, without each part."""
        codes, size = np.broadcast_to(codes, len(part)).astype(np.intp), self.n_parts * n_codes
        own = np.bincount(part * n_codes + codes, weighted(terms, self._left_out(weights)), size)
        return np.bincount(codes, weighted(terms, weights), n_codes) - own.reshape(-1, n_codes)

    def _rescored(self, problem: LearningProblem, first: int, summed: JackknifeSums) -> Array:
        values = np.concatenate(summed.outputs, axis=-1)
        part, rows = self.part[:], slice(first, first + values.shape[-1])
        true, weights = problem.y[rows], weights_at(problem.weights, rows)
        score = problem.of_predictions if values.ndim == 1 else problem.of_logits
        scores, left_out = [], self._left_out(weights)
        for number in np.flatnonzero(summed.present):
            rest = None if weights is None else weights - weighted(part == number, left_out)
            kept = part != number if rest is None else rest > 0
            found = score(values[None, ..., kept], true[kept], weights=weights_at(rest, kept))
            scores.append(found.values.item())
        return np.array(scores)


def _losses(problem: LearningProblem, outputs: Outputs, true: Array) -> Array:
    if outputs.logits is None:
        return (outputs.predicted - true) ** 2
    if problem.scoring in FROM_ERRORS:  # least squares on an indicator of each class
        indicators = true == np.arange(problem.n_classes)[:, None]
        return ((outputs.logits - indicators) ** 2).mean(axis=0)
    losses = log_losses if problem.scoring == LOG_LOSS else brier_losses
    return losses(outputs.logits[None], true)[0]


def _spread(scores: Array) -> float:
    return math.sqrt((len(scores) - 1) * scores.var())
