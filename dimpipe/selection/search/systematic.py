"""The deterministic searches: rank, exhaustive, forward and backward."""

import math
from itertools import chain, combinations, islice
from typing import Annotated, ClassVar

import numpy as np

from dimpipe.errors import JobError
from dimpipe.params import doc
from dimpipe.selection.search.trials import Extent, Search, Trials, best_first, round_for_ties

# Past this many subsets, even the fastest criterion takes minutes.
_HOPELESS = 1_000_000
BATCH = 8192
_PATIENCE = 5


class Rank(Search, title="rank"):
    """The columns that score best alone."""

    default_patience = _PATIENCE

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        order = best_first(trials.score([column] for column in range(trials.width))).tolist()
        trials.entered = order
        for size in range(trials.smallest, trials.largest + 1):
            trials.end_round(trials.score([order[:size]])[0])

    def nests(self) -> bool:
        return True

    def extent(self, trials: Trials) -> Extent:
        return Extent(trials.width + trials.largest - trials.smallest + 1, trials.largest)


class Exhaustive(Search, title="exhaustive"):
    """Every subset of the allowed sizes. Refused past a million, or past `max_evaluations`."""

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        sizes = range(trials.smallest, trials.largest + 1)
        subsets = chain.from_iterable(combinations(range(trials.width), size) for size in sizes)
        while batch := list(islice(subsets, BATCH)):
            trials.score(batch)

    def extent(self, trials: Trials) -> Extent:
        count, most = 0, trials.rule.evaluations or _HOPELESS
        for size in range(trials.smallest, trials.largest + 1):
            count += math.comb(trials.width, size)
            if count > 10**18:
                break
        if count > most:
            figure = f"{count:,}" if count <= 10**18 else "over 1e18"
            raise JobError(
                f"An exhaustive search would score {figure} subsets of {trials.width:,} columns, "
                f'and stops at {most:,}. Use "search: forward" or "genetic", lower n_features, '
                "filter the columns first, or raise max_evaluations."
            )
        return Extent(count, trials.largest, exact=True)


class _Sequential(Search):
    """With `floating`, the method of Pudil, Novovicova and Kittler (1994)."""

    grows: ClassVar[bool]

    floating: Annotated[
        bool, doc("After each step, step back for as long as that beats the best of that size.")
    ] = False

    def run(self, trials: Trials, random: np.random.Generator) -> None:
        chosen = set[int]() if self.grows else set(range(trials.width))
        goal, start = trials.largest if self.grows else trials.smallest, len(chosen)
        best: dict[int, float] = {}
        if chosen or trials.forced:
            best[start] = trials.score([chosen])[0]
        while len(chosen) != goal:
            moved, score = _best_move(trials, chosen, adding=self.grows)
            chosen ^= {moved}
            trials.entered.append(moved)
            first_visit = len(chosen) not in best
            best[len(chosen)] = max(score, best.get(len(chosen), -np.inf))
            while self.floating and abs(len(chosen) - start) > 2:
                back, score = _best_move(trials, chosen, adding=not self.grows, kept=moved)
                if round_for_ties(score) <= round_for_ties(best[len(chosen ^ {back})]):
                    break
                chosen ^= {back}
                best[len(chosen)] = score
            reached = max(best) if self.grows else min(best)
            # Lack of gain cannot stop a search before it has reached an allowed size.
            if first_visit and trials.smallest <= reached <= trials.largest:
                trials.end_round(best[reached])

    def nests(self) -> bool:
        return self.grows and not self.floating

    def describe(self) -> str:
        return f"floating {self.name}" if self.floating else self.name


def _best_move(
    trials: Trials, chosen: set[int], *, adding: bool, kept: int = -1
) -> tuple[int, float]:
    """The best column to add or to drop. A tie favours having the earlier column."""
    columns = range(trials.width) if adding else range(trials.width - 1, -1, -1)
    moves = [column for column in columns if (column in chosen) != adding and column != kept]
    if adding:
        scores = trials.score_additions(chosen, moves)
    else:
        scores = trials.score(chosen - {column} for column in moves)
    best = best_first(scores)[0]
    return moves[best], scores[best]


class Forward(_Sequential, title="forward"):
    """Start with no columns, and keep adding the one that helps most."""

    grows = True
    default_patience = _PATIENCE

    def extent(self, trials: Trials) -> Extent:
        steps = trials.largest
        return Extent(steps * trials.width - math.comb(steps, 2) + bool(trials.forced), steps)


class Backward(_Sequential, title="backward"):
    """Start with every column, and keep dropping the one that is missed least."""

    grows = False

    def extent(self, trials: Trials) -> Extent:
        count = 1 + math.comb(trials.width + 1, 2) - math.comb(trials.smallest + 1, 2)
        return Extent(count, trials.width)
