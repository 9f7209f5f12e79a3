"""The data, folds and scoring of a cross-validation, and the subsets that are scored on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.weights import total_weight, weighted, weighted_variance, weights_at
from dimpipe.engine.access import Access
from dimpipe.errors import DataError, listing
from dimpipe.learners.folds import Folds
from dimpipe.learners.scoring.logits import (
    TEMPERATURES,
    at_best_temperature,
    brier_losses,
    log_losses,
    log_softmax,
    sklearn_score,
    tempered_log_losses,
)
from dimpipe.learners.scoring.metrics import (
    AUCS,
    AVERAGE_PRECISION,
    BRIER,
    CLASS_AVERAGES,
    FROM_COUNTS,
    FROM_ERRORS,
    LOG_LOSS,
    SILHOUETTE,
    UNDEFINED_IF_CONSTANT,
    ClassCounts,
)
from dimpipe.learners.scoring.ranking import average_precision, roc_auc
from dimpipe.learners.uses_target import LabelledData
from dimpipe.stats.additions import Additions
from dimpipe.stats.class_sums import ClassSums
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.storage.labels import is_long, sum_bands
from dimpipe.storage.masks import is_constant, selected

if TYPE_CHECKING:
    from dimpipe.learners.outputs import Observer

# Folds are checked on this many evenly spaced rows first, which nearly always settles it.
_CHECKED_FIRST = 4096


class LearnerError(DataError):
    """A learner could not be fitted or scored on some subset."""


class FitError(Exception):
    """A failure on one subset of a `SubsetFamily`. Scorers turn it into a `LearnerError`."""

    def __init__(self, member: int, reason: str) -> None:
        self.member, self.reason = member, reason


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of some subsets, as subsets x splits."""

    values: Array
    """Under temperature scaling there is a third axis, until the temperature is chosen."""
    correct: Array
    """How many test rows were given their own class; NaN if that was not counted."""
    error: Array | None = None
    """Standard errors, if the problem's observer has a jackknife."""

    @classmethod
    def uncounted(cls, values: Array, axes: int = 1) -> Self:
        """For a scoring that counts no right answers. It has two `axes` if one is of splits."""
        return cls(values, np.full(values.shape[:axes], np.nan))

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> Self:
        values = np.concatenate([part.values for part in parts])
        errors = [part.error for part in parts if part.error is not None]
        error = np.concatenate(errors) if errors else None
        return cls(values, np.concatenate([part.correct for part in parts]), error)

    def put(self, at: Any, other: "Scores") -> None:
        self.values[at], self.correct[at] = other.values, other.correct
        if self.error is not None and other.error is not None:
            self.error[at] = other.error


