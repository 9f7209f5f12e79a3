"""Selection by gates: each column is multiplied by a number in [0, 1], which starts at 1.

Each step fits the learner to the gated columns, then takes a projected gradient step on the gates
against the fit's objective + penalty x sum of gates. The penalty grows from step to step, so the
gates close in turn, which ranks the columns. The indicators of a category share one gate.

The ranking that is used comes from all the rows. Each fold ranks the columns again on its training
rows alone, and its test rows give the loss of keeping each number of them.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.params import doc
from dimpipe.selection.embedded.design import FOLDS, WHOLE_AND_FOLDS, Design
from dimpipe.selection.embedded.gated_fits import (
    GatedFits,
    GroupedLinearFits,
    KernelFits,
    LinearFits,
    SharedGates,
)
from dimpipe.selection.embedded.learner import MAX_PATH_STEPS, EmbeddedLearner, RegularizationPath

# A gate that makes no difference closes in ten steps, and none moves by more than twice this.
_STEP = 0.1
_PENALTY_GROWTH = 1.2
# The default L2 penalty for each row. Without one, a weight could grow to undo its gate.
_DEFAULT_L2 = 0.1
# This many consecutive sizes are tried from the smallest, and as many spread up to the largest.
_SIZES = 12

Strength = Annotated[float, Field(gt=0)] | None


@dataclass(frozen=True, eq=False)
class _GateHistory:
    """How the gates closed. The first fit is the one on all the rows."""

    ranks: Array
    """Fits x columns: 0 for the gate that closed last."""
    gates: Array
    """Steps x columns, of the first fit."""
    penalties: Array
    """At each step of the first fit."""


def _close_gates(fits: GatedFits, varying: Array, forced: Array, smallest: int) -> _GateHistory:
    """Close the gates of every fit, each by its own gradient, until `smallest` are left."""
    gates = varying.astype(float)
    steps_open, last_value, total = np.zeros((3, *gates.shape))
    first_gates, first_penalties = [], []
    for step in range(MAX_PATH_STEPS):
        gradient, is_open = fits.gradient(gates), gates > 0
        moving = is_open & ~forced
        if step == 0:
            # The penalty starts at the mean size of the gradient.
            mean = np.abs(gradient[:, ~forced]).sum(axis=1) / np.maximum(moving.sum(axis=1), 1)
            penalties = np.where(mean > 0, mean, 1)
        first_gates.append(gates[0].copy())
        first_penalties.append(penalties[0])
        steps_open += is_open
        total += gates
        gates -= np.where(moving, _STEP * np.clip(gradient / penalties[:, None] + 1, -2, 2), 0)
        last_value[is_open] = gates[is_open]
        # Rounded, so that ten steps of 0.1 reach exactly 0.
        gates = np.clip(gates.round(9), 0, 1)
        # A fit that is done has all its gates closed, so that it costs no more work.
        done = np.count_nonzero(is_open | forced, axis=1) <= smallest
        done |= np.count_nonzero((gates > 0) | forced, axis=1) < smallest
        done |= ~gates[:, ~forced].any(axis=1)
        if done.all():
            break
        gates[done] = 0
        penalties = penalties * _PENALTY_GROWTH
    # Forced columns come first, and then those that stayed open longest. Of gates that closed in
    # one step, the one that overshot zero by least comes first. `lexsort` takes the last key first.
    keys = -total.round(6), -last_value.round(6), -steps_open, np.broadcast_to(~forced, gates.shape)
    ranks = np.lexsort(keys).argsort(axis=1)
    return _GateHistory(ranks, np.array(first_gates), np.array(first_penalties))


def _sizes_to_try(passed: Array, smallest: int, largest: int) -> Array:
    """The sizes that the gates passed through, and more in the range, in decreasing order."""
    first = np.arange(smallest, smallest + _SIZES).clip(max=largest)
    spread = np.geomspace(smallest, largest, _SIZES).round().astype(int)
    sizes = np.unique(np.concatenate([passed[passed >= smallest], first, spread]))
    return sizes[sizes <= max(passed.max(), smallest)][::-1]


def _linear_fits(design: Design, which: slice, l2: Array, *, logistic: bool) -> GatedFits:
    fits = LinearFits(design, which, l2, logistic)
    return GroupedLinearFits(fits) if design.variables.categorical else fits


class _Gated(EmbeddedLearner):
    def fits(self, design: Design, which: slice) -> GatedFits:
        """The learner, for some of the design's `fits`."""
        raise NotImplementedError

    def path(self, design: Design, sizes: tuple[int, int], forced: Array) -> RegularizationPath:
        varying = design.variables.sum(design.scales(WHOLE_AND_FOLDS)) > 0
        history = _close_gates(self.fits(design, WHOLE_AND_FOLDS), varying, forced, sizes[0])
        passed = np.count_nonzero((history.gates > 0) | forced, axis=1)
        tried = _sizes_to_try(passed, *sizes)
        folds = self.fits(design, FOLDS)

        def held_out_losses(size: int) -> Array:
            # The kept columns' gates are put back to 1, as the columns would be used.
            kept = varying & (history.ranks < size)
            return folds.losses(kept[1:].astype(float), design.test)

        losses = np.array([held_out_losses(size) for size in tried])
        steps = np.array([np.flatnonzero(passed >= size).max(initial=0) for size in tried])
        weights = history.gates[steps]
        weights[history.ranks[0] >= tried[:, None]] = 0
        return RegularizationPath(weights, losses, history.penalties[steps], held_out_losses(0))


