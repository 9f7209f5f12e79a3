"""The default folds of rows that are sorted by a date, which test on later rows than they train on.

Neighbours in time resemble each other, so shuffled folds find skill in unrelated random walks.
"""

from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.splitters import Holdout, Shuffled, Splitter
from dimpipe.learners.target import Target
from dimpipe.units import counted

# Fewer rows than this are too often in order by chance, and leave too few to test.
_LEAST_ROWS = 20
_LEAST_SPAN = 3


class ByDate(Splitter, title="by_date"):
    """Each fold tests one span of time, and trains on all those before it."""

    shuffles = False

    column: str
    falling: bool
    spans: list[int]
    """The rows in each, from the earliest."""

    def folds(self, labels: Labels) -> Folds:
        numbers = np.arange(len(self.spans), dtype=np.int8)
        part, tested = np.repeat(numbers, self.spans), numbers[1:, None]
        return Folds(part[::-1] if self.falling else part, numbers < tested, numbers == tested)

    def describe(self) -> str:
        if len(self.spans) == 2:
            return f"the latest {100 * self.spans[1] / sum(self.spans):.3g}% of the rows"
        return counted(len(self.spans) - 1, "ordered fold")

    def findings(self, data: Dataset) -> list[str]:
        order = f'the rows are sorted by "{self.column}"{", latest first" if self.falling else ""}'
        return [f'{order}, so later dates are tested on earlier ones; "cv: 5" would shuffle them']


def default_splitter(usual: Shuffled | Holdout, data: Dataset, target: Target | None) -> Splitter:
    """The usual folds; or as many in order, if the rows are sorted by a date and not the target."""
    n_rows = data.shape[0]
    if data.groups is not None or n_rows < _LEAST_ROWS:
        return usual
    for name, dates in data.obs.of_kind("date").items():
        if (order := _changes(dates)) is None or _is_sorted(target):
            continue
        changes, falling = order
        if isinstance(usual, Holdout):
            size, count = round(usual.test_size * n_rows), 1
        else:
            size, count = n_rows // (usual.n_splits + 1), usual.n_splits
        wanted = [n_rows - size * later for later in range(count, 0, -1)]
        least = max(min(size, wanted[0]) // 2, _LEAST_SPAN)
        cuts = _cuts(changes[::-1] if falling else changes, wanted, least)
        if target is not None:
            # A learner needs two values of the target to train on.
            values = target.values[::-1] if falling else target.values
            first_change = int(np.argmax(values != values[0]))
            cuts = [cut for cut in cuts if cut > first_change]
        if cuts:
            spans = [stop - start for start, stop in pairwise([0, *cuts, n_rows])]
            return ByDate(column=name, falling=falling, spans=spans)
    return usual


def _changes(dates: Annotation) -> tuple[Array, bool] | None:
    """Between each row and the next, whether the date changes; and whether the dates fall.

    None unless they are sorted. A row with no date goes with the row before, but most need one.
    """
    changes = np.zeros(len(dates), bool)
    start, known, last, rises, falls = 0, 0, np.empty(0, np.int64), False, False
    for band in dates.bands():
        rows = np.flatnonzero(~band.gaps())
        times = np.ma.getdata(band.values)[rows].astype(np.int64)
        steps = np.diff(times, prepend=last if len(last) else times[:1])
        rises, falls = rises or bool((steps > 0).any()), falls or bool((steps < 0).any())
        if rises and falls:
            return None
        changes[start + rows] = steps != 0
        start, known, last = start + len(band), known + len(rows), np.append(last, times[-1:])[-1:]
    return (changes[1:], falls) if (rises or falls) and 2 * known > len(dates) else None


def _cuts(changes: Array, wanted: list[int], least: int) -> list[int]:
    """The changes of date nearest to the wanted rows, with at least `least` rows in every span."""
    cuts = [0]
    for row in wanted:
        row = min(max(row, 1), len(changes))
        near = row - int(changes[:row][::-1].argmax()), row + int(changes[row - 1 :].argmax())
        allowed = [
            cut
            for cut in near
            if changes[cut - 1] and cuts[-1] + least <= cut <= len(changes) + 1 - least
        ]
        cuts += sorted(allowed, key=lambda cut: abs(cut - row))[:1]
    return cuts[1:]


def _is_sorted(target: Target | None) -> bool:
    """Whether each class is in one run of rows, or numbers only rise or only fall."""
    if target is None:
        return False
    before, after = target.values[:-1], target.values[1:]
    if target.n_classes:
        return bool(np.count_nonzero(before != after) < target.n_classes)
    return bool((before <= after).all() or (before >= after).all())
