"""What a learner is scored on, and what it gives back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from dimpipe.algorithms.table import Rows, Subset
from dimpipe.core.layout import Access
from dimpipe.errors import DataError, listing
from dimpipe.learners.assessor import Labelled
from dimpipe.learners.folds import Folds
from dimpipe.learners.metrics import NEED_VARIETY, OF_CLASSES, OF_ERRORS, OVER_CLASSES, SILHOUETTE
from dimpipe.numerics.arrays import Array

# So many rows nearly always show that a fold can be scored, without a look at the others.
_GLANCE = 4096


class LearnerError(DataError):
    """A learner could not be fitted or scored on some subset."""


class FitError(Exception):
    """The same, about a family's member, before it has been put in the user's terms."""

    def __init__(self, member: int, reason: str) -> None:
        self.member, self.reason = member, reason


@dataclass(frozen=True, eq=False)
class Scores:
    """Subsets x splits."""

    values: Array
    correct: Array
    """How many test rows were given their own class; NaN if that was not counted."""

    @classmethod
    def unknown(cls, subsets: int, splits: int) -> Self:
        return cls(*np.full((2, subsets, splits), np.nan))

    def put(self, at: Any, other: "Scores") -> None:
        self.values[at], self.correct[at] = other.values, other.correct


@dataclass(frozen=True, eq=False)
class Problem(Labelled):
    folds: Folds
    scoring: str
    learner: str
    """Its name, for messages."""
    names: Array | None
    """The columns' names, for messages."""
    seed: int = 0

    def without_rows(self) -> Self:
        """What a task needs: the rows themselves reach it as a table."""
        return replace(self, rows=Rows(()))

    def check_folds(self) -> None:
        """Refuse folds on which the scoring would be only a stand-in for itself."""
        if self.scoring not in (*NEED_VARIETY, *OVER_CLASSES, SILHOUETTE):
            return
        strides = max(len(self.folds.part) // _GLANCE, 1), 1
        enough = any if self.scoring in OVER_CLASSES else all
        if enough(any(self._scorable(test, by) for by in strides) for test in self.folds.test):
            return
        fault, remedy = "tests fewer than 3 rows", ""
        if self.target is not None:
            other = "accuracy" if self.n_classes else "neg_mean_squared_error"
            fault, remedy = "tests rows with one target value", f', or "scoring: {other}"'
        raise DataError(
            f"{self.rows.name}: a fold {fault}, where {self.scoring} is undefined. "
            f"Use fewer folds or more test rows{remedy}."
        )

    def _scorable(self, parts: Array, stride: int) -> bool:
        tested = parts[self.folds.part[::stride]]
        if self.target is None:
            return bool(tested.sum() >= 3)
        values = self.y[::stride][tested]
        return bool((values != values[:1]).any())

    def failure(self, subset: Array, reason: str) -> LearnerError:
        columns = listing(subset if self.names is None else self.names[subset])
        return LearnerError(f"{self.learner} failed on the columns {columns}: {reason}")

    @property
    def nbytes(self) -> int:
        """Of the folds, and of the target as it is used."""
        return self.folds.part.nbytes + (0 if self.target is None else self.y.nbytes)

    @property
    def fewest_training_rows(self) -> int:
        parts = np.bincount(self.folds.part, minlength=self.folds.parts)
        return int((self.folds.train @ parts).min())

    def of_classes(self, hits: Array, said: Array, true: Array) -> Scores:
        """Scores from counts whose last axis is the class."""
        counts = (part.astype(float) for part in np.broadcast_arrays(hits, said, true))
        return Scores(OF_CLASSES[self.scoring](*counts), hits.sum(-1).astype(float))

    def of_errors(self, errors: Array, squares: Array, rows: Array) -> Scores:
        values = OF_ERRORS[self.scoring](np.maximum(errors, 0), squares, rows)
        return Scores(values, np.full(values.shape, np.nan))

    def of_predictions(self, predicted: Array, true: Array) -> Scores:
        """Scores of one split, from a row of predictions for each subset."""
        if not self.n_classes:
            errors = ((predicted - true) ** 2).sum(axis=1)
            return self.of_errors(errors, np.asarray(len(true) * true.var()), np.asarray(len(true)))
        count, codes = self.n_classes, predicted.astype(np.intp, copy=False)
        counts = [np.bincount(2 * row + (row == true), minlength=2 * count) for row in codes]
        misses, hits = np.reshape(counts, (-1, count, 2)).transpose(2, 0, 1)
        return self.of_classes(hits, misses + hits, np.bincount(true, minlength=count))


class Scorer(Protocol):
    """Scores subsets of one problem's columns. Making one reads nothing."""

    method: str
    more_passes: str
    """When it needs more than one."""

    def plan(self, size: int) -> Access:
        """How it would read the data for subsets of this size; raises if they cannot fit."""

    def score(self, subsets: Sequence[Subset]) -> Scores: ...


@dataclass(frozen=True, eq=False)
class Family:
    """Subsets of one size with few columns between them, so that they can share work."""

    places: list[int]
    """In their batch."""
    columns: Array
    members: Array
    """A row for each subset, of increasing positions in `columns`."""

    @classmethod
    def of(cls, subsets: Sequence[Subset], places: list[int]) -> Self:
        chosen = np.array([subsets[place] for place in places], np.intp)
        columns, members = np.unique(chosen, return_inverse=True)
        return cls(places, columns, members.reshape(chosen.shape))

    @property
    def size(self) -> int:
        return self.members.shape[1]

    def subset(self, member: int) -> Array:
        return self.columns[self.members[member]]

    def shared_and_own(self) -> tuple[Array, Array]:
        """The positions that every member holds, and a row of the others for each."""
        everywhere = np.bincount(self.members.ravel()) == len(self.members)
        own = self.members[~everywhere[self.members]].reshape(len(self.members), -1)
        return np.flatnonzero(everywhere), own


def families(subsets: Sequence[Subset], most: int, spare_columns: int) -> Iterator[Family]:
    """Of at most `most` subsets, with at most `spare_columns` more columns than any one has."""
    by_size: dict[int, list[int]] = {}
    for place, subset in enumerate(subsets):
        by_size.setdefault(len(subset), []).append(place)
    for size, alike in by_size.items():
        places: list[int] = []
        columns: set[int] = set()
        for place in alike:
            columns.update(subsets[place])
            if places and (len(places) == most or len(columns) > size + spare_columns):
                yield Family.of(subsets, places)
                places, columns = [], set(subsets[place])
            places.append(place)
        yield Family.of(subsets, places)
