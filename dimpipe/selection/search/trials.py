"""`Search`, which proposes subsets, and `Trials`, which scores and records them."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.params import Choice
from dimpipe.stats.additions import Additions, subset_sizes, subsets_at
from dimpipe.stats.columns import Subset

Criterion = Callable[[Sequence[Subset]], Array]
"""Scores a batch, as subsets x folds (one column if there are no folds). Higher is better."""

# Scores that agree to about this many bits are tied, so rounding does not decide between them.
_BITS = 34
# To save columns, `auto` gives up at most this share of what the best subset gains on the baseline.
_MOST_GAIN_FORGONE = 0.1


def round_for_ties(scores: Array | float) -> Array:
    fraction, exponent = np.frexp(scores)
    return np.ldexp(np.round(fraction * 2.0**_BITS), exponent - _BITS)


def best_first(scores: Array) -> Array:
    """Positions from the highest score down; a near tie goes to the first."""
    return np.argsort(-round_for_ties(scores), kind="stable")


def first_near_best(losses: Array) -> int:
    """The first candidate within one standard error of the best. `losses` is candidates x folds.

    It must also be within two standard errors of the paired differences: a fold that is hard for
    every candidate widens the first error, but says nothing of which is better.
    """
    means, folds = round_for_ties(losses.mean(axis=1)), losses.shape[1]
    best = means.argmin()
    if folds == 1:
        return int(best)
    gaps = losses - losses[best]
    spreads = np.minimum(2 * gaps.std(axis=1, ddof=1), losses[best].std(ddof=1))
    return int(np.argmax(means <= means[best] + spreads / np.sqrt(folds)))


@dataclass(frozen=True)
class Baseline:
    """The score of using no column."""

    score: float
    evidence: Callable[[float], float]
    """From a score, the log likelihood that it gains over this one."""


@dataclass(frozen=True)
class Stopping:
    smallest: int
    largest: int
    """The sizes that may be chosen, forced columns included."""
    evaluations: int | None = None
    patience: int | None = None
    tolerance: float = 0.0
    baseline: Baseline | None = None
    """Given if the size is `auto` and the score can be read as a likelihood."""
    lookahead: int | None = None
    """For a search that grows: how far it goes beyond the size that the evidence supports."""


class SearchOver(Exception):
    """The budget is spent, or the score has stopped rising."""


@dataclass(frozen=True)
class Trial:
    subset: Subset
    score: float
    error: float
    """The standard error of the score, over the folds."""


class Trials:
    """The record of a search. It adds the forced columns to each subset, and scores none twice.

    A search sees only the other columns, numbered from 0 to `width`.
    """

    def __init__(self, criterion: Criterion, columns: int, forced: Subset, rule: Stopping) -> None:
        self.criterion, self.forced, self.rule = criterion, forced, rule
        self.free: list[int] = np.setdiff1d(np.arange(columns), forced).tolist()
        self.width = len(self.free)
        self.smallest = max(rule.smallest - len(forced), 0)
        self.largest = rule.largest - len(forced)
        self.best: dict[int, Trial] = {}
        """The best subset of each size, by the dataset's own column numbers."""
        self.entered: list[int] = []
        """The free columns in the order in which a search that nests took them."""
        self.ended = ""
        """Why the search was stopped, if it was."""
        self._scores: dict[bytes, float] = {}
        self._dtype = np.min_scalar_type(columns)
        self._record, self._stale = -np.inf, 0

    def __len__(self) -> int:
        return len(self._scores)

    def score(self, subsets: Iterable[Iterable[int]]) -> Array:
        """The mean score of each. Only those never seen before reach the criterion."""
        if self.forced:
            subsets = ([*self.forced, *map(self.free.__getitem__, one)] for one in subsets)
        whole = [tuple(sorted(one)) for one in subsets]
        return self._score(whole, [array(self._dtype.char, subset).tobytes() for subset in whole])

    def score_additions(self, chosen: Iterable[int], added: Sequence[int]) -> Array:
        """As `score`, of `chosen` with each of the other columns in turn."""
        free = np.array(self.free, np.intp)
        shared = np.sort(np.append(np.array(self.forced, np.intp), free[list(chosen)]))
        batch = Additions(shared, free[added])
        members = batch.members.astype(self._dtype)
        return self._score(batch, members.view(f"V{members[0].nbytes}")[:, 0].tolist())

    def _score(self, subsets: Sequence[Subset], keys: list[bytes]) -> Array:
        # No loop in Python, since a round may have a subset for each of 100,000 columns.
        places = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
        for known in places.keys() & self._scores.keys():
            del places[known]
        first = sorted(places.values())
        allowed = len(first) if self.rule.evaluations is None else self.rule.evaluations - len(self)
        if new := first[:allowed]:
            self._note(list(map(keys.__getitem__, new)), subsets_at(subsets, new))
        if allowed < len(first):
            self._stop("max_evaluations")
        return np.fromiter(map(self._scores.__getitem__, keys), float, len(keys))

    def end_round(self, score: float) -> None:
        """Tell the stopping rule the best score of a round of the search."""
        gained = round_for_ties(score) > round_for_ties(self._record + self.rule.tolerance)
        self._record, self._stale = (score, 0) if gained else (self._record, self._stale + 1)
        if self.rule.patience is not None and self._stale >= self.rule.patience:
            self._stop("patience")
        if self.rule.baseline and self.rule.lookahead:
            trials = [self.best[size] for size in sorted(self.best) if size >= self.rule.smallest]
            supported = self._supported(trials, self.rule.baseline)
            if len(trials[-1].subset) - len(supported.subset) >= self.rule.lookahead:
                self._stop("patience")

    def winner(self, *, parsimonious: bool) -> Trial:
        """The best of an allowed size; or the smallest within one standard error of it."""
        rule = self.rule
        gap = {size: max(rule.smallest - size, size - rule.largest, 0) for size in self.best}
        least = min(gap.values())
        allowed = [self.best[size] for size in sorted(gap) if gap[size] == least]
        best = allowed[best_first(np.array([trial.score for trial in allowed]))[0]]
        slack = best.error if parsimonious else 0.0
        if rule.baseline:
            slack = min(slack, _MOST_GAIN_FORGONE * max(best.score - rule.baseline.score, 0))
        enough = round_for_ties(best.score - slack)
        near = next(trial for trial in allowed if round_for_ties(trial.score) >= enough)
        if not rule.baseline:
            return near
        return min(near, self._supported(allowed, rule.baseline), key=lambda one: len(one.subset))

    def _supported(self, trials: list[Trial], baseline: Baseline) -> Trial:
        """The subset with the most evidence, once the cost of choosing its columns is paid.

        The best of m columns of noise gains a log likelihood of up to log m, even on held-out
        folds, so each column must earn that (Foster and George, 1994).
        """

        def net_evidence(trial: Trial) -> float:
            left = self.width - (len(trial.subset) - len(self.forced))
            cost = math.lgamma(self.width + 1) - math.lgamma(left + 1)
            return baseline.evidence(trial.score) - cost

        return max(trials, key=net_evidence)

    def record(self) -> tuple[Array, Array, Array]:
        """Every subset tried, in order: their columns end to end, their sizes and their scores."""
        sizes = np.fromiter(map(len, self._scores), np.int64) // self._dtype.itemsize
        columns = np.frombuffer(b"".join(self._scores), self._dtype)
        return columns, sizes, np.fromiter(self._scores.values(), float)

    def _note(self, keys: list[bytes], subsets: Sequence[Subset]) -> None:
        by_fold = self.criterion(subsets)
        means, folds = by_fold.mean(axis=1), by_fold.shape[1]
        self._scores.update(zip(keys, means.tolist(), strict=True))
        order = best_first(means)
        sizes, first = np.unique(subset_sizes(subsets)[order], return_index=True)
        for size, place in zip(sizes.tolist(), order[first].tolist(), strict=True):
            best = self.best.get(size)
            if best is None or round_for_ties(means[place]) > round_for_ties(best.score):
                error = by_fold[place].std(ddof=1) / np.sqrt(folds) if folds > 1 else 0.0
                self.best[size] = Trial(subsets[place], float(means[place]), float(error))

    def _stop(self, reason: str) -> None:
        self.ended = reason
        raise SearchOver


@dataclass(frozen=True)
class Extent:
    """How many subsets a search may score, for planning."""

    subsets: int
    largest: int
    """Free columns in the largest of them."""
    exact: bool = False


class Search(Choice):
    default_max_evaluations: ClassVar[int | None] = None
    """Set by a search that would never end by itself."""
    default_patience: ClassVar[int | None] = None
    """Set by a search that grows, for `n_features: auto`, or it would go on to every column."""

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        raise NotImplementedError

    def extent(self, trials: Trials) -> Extent:
        raise NotImplementedError

    def nests(self) -> bool:
        """Whether its subset of each size is the one before and one more, in `trials.entered`."""
        return False

    def describe(self) -> str:
        return self.name.replace("_", " ")
