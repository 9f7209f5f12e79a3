"""Boruta (Kursa and Rudnicki, 2010): a relevant column beats the best of shuffled copies.

Each trial fits the columns that are still in play beside such copies, the shadows. A column that is
more important than every shadow scores a hit, and a binomial test of its hits decides it.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.params import Choice, Count, Fraction, doc
from dimpipe.selection.embedded.estimator_fits import EstimatorFits, FitRequest
from dimpipe.selection.filter.significance import benjamini_hochberg

CONFIRMED, TENTATIVE, REJECTED = 1, 0, -1

_FEWEST_SHADOWS = 5
# The noise that stays in play is the luckiest in this sample, and would beat a few new shadows
# every time. So the luckiest shadows stay too.
_LUCKY_SHADOWS = 3
# Trials run side by side in rounds that double, between these lengths. Those do not depend on the
# workers, so neither does the answer.
_SHORTEST_ROUND, _LONGEST_ROUND = 2, 4
# With this many rows, two trials' own importances are steady enough to reject on. Others need four.
_MANY_ROWS = 10_000
_EARLY_TRIALS = 4
# Hits grow commoner as the noise leaves, so no column is given up on before this many trials.
_PATIENT_TRIALS = 20


class Boruta(Choice, title="boruta"):
    """Keep every column that is more important than shuffled copies are."""

    alpha: Annotated[Fraction, doc("The level of its tests, before their correction.")] = 0.05
    max_iter: Annotated[Count, doc("The most trials. What is undecided then is tentative.")] = 100


@dataclass(eq=False)
class BorutaRecord:
    """What the trials have shown of each variable."""

    decisions: Array
    hits: Array
    trials: Array
    totals: Array
    """The sum of its importances."""
    best_place: Array
    """The largest share of the shadows that it has beaten in one trial."""

    @property
    def importances(self) -> Array:
        return self.totals / self.trials

    def order(self, forced: Array) -> Array:
        """From the best down: by decision, then by how long each lasted, then by importance."""
        return np.lexsort([-self.importances, -self.trials, -self.decisions, ~forced])

    def add(self, playing: Array, real: Array, shadows: Array) -> None:
        self.trials[playing] += 1
        self.totals[playing] += real
        # A shadow that permutation finds harmful sets no bar below zero.
        self.hits[playing] += real > max(shadows.max(), 0)
        places = np.searchsorted(np.sort(shadows), real) / len(shadows)
        self.best_place[playing] = np.maximum(self.best_place[playing], places)

    def decide(self, playing: Array, done: int, alpha: float) -> None:
        """Benjamini and Hochberg's correction over the columns, and Bonferroni's over trials."""
        from scipy.special import bdtr, bdtrc

        hits, undecided = self.hits[playing], self.decisions[playing] == TENTATIVE
        tails = {CONFIRMED: bdtrc(hits - 1, done, 0.5), REJECTED: bdtr(hits, done, 0.5)}
        for decision, pvalues in tails.items():
            passed = (benjamini_hochberg(pvalues) <= alpha) & (pvalues <= alpha / done)
            self.decisions[playing[passed & undecided]] = decision

    def reject_hopeless(self, done: int) -> None:
        """Those never in the top quarter of the shadows in two trials, or sixteenth in four.

        The test would take eight trials to reject them, and those are the costly ones.
        """
        hopeless = (self.best_place < 1 - 0.5**done) & (self.hits == 0)
        self.decisions[hopeless & (self.decisions == TENTATIVE)] = REJECTED

    def may_confirm(self, done: int, method: Boruta) -> bool:
        """Whether any tentative variable hits often enough to be confirmed in the trials left.

        One that hits half of the time would otherwise take them all, and change nothing.
        """
        from scipy.special import bdtr, bdtrc

        hits, most = self.hits[self.decisions == TENTATIVE], method.max_iter
        if done < _PATIENT_TRIALS:
            return len(hits) > 0
        needed = np.count_nonzero(bdtrc(np.arange(-1, most), most, 0.5) > method.alpha / most)
        rates = np.clip((needed - hits) / (most - done), 0, 1)
        return bool((bdtr(hits, done, rates) > method.alpha).any())


def run_boruta(method: Boruta, fits: EstimatorFits, forced: Array) -> BorutaRecord:
    """The variables in the mask `forced` stay in play, whatever is decided of them."""
    width, problem = len(forced), fits.problem
    record = BorutaRecord(*np.zeros((3, width), np.int64), *np.zeros((2, width)))
    random, lucky, done = np.random.default_rng(problem.seed), np.empty((0, 2), np.int64), 0
    steady = fits.values.shape[1] >= _MANY_ROWS and not fits.permutes
    first_rejection = _SHORTEST_ROUND if steady else _EARLY_TRIALS
    while done < method.max_iter and record.may_confirm(done, method):
        playing = np.flatnonzero((record.decisions != REJECTED) | forced)
        count = min(int(np.clip(done, _SHORTEST_ROUND, _LONGEST_ROUND)), method.max_iter - done)
        requests = [
            FitRequest(
                playing,
                trial % len(problem.folds) if fits.permutes else None,
                np.vstack([lucky, _new_shadows(playing, random)]),
                int(random.integers(2**31)),
            )
            for trial in range(done, done + count)
        ]
        results = fits.run(requests, f"boruta, trial {done + 1} with {len(playing):,} columns")
        importances = np.array([result.importances for result in results])
        real, shadows = np.hsplit(importances, [len(playing)])
        for trial in range(count):
            record.add(playing, real[trial], shadows[trial])
        done += count
        lucky = _luckiest(requests, shadows)
        record.decide(playing, done, method.alpha)
        if first_rejection <= done <= _EARLY_TRIALS:
            record.reject_hopeless(done)
    return record


def _new_shadows(playing: Array, random: np.random.Generator) -> Array:
    """A copy of each variable, all under one shuffle. A few variables get several."""
    seeds = random.integers(2**62, size=-(-_FEWEST_SHADOWS // len(playing)))
    return np.column_stack([np.tile(playing, len(seeds)), seeds.repeat(len(playing))])


def _luckiest(requests: list[FitRequest], importances: Array) -> Array:
    """The shadows of the highest mean importance in these trials."""
    everyone = np.vstack([request.shadows for request in requests])
    shadows, which = np.unique(everyone, axis=0, return_inverse=True)
    means = np.bincount(which.ravel(), importances.ravel()) / np.bincount(which.ravel())
    return shadows[np.argsort(-means, kind="stable")[:_LUCKY_SHADOWS]]
