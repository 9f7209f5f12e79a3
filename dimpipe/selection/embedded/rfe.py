"""Recursive feature elimination (Guyon et al., 2002), down to a size or to the best one.

The sizes that it passes through do not depend on where it stops, so its answers nest.
"""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.params import Choice, Count, Fraction, doc
from dimpipe.selection.embedded.estimator_fits import EstimatorFits, FitRequest, FitResult
from dimpipe.selection.search.trials import round_for_ties

# A size is as good as the best if it is within this many standard errors of a difference.
# The search looks further down first, since one unlucky size would hide the good ones below it.
_AS_GOOD, _WORTH_A_LOOK = 1, 2
# The search for the best size ends once two in a row are this many standard errors below it.
_CLEARLY_WORSE = 4
# The best size is found to within this share of itself, or to one column.
_PRECISION = 0.05


class Rfe(Choice, title="rfe"):
    """Fit, drop the least important columns, and fit again."""

    step: Annotated[
        Fraction, doc("The share of the remaining columns that a round drops; at least one.")
    ] = 0.25
    rank_to: Annotated[
        Count | None, doc("Go on down to this many columns, only to order those that are kept.")
    ] = None

    def after(self, size: int) -> int:
        return size - max(int(self.step * size), 1)


@dataclass(eq=False)
class Elimination:
    """Orders of the variables, from the best down. A round sorts the leading ones again.

    The first order is the answer. By own importances it is found on all the rows, and each fold has
    another from its training rows, so that its scores are not flattered. Permutation needs the
    folds' test rows, and there the folds share the first order.
    """

    method: Rfe
    fits: EstimatorFits
    forced: Array
    """A mask of the variables that are never dropped."""
    scored: dict[int, Array] = field(default_factory=dict)
    """Each size's score on each fold."""
    n_fits: int = 0

    def __post_init__(self) -> None:
        self.n_splits, width = len(self.fits.problem.folds), len(self.forced)
        self.orders = np.tile(np.argsort(~self.forced, kind="stable"), (1 + self.n_splits, 1))
        self.importances = np.zeros(width)
        """Each variable's, in the last fit of the first order that held it."""
        self.size = width
        """How many variables the first order's next round would fit."""

    def down_to(self, size: int) -> None:
        """Settle the first order's leading variables, for this size and all larger ones."""
        while self.size > size or self.size == len(self.forced):
            splits = range(self.n_splits) if self.fits.permutes else [None]
            kept = np.sort(self.orders[0, : self.size])
            self._sort(0, kept, self._run([FitRequest(kept, split) for split in splits]))
            self.size = self.method.after(self.size)

    def best_size(self, smallest: int, largest: int, parsimonious: bool) -> int:
        """By held-out score: the best in this range, or the smallest that is about as good."""
        size = len(self.forced)
        while size >= smallest and not self._past_the_best():
            self._round_on_folds(size, ranks=size > smallest, scores=size <= largest)
            following = self.method.after(size)
            for end in dict.fromkeys([largest, smallest]):
                if following < end < size:
                    self._round_on_folds(end, ranks=False, scores=True)
            size = following
        slacks = (_WORTH_A_LOOK, _AS_GOOD) if parsimonious else (0,)
        for errors in slacks:
            while between := self._untried_beside(self._smallest_within(errors)):
                self._round_on_folds(between, ranks=False, scores=True)
        return self._smallest_within(slacks[-1])

    def _untried_beside(self, size: int) -> int | None:
        """Halfway to the next smaller or larger size that was scored, if that is not close."""
        sizes = sorted(self.scored)
        at, close = sizes.index(size), max(_PRECISION * size, 1)
        far = (one for one in sizes[max(at - 1, 0) : at + 2] if abs(one - size) > close)
        return next(((size + one) // 2 for one in far), None)

    def curve(self) -> tuple[Array, Array]:
        """The sizes that were scored, from the smallest up, and sizes x folds of their scores."""
        sizes = sorted(self.scored)
        scores = np.array([self.scored[size] for size in sizes])
        return np.array(sizes), self.fits.problem.at_best_temperature(scores)

    def _round_on_folds(self, size: int, *, ranks: bool, scores: bool) -> None:
        shared = self.fits.permutes
        kept = np.sort(self.orders[[0] * self.n_splits if shared else slice(1, None), :size])
        results = self._run(
            [FitRequest(one, split, ranks=ranks, scores=scores) for split, one in enumerate(kept)]
        )
        if scores:
            self.scored[size] = np.array([result.score for result in results])
        if ranks and shared:
            self._sort(0, kept[0], results)
            self.size = self.method.after(size)
        elif ranks:
            for split, result in enumerate(results):
                self._sort(1 + split, kept[split], [result])

    def _run(self, requests: list[FitRequest]) -> list[FitResult]:
        self.n_fits += len(requests)
        return self.fits.run(requests, f"rfe, {len(requests[0].variables):,} columns")

    def _sort(self, order: int, kept: Array, results: list[FitResult]) -> None:
        importances = np.mean(np.array([result.importances for result in results]), axis=0)
        best_first = np.lexsort([-round_for_ties(importances), ~self.forced[kept]])
        self.orders[order, : len(kept)] = kept[best_first]
        if order == 0:
            self.importances[kept] = importances

    def _smallest_within(self, errors: int) -> int:
        """The smallest size whose score is within so many standard errors of the best."""
        sizes, scores = self.curve()
        means = round_for_ties(scores.mean(axis=1))
        best, slack = means.argmax(), 0.0
        if self.n_splits > 1 and len(sizes) > 1:
            # A few folds give one difference too unsteady an error, so all sizes share theirs.
            spreads = np.delete(scores - scores[best], best, axis=0).std(axis=1, ddof=1)
            slack = errors * np.median(spreads) / np.sqrt(self.n_splits)
        return int(sizes[np.argmax(means >= means[best] - slack)])

    def _past_the_best(self) -> bool:
        if len(self.scored) < 3 or self.n_splits == 1:
            return False
        scores = self.curve()[1]
        best = scores[scores.mean(axis=1).argmax()]
        losses = best - scores[:2]
        spreads = np.maximum(losses.std(axis=1, ddof=1), best.std(ddof=1))
        return bool((losses.mean(axis=1) > _CLEARLY_WORSE * spreads / np.sqrt(len(best))).all())
