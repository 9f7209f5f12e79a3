"""Each column's in-or-out choice, relaxed to a gate in [0, 1] that multiplies it.

Each step fits the learner to the gated columns, then takes a projected gradient step on the gates
against the fit's objective + penalty x sum of gates. The penalty grows from step to step, so the
gates close in turn, which ranks the columns.

All the rows give the ranking that is used. Each fold ranks the columns again on its training rows
alone, and its test rows say what the first so many are worth.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.engine.access import Access
from dimpipe.params import doc
from dimpipe.selection.embedded.gated_fits import GatedFits, KernelFits, LinearFits
from dimpipe.selection.embedded.learner import MOST_STEPS, Design, EmbeddedLearner, Path, Study

# A gate that makes no difference closes in ten steps, and none moves by more than twice this.
_STEP = 0.1
_PENALTY_GROWTH = 1.2
# Gates only matter to a learner whose weights are held back: this much for each row, by default.
_USUAL_SHRINKAGE = 0.1
# How many sizes are tried one by one from the smallest, and again spread up to the largest.
_SIZES = 12

Strength = Annotated[float, Field(gt=0)] | None


@dataclass(frozen=True, eq=False)
class _Descent:
    ranks: Array
    """Fits x columns: 0 for the gate that closed last."""
    gates: Array
    """Steps x columns, of the first fit."""
    penalties: Array
    """Of the first fit."""


def _descend(fits: GatedFits, varying: Array, forced: Array, smallest: int) -> _Descent:
    """Close the gates of every fit, each by its own gradient, until `smallest` are left."""
    gates, penalties = varying.astype(float), np.zeros(len(varying))
    lifetimes, last, totals = np.zeros((3, *gates.shape))
    steps: list[tuple[Array, float]] = []
    for _ in range(MOST_STEPS):
        gradient, opened = fits.gradient(gates), gates > 0
        if steps:
            penalties = penalties * _PENALTY_GROWTH
        else:
            typical = np.abs(gradient * ~forced).sum(axis=1)
            typical /= np.maximum((opened & ~forced).sum(axis=1), 1)
            penalties = np.where(typical > 0, typical, 1)
        steps.append((gates[0].copy(), penalties[0]))
        lifetimes += opened
        totals += gates
        gates -= _STEP * np.clip(gradient / penalties[:, None] + 1, -2, 2) * (opened & ~forced)
        last[opened] = gates[opened]
        # Rounding keeps what is left of ten steps of a tenth from counting as open.
        gates = np.clip(gates.round(9), 0, 1)
        gates[np.count_nonzero(opened | forced, axis=1) <= smallest] = 0
        gates[np.count_nonzero((gates > 0) | forced, axis=1) < smallest] = 0
        gates[~(gates * ~forced).any(axis=1)] = 0
        if not gates.any():
            break
    # Of gates that closed in one step, the one that overshot zero by least comes first.
    keys = -totals.round(6), -last.round(6), -lifetimes, np.broadcast_to(~forced, gates.shape)
    return _Descent(np.lexsort(keys).argsort(axis=1), *map(np.array, zip(*steps, strict=True)))


def _sizes_to_try(passed: Array, smallest: int, largest: int) -> Array:
    """From the most columns down: sizes that the gates passed through, and more in the range."""
    first = np.arange(smallest, smallest + _SIZES).clip(max=largest)
    spread = np.geomspace(smallest, largest, _SIZES).round().astype(int)
    sizes = np.unique(np.concatenate([passed[passed >= smallest], first, spread]))
    return sizes[sizes <= max(passed.max(), smallest)][::-1]


class _Gated(EmbeddedLearner):
    def fits(self, design: Design, train: Array) -> GatedFits:
        """One for each mask over the rows."""
        raise NotImplementedError

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> Path:
        train = np.vstack([np.ones(len(design.y), bool), design.train])
        varying = np.array([design.scales(rows) > 0 for rows in train])
        descent = _descend(self.fits(design, train), varying, forced, sizes[0])
        passed = np.count_nonzero((descent.gates > 0) | forced, axis=1)
        tried = _sizes_to_try(passed, *sizes)

        # Sizes are compared with the open gates at 1, as their columns would be used.
        folds, ranks = self.fits(design, design.train), descent.ranks
        losses = [
            folds.losses(1.0 * (varying & (ranks < size))[1:], design.test) for size in [*tried, 0]
        ]
        steps = np.array([np.flatnonzero(passed >= size).max(initial=0) for size in tried])
        weights = descent.gates[steps]
        weights *= ranks[0] < tried[:, None]
        return Path(weights, np.array(losses[:-1]), descent.penalties[steps], losses[-1])


class GatedRidge(_Gated, title="ridge"):
    """Gates on least squares."""

    method = "gates on ridge regression"

    alpha: Annotated[
        Strength, doc("The penalty on squared weights. By default a tenth of the rows.")
    ] = None

    def fits(self, design: Design, train: Array) -> GatedFits:
        usual = _USUAL_SHRINKAGE * (train @ design.ones**2)
        shrinkage = np.full(len(train), self.alpha) if self.alpha else usual
        return LinearFits(design, train, shrinkage, logistic=False)


class GatedLogistic(_Gated, title="logistic"):
    """Gates on logistic regression. It samples 20,000 rows unless `max_rows` is set."""

    only = "classification"
    default_max_rows = 20_000
    method = "gates on logistic regression"

    C: Annotated[
        Strength, doc("The inverse of the penalty on squared weights. By default 50 over the rows.")
    ] = None

    def plan(self, study: Study) -> Access:
        return study.plan_rows()

    def design(self, study: Study) -> Design:
        return study.from_rows()

    def fits(self, design: Design, train: Array) -> GatedFits:
        # The log loss has at most a quarter of the squared error's curvature.
        usual = _USUAL_SHRINKAGE / 5 * train.sum(axis=1)
        shrinkage = np.full(len(train), 1 / self.C) if self.C else usual
        return LinearFits(design, train, shrinkage, logistic=True)


class GatedKernelRidge(_Gated, title="kernel_ridge"):
    """Gates on ridge regression with a Gaussian kernel, which finds columns that matter only
    together. It samples 3,000 rows unless `max_rows` is set.
    """

    default_max_rows = 3000
    method = "gates on kernel ridge regression"

    alpha: Annotated[float, Field(gt=0), doc("The penalty on the fitted function's size.")] = 1.0
    gamma: Annotated[
        float, Field(gt=0), doc("The kernel is exp(-gamma x the gated mean squared difference).")
    ] = 1.0

    def plan(self, study: Study) -> Access:
        return study.plan_rows(working=3 * 8 * study.rows.shape[0] ** 2, dense=True)

    def design(self, study: Study) -> Design:
        return study.from_rows(dense=True)

    def fits(self, design: Design, train: Array) -> GatedFits:
        return KernelFits(design, train, self.alpha, self.gamma)