class GatedRidge(_Gated, title="ridge"):
    """Gates on least squares."""

    method = "gates on ridge regression"
    least_squares = True
    takes_weights = True

    alpha: Annotated[
        Strength, doc("The penalty on squared weights. By default a tenth of the rows.")
    ] = None

    def fits(self, design: Design, which: slice) -> GatedFits:
        default = _DEFAULT_L2 * (design.fits[which] @ design.ones**2)
        l2 = np.full(len(default), self.alpha) if self.alpha else default
        return _linear_fits(design, which, l2, logistic=False)


class GatedLogistic(_Gated, title="logistic"):
    """Gates on logistic regression. It samples 20,000 rows unless `max_rows` is set."""

    only = "classification"
    default_max_rows = 20_000
    method = "gates on logistic regression"
    takes_weights = True

    C: Annotated[
        Strength, doc("The inverse of the penalty on squared weights. By default 50 over the rows.")
    ] = None

    def fits(self, design: Design, which: slice) -> GatedFits:
        # The log loss has at most a quarter of the squared error's curvature.
        default = _DEFAULT_L2 / 5 * (design.fits[which] @ design.ones**2)
        l2 = np.full(len(default), 1 / self.C) if self.C else default
        return _linear_fits(design, which, l2, logistic=True)


class GatedKernelRidge(_Gated, title="kernel_ridge"):
    """Gates on ridge regression with a Gaussian kernel, which finds columns that matter only
    together. It samples 3,000 rows unless `max_rows` is set.
    """

    default_max_rows = 3000
    method = "gates on kernel ridge regression"
    takes_sparse = False

    alpha: Annotated[float, Field(gt=0), doc("The penalty on the fitted function's size.")] = 1.0
    gamma: Annotated[
        float, Field(gt=0), doc("The kernel is exp(-gamma x the gated mean squared difference).")
    ] = 1.0

    def extra_bytes(self, n_rows: int) -> int:
        return 3 * 8 * n_rows**2  # kernel matrices

    def fits(self, design: Design, which: slice) -> GatedFits:
        # A category adds as much to the squared distances as a numeric column does.
        fits, variables = KernelFits(design, which, self.alpha, self.gamma), design.variables
        return SharedGates(fits, variables, variables.sizes**-0.5)