@dataclass(frozen=True, eq=False)
class LearningProblem(LabelledData):
    """What a learner is cross-validated on. Its `of_` methods turn model outputs into scores."""

    folds: Folds
    scoring: str
    learner: str
    """The learner's name, for messages."""
    names: Array | None
    """The columns' names, for messages."""
    seed: int = 0
    probabilistic: bool = False
    """Whether the learner's outputs for classes are logits."""
    by_default: bool = False
    """Whether no scoring was named, so that this one has only to rank subsets well."""
    tempered: bool = False
    """Whether log loss is taken after temperature scaling."""
    observer: "Observer | None" = None

    @property
    def ranks_two_classes(self) -> bool:
        """Whether the score needs only the order of the rows by the second class's lead."""
        precision = self.scoring == AVERAGE_PRECISION and 1 in self._labels
        return self.n_classes == 2 and (precision or self.scoring in AUCS)

    @property
    def _labels(self) -> list[Any]:
        classes = None if self.target is None else self.target.classes
        return [] if classes is None else classes.tolist()

    def blank_scores(self, subsets: int) -> Scores:
        shape = subsets, len(self.folds)
        values = np.full((*shape, TEMPERATURES) if self.tempered else shape, np.nan)
        error = None if self.observer is None else np.full(shape, np.nan)
        return Scores(values, np.full(shape, np.nan), error)

    def at_best_temperature(self, values: Array) -> Array:
        """Scores as subsets x splits, whether or not they have a third axis of temperatures."""
        if not self.tempered:
            return values
        return at_best_temperature(values, self.folds.test @ self.part_weights * self.efficiency)

    @cached_property
    def class_counts(self) -> Array:
        """The weight of the rows in each of parts x classes. A numeric target is one class."""
        return self._totals(self.weights)

    @cached_property
    def part_sizes(self) -> Array:
        """The number of rows in each part, whatever their weights."""
        return self.part_weights if self.weights is None else self._totals(None).sum(axis=1)

    @property
    def part_weights(self) -> Array:
        return self.class_counts.sum(axis=1)

    @cached_property
    def efficiency(self) -> float:
        """The independent rows that a unit of weight is worth: under 1 for fractional weights."""
        if self.weights is None:
            return 1.0
        sums = ClassSums.of(self.weights, self.weights, 0)
        return sums.effective_size / float(sums.totals[0])

    def _totals(self, weights: Array | None) -> Array:
        codes = self.y if self.n_classes else None
        shape = self.folds.parts, max(self.n_classes, 1)
        return sum_bands(partial(_cell_totals, shape), self.folds.part, codes, weights)

    def tested_in(self, split: int) -> tuple[Array, Array | None]:
        """The target and the weights of a split's test rows, in memory."""
        true, weights = self._tested_in(split)
        return true[:], weights_at(weights, slice(None))

    def labels_at(self, rows: Array) -> tuple[Array | None, Array | None]:
        """The target and the weights of these rows, in memory."""
        y = None if self.target is None else np.asarray(self.y[rows])
        return y, weights_at(self.weights, rows)

    def tested_sums(self, split: int) -> ClassSums:
        """The rows and weights of each class among a split's test rows."""
        return ClassSums.of(*self._tested_in(split), self.n_classes)

    def _tested_in(self, split: int) -> tuple[Any, Any]:
        tested = self.folds.rows_in(self.folds.test[split])
        return selected(self.y, tested), selected(self.weights, tested)

    def priors(self, trained: Array, weights: Array | None = None) -> Array:
        """The classes' shares of these training labels."""
        return np.bincount(trained, weights, self.n_classes) / total_weight(weights, len(trained))

    def without_rows(self) -> Self:
        """A copy to send to tasks, which get the values as `LoadedColumns`."""
        return replace(self, rows=StackedRows(()))

    def check_folds(self) -> None:
        """Refuse folds on which the scoring is undefined, where scikit-learn gives a constant."""
        if self.scoring not in (*UNDEFINED_IF_CONSTANT, *CLASS_AVERAGES, SILHOUETTE):
            return
        # An area is 0.5 on a fold of one class, which changes no ranking of subsets.
        tolerant = self.scoring in CLASS_AVERAGES or (self.by_default and self.scoring in AUCS)
        enough = any if tolerant else all
        if enough(map(self._scorable, self.folds.test)):
            return
        fault, remedy = "tests fewer than 3 rows", ""
        if self.target is not None:
            other = "accuracy" if self.n_classes else "neg_mean_squared_error"
            fault, remedy = "tests rows with one target value", f', or "scoring: {other}"'
        raise DataError(
            f"{self.rows.name}: a fold {fault}, where {self.scoring} is undefined. "
            f"Use fewer folds or more test rows{remedy}."
        )

    def _scorable(self, parts: Array) -> bool:
        if self.target is None:
            return bool(parts @ self.part_sizes >= 3)
        part, values = self.folds.part, self.y
        stride = max(len(part) // _CHECKED_FIRST, 1)
        first = slice(_CHECKED_FIRST) if is_long(len(part)) else slice(None, None, stride)
        if not is_constant(values[first][parts[part[first]]]):
            return True
        return not is_constant(selected(values, self.folds.rows_in(parts)))

    def failure(self, subset: Array, reason: str) -> LearnerError:
        columns = listing(subset if self.names is None else self.names[subset])
        return LearnerError(f"{self.learner} failed on the columns {columns}: {reason}")

    @property
    def nbytes(self) -> int:
        """The memory of the folds, the encoded target and the weights."""
        held = self.folds.part, None if self.target is None else self.y, self.weights
        return sum(one.nbytes for one in held if one is not None)

    @property
    def fewest_training_rows(self) -> int:
        return int((self.folds.train @ self.part_sizes).min())

    def of_classes(self, true_positives: Array, n_predicted: Array, n_true: Array) -> Scores:
        """Scores from counts whose last axis is the class."""
        arrays = np.broadcast_arrays(true_positives, n_predicted, n_true)
        counts = ClassCounts(*(array.astype(float) for array in arrays))
        return Scores(getattr(counts, self.scoring)(), counts.true_positives.sum(-1))

    def of_errors(self, errors: Array, squares: Array, rows: Array) -> Scores:
        values = FROM_ERRORS[self.scoring](np.maximum(errors, 0), squares, rows)
        return Scores(values, np.full(values.shape, np.nan))

    def of_predictions(self, predicted: Array, true: Array, weights: Array | None = None) -> Scores:
        """Scores of one split, from a row of predictions for each subset."""
        if not self.n_classes:
            if self.scoring not in FROM_ERRORS:
                return self._by_sklearn(predicted, true, weights)
            errors = weighted((predicted - true) ** 2, weights).sum(axis=1)
            rows = np.asarray(total_weight(weights, len(true)))
            return self.of_errors(errors, rows * weighted_variance(true, weights), rows)
        count, codes = self.n_classes, predicted.astype(np.intp, copy=False)
        # One count for each predicted class and whether it was right.
        counts = [np.bincount(2 * row + (row == true), weights, 2 * count) for row in codes]
        wrong, right = np.reshape(counts, (-1, count, 2)).transpose(2, 0, 1)
        return self.of_classes(right, wrong + right, np.bincount(true, weights, count))

    def of_logits(
        self, logits: Array, true: Array, priors: Array | None = None, weights: Array | None = None
    ) -> Scores:
        """Scores of one split, from subsets x classes x rows. Tempering needs the priors."""
        if self.scoring in FROM_COUNTS:
            return self.of_predictions(logits.argmax(axis=1), true, weights)
        rows = total_weight(weights, len(true))
        if self.tempered:
            assert priors is not None
            return Scores.uncounted(-tempered_log_losses(logits, true, priors, weights) / rows)
        if self.scoring in AUCS:
            if self.probabilistic and self.n_classes > 2:
                logits = log_softmax(logits)
            return Scores.uncounted(np.array(roc_auc(logits, true, weights)))
        if self.ranks_two_classes:
            label = self._labels.index(1)
            return Scores.uncounted(np.array(average_precision(logits, true, label, weights)))
        if self.scoring in (LOG_LOSS, BRIER):
            losses = log_losses if self.scoring == LOG_LOSS else brier_losses
            return Scores.uncounted(-weighted(losses(logits, true), weights).sum(axis=1) / rows)
        return self._by_sklearn(logits, true, weights)

    def of_indicators(
        self, fitted: Array, true: Array, trained: Array, weights: Array | None
    ) -> Scores:
        """Scores of one split, from least squares on class indicators, as subsets x classes x rows.

        `trained` marks the classes that had training rows.
        """
        if self.scoring not in FROM_ERRORS:
            logits = np.where(trained[:, None], fitted, -np.inf)
            return self.of_logits(logits, true, weights=weights)
        errors = fitted - (true == np.arange(self.n_classes)[:, None])
        return Scores.uncounted(-np.average((errors**2).mean(axis=1), 1, weights))

    def _by_sklearn(self, outputs: Array, true: Array, weights: Array | None) -> Scores:
        assert self.target is not None
        classes, values = self.target.classes, []
        labels = true if classes is None else classes[true]
        for member, own in enumerate(outputs):
            try:
                values.append(
                    sklearn_score(self.scoring, own, labels, classes, self.probabilistic, weights)
                )
            except AttributeError:
                reason = f"it gives no probabilities, which {self.scoring} needs. Use lda."
                raise FitError(member, reason) from None
            except ValueError as error:
                raise FitError(member, " ".join(str(error).split())) from error
            if not math.isfinite(values[-1]):
                raise FitError(member, f"its {self.scoring} is not a number. Use fewer folds.")
        return Scores.uncounted(np.array(values))


def _cell_totals(
    shape: tuple[int, int], part: Array, codes: Array | None, weights: Array | None
) -> Array:
    cells = part.astype(np.intp) * shape[1]
    if codes is not None:
        cells += codes
    return np.bincount(cells, weights, math.prod(shape)).reshape(shape)


class Scorer(Protocol):
    """Cross-validates a learner on subsets of columns. Creating one reads no data."""

    method: str
    more_passes: str
    """Words for `dimpipe plan`, if it may need more than one pass."""

    def plan(self, size: int) -> Access:
        """How it would read the data for subsets of this size; raises if they cannot fit."""

    def plan_once(self, sizes: Sequence[int]) -> tuple[Access, int]:
        """The same for one call of `score`, on nested subsets of these sizes; and its passes."""

    def score(self, subsets: Sequence[Subset]) -> Scores: ...


@dataclass(frozen=True, eq=False)
class SubsetFamily:
    """Subsets of one size with few columns between them, so that they can share work."""

    places: list[int]
    """The subsets' positions in the batch that is being scored."""
    columns: Array
    """Every column that any of them holds."""
    members: Array
    """A row for each subset, of increasing positions in `columns`."""

    @classmethod
    def of(cls, subsets: Sequence[Subset], places: list[int]) -> Self:
        if isinstance(subsets, Additions):
            chosen = subsets.members[places]
        else:
            chosen = np.array([subsets[place] for place in places], np.intp)
        columns, members = np.unique(chosen, return_inverse=True)
        return cls(places, columns, members.reshape(chosen.shape))

    @property
    def size(self) -> int:
        return self.members.shape[1]

    def subset(self, member: int) -> Array:
        return self.columns[self.members[member]]

    def shared_and_own(self) -> tuple[Array, Array]:
        """Positions in `columns`: those that all subsets hold, and a row of the rest for each."""
        everywhere = np.bincount(self.members.ravel()) == len(self.members)
        own = self.members[~everywhere[self.members]].reshape(len(self.members), -1)
        return np.flatnonzero(everywhere), own


def subset_families(
    subsets: Sequence[Subset], most: int, spare_columns: int
) -> Iterator[SubsetFamily]:
    """Families of up to `most` subsets of one size, which span `spare_columns` more at most."""
    if isinstance(subsets, Additions):
        every, step = list(range(len(subsets))), min(most, spare_columns + 1)
        yield from (SubsetFamily.of(subsets, every[at : at + step]) for at in every[::step])
        return
    by_size: dict[int, list[int]] = {}
    for place, subset in enumerate(subsets):
        by_size.setdefault(len(subset), []).append(place)
    for size, alike in by_size.items():
        places: list[int] = []
        columns: set[int] = set()
        for place in alike:
            columns.update(subsets[place])
            if places and (len(places) == most or len(columns) > size + spare_columns):
                yield SubsetFamily.of(subsets, places)
                places, columns = [], set(subsets[place])
            places.append(place)
        yield SubsetFamily.of(subsets, places)
