"""Classifiers that were fitted from moments, and what they make of a block's test rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import squared_lengths
from dimpipe.arrays.weights import weights_at
from dimpipe.data.block import Block
from dimpipe.learners.folds import Folds
from dimpipe.learners.problem import SubsetFamily
from dimpipe.learners.scoring.logits import (
    LEAST_TEMPERED_SHARE,
    TEMPERATURES,
    log_softmax,
    tempered_log_losses,
)
from dimpipe.learners.scoring.ranking import binned_counts, decision_values


@dataclass(frozen=True, eq=False)
class Models:
    """A family's classifiers for each split, in the form that `loops` describes.

    Each array starts with an axis of splits. Then `origin` is columns; `constant`, models x
    classes; `linear`, models x classes x size; `centres`, classes x columns; and `whitening`,
    models x classes x size x size, or x 1 for a diagonal.
    """

    origin: Array
    constant: Array
    linear: Array | None = None
    centres: Array | None = None
    whitening: Array | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)

    @property
    def diagonal(self) -> bool:
        return self.whitening is not None and self.whitening.shape[-1] == 1

    def logits(self, split: int, rows: Array, family: SubsetFamily) -> Array:
        """Models x classes x rows, by BLAS: the quicker way for one model, or a large one."""
        origin, constant, linear, centres, whitening = self.of_split(split)
        rows = _columns_of(family, rows) - origin
        logits = np.empty((*constant.shape, len(rows)))
        for model, columns in enumerate(family.members):
            own = rows if family.size == rows.shape[1] else rows[:, columns]
            if linear.size:
                logits[model] = linear[model] @ own.T
                continue
            for label, root in enumerate(whitening[model]):
                gaps = own - centres[label, columns]
                logits[model, label] = -squared_lengths(
                    gaps * root.T if self.diagonal else gaps @ root.T
                )
        logits += constant[..., None]
        return logits

    def leads(self, split: int, rows: Array, family: SubsetFamily) -> Array:
        """Of two classes, the second's logit less the first's, as models x 1 x rows."""
        if self.linear is None:
            return np.diff(self.logits(split, rows, family), axis=1)
        # All the models as one product, with zeros for the columns that each lacks.
        weights = np.zeros((len(family.members), len(family.columns)))
        linear, constant = self.linear[split], self.constant[split]
        weights[np.arange(len(weights))[:, None], family.members] = linear[:, 1] - linear[:, 0]
        leads = weights @ (_columns_of(family, rows) - self.origin[split]).T
        leads += constant[:, 1:] - constant[:, :1]
        return leads[:, None]

    def of_split(self, split: int) -> tuple[Array, ...]:
        """One split's arrays, for Numba. A missing one is empty, with its usual number of axes."""
        parts = self.origin, self.constant, self.linear, self.centres, self.whitening
        return tuple(
            np.empty((0,) * axes) if part is None else np.ascontiguousarray(part[split])
            for part, axes in zip(parts, (1, 2, 3, 2, 4), strict=True)
        )


def _columns_of(family: SubsetFamily, rows: Array) -> Array:
    return rows if len(family.columns) == rows.shape[1] else rows[:, family.columns]


FitModels = Callable[[Moments, Moments, SubsetFamily], Models]
"""Fits a family's models from training moments: by split and class, and by split alone."""

Fitted = list[tuple[SubsetFamily, Models]]


def logits_of(fitted: Fitted, rows: Array, split: int = 0) -> Array:
    return np.concatenate([models.logits(split, rows, family) for family, models in fitted])


def leads_of(fitted: Fitted, rows: Array, split: int) -> Array:
    return np.concatenate([models.leads(split, rows, family) for family, models in fitted])


def log_proba_of(fitted: Fitted, rows: Array, split: int) -> Array:
    return log_softmax(logits_of(fitted, rows, split)).astype(np.float32)


def _tests_in(folds: Folds, truth: Array, block: Block) -> Iterator[tuple[int, Array, Array]]:
    """Each split, with the places and the classes of the block's rows that it tests."""
    part, true = folds.part[block.rows], truth[block.rows]
    for split, tested in enumerate(folds.test):
        rows = np.flatnonzero(tested[part])
        yield split, rows, true[rows].astype(np.int64)


def _spans(fitted: Fitted) -> list[slice]:
    """Where each family's models lie among them all."""
    ends = np.cumsum([0, *(len(family.places) for family, _ in fitted)])
    return [slice(start, stop) for start, stop in pairwise(ends.tolist())]


def class_counts_of_block(folds: Folds, truth: Array, fitted: Fitted, block: Block) -> Array:
    """Counts, as splits x models x (true positives, predictions) x classes."""
    values, spans = np.ascontiguousarray(block.dense()), _spans(fitted)
    classes = fitted[0][1].constant.shape[2]
    counts = np.zeros((len(folds), spans[-1].stop, 2, classes))
    for split, rows, true in _tests_in(folds, truth, block):
        weights = weights_at(block.weights, rows)
        for (family, models), span in zip(fitted, spans, strict=True):
            own = counts[split, span]
            if len(family.members) == 1 and not models.diagonal:
                [logits] = models.logits(split, values.take(rows, axis=0), family)
                predicted = logits.argmax(axis=0)
                right = predicted == true
                own[0, 0] = np.bincount(predicted[right], weights_at(weights, right), classes)
                own[0, 1] = np.bincount(predicted, weights, classes)
            else:
                from dimpipe.learners.gaussian.loops import add_class_counts

                subsets = family.columns, family.members, models.of_split(split)
                add_class_counts(values, rows, true, weights, *subsets, own)
    return counts


def log_losses_of_block(
    priors: Array, folds: Folds, truth: Array, fitted: Fitted, block: Block
) -> Array:
    """Summed log losses, as splits x models x temperatures."""
    values, spans = np.ascontiguousarray(block.dense()), _spans(fitted)
    losses = np.zeros((len(folds), spans[-1].stop, TEMPERATURES))
    for split, rows, true in _tests_in(folds, truth, block):
        weights = weights_at(block.weights, rows)
        for (family, models), span in zip(fitted, spans, strict=True):
            own = losses[split, span]
            if len(family.members) == 1 and not models.diagonal:
                logits = models.logits(split, values.take(rows, axis=0), family)
                own[:] = tempered_log_losses(logits, true, priors[split], weights)
            else:
                from dimpipe.learners.gaussian.loops import add_log_losses

                subsets = family.columns, family.members, models.of_split(split)
                add_log_losses(
                    values, rows, true, weights, *subsets, priors[split], LEAST_TEMPERED_SHARE, own
                )
    return losses


def outputs_of_block(
    outputs: Callable[..., Array], folds: Folds, truth: Array, fitted: Fitted, block: Block
) -> list[list[Array]]:
    """Each split's outputs, inside a list of one so that `+=` collects those of all blocks."""
    values, tests = block.dense(), _tests_in(folds, truth, block)
    return [[outputs(fitted, values.take(rows, axis=0), split) for split, rows, _ in tests]]


def binned_counts_of_block(
    probabilistic: bool,
    edges: list[Array],
    folds: Folds,
    truth: Array,
    fitted: Fitted,
    block: Block,
) -> Array:
    """The `binned_counts` of each split."""
    values, by_split = block.dense(), []
    for split, rows, true in _tests_in(folds, truth, block):
        decisions = decision_values(
            logits_of(fitted, values.take(rows, axis=0), split), probabilistic
        )
        weights = weights_at(block.weights, rows)
        by_split.append(binned_counts(decisions, edges[split], true, weights))
    return np.array(by_split)
