"""The default folds of rows that are sorted by a date, which test on later rows than they train on.

Neighbours in time resemble each other, so shuffled folds find skill in unrelated random walks.
"""

from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, pairwise
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.splitters import Holdout, Shuffled, Splitter
from dimpipe.learners.target import Target
from dimpipe.storage.labels import BAND, StoredLabels, held_if_short, span_of, sum_bands
from dimpipe.storage.masks import count_before, is_constant, repeated, true_rows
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
        order, tested = slice(None, None, -1 if self.falling else 1), numbers[1:, None]
        part = repeated(numbers[order], self.spans[order])
        return Folds(part, numbers < tested, numbers == tested)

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
        cuts = _cuts(changes, falling, wanted, least)
        if target is not None:
            # A learner needs two values of the target to train on.
            cuts = list(dropwhile(partial(_starts_constant, target.values, falling), cuts))
        if cuts:
            spans = [stop - start for start, stop in pairwise([0, *cuts, n_rows])]
            return ByDate(column=name, falling=falling, spans=spans)
    return usual


def _starts_constant(values: Any, falling: bool, count: int) -> bool:
    start = len(values) - count if falling else 0
    return is_constant(span_of(values, start, start + count))


@dataclass(eq=False)
class _Order:
    """How the dates of some rows run. Rows with no date are passed over."""

    known: int
    rises: bool
    falls: bool
    first: Array
    """The first date, or none."""
    lasts: list[Array]
    """The last date so far, or none, at the end of each band."""

    @classmethod
    def of(cls, dates: Array) -> Self:
        _, times = _known_times(dates)
        steps = np.diff(times)
        rises, falls = bool((steps > 0).any()), bool((steps < 0).any())
        return cls(len(times), rises, falls, times[:1].copy(), [times[-1:].copy()])

    def __iadd__(self, other: Self) -> Self:
        last = self.lasts[-1]
        self.known += other.known
        self.rises |= other.rises or bool((other.first > last).any())
        self.falls |= other.falls or bool((other.first < last).any())
        self.first = self.first if len(self.first) else other.first
        self.lasts += [one if len(one) else last for one in other.lasts]
        return self


def _known_times(dates: Array) -> tuple[Array, Array]:
    rows = np.flatnonzero(~Annotation(dates).gaps())
    return rows, np.ma.getdata(dates)[rows].astype(np.int64)


def _changes(dates: Annotation) -> tuple[Any, bool] | None:
    """Whether each row's date differs from the one before; and whether the dates fall.

    None unless they are sorted. A row with no date goes with the row before, but most need one.
    """
    order = _Order.of(dates.values[:BAND])
    if not (order.rises and order.falls):
        order = sum_bands(_Order.of, dates.values)
    if order.rises == order.falls or 2 * order.known <= len(dates):
        return None
    read = partial(_read_changes, dates.values, order.lasts)
    return held_if_short(StoredLabels(read, len(dates))), order.falls


def _read_changes(dates: Any, lasts: list[Array], start: int, stop: int) -> Array:
    band, skipped = divmod(start, BAND)
    rows, times = _known_times(dates[start - skipped : stop])
    before = np.append(lasts[band - 1] if band else times[:0], times[:1])[:1]
    changes = np.zeros(skipped + stop - start, bool)
    changes[rows] = np.diff(times, prepend=before) != 0
    return changes[skipped:]


def _cuts(changes: Any, falling: bool, wanted: list[int], least: int) -> list[int]:
    """The changes of date nearest to the wanted rows, with at least `least` rows in every span.

    Rows are counted from the earliest.
    """
    cuts, n_rows, places = [0], len(changes), true_rows(changes)
    for row in wanted:
        at = count_before(changes, n_rows - row if falling else row)
        near = places[max(at - 1, 0) : at + 1]
        allowed = [
            cut
            for cut in sorted((n_rows - near if falling else near).tolist())
            if cuts[-1] + least <= cut <= n_rows - least
        ]
        cuts += sorted(allowed, key=lambda cut: abs(cut - row))[:1]
    return cuts[1:]


def _is_sorted(target: Target | None) -> bool:
    """Whether each class is in one run of rows, or numbers only rise or only fall."""
    if target is None:
        return False
    n_rows = len(target.values)
    pairs = span_of(target.values, 0, n_rows - 1), span_of(target.values, 1, n_rows)
    rises, falls = sum_bands(_count_steps, *pairs)
    return bool(rises + falls < target.n_classes if target.n_classes else not (rises and falls))


def _count_steps(before: Array, after: Array) -> Array:
    return np.array([np.count_nonzero(before < after), np.count_nonzero(before > after)])
