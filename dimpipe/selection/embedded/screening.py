"""The lasso at one penalty on tall rows in memory, without the moments of every column.

Those take rows x columns^2 products, though few columns may get any weight. So the lasso is solved
from the moments of the likely ones, and one product with its residuals checks all the others: a
column rightly has no weight if its gradient is under the penalty (Tibshirani et al., 2012).
"""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Workspace
from dimpipe.arrays.moments import Moments
from dimpipe.learners.folds import Folds
from dimpipe.learners.uses_target import LabelledData
from dimpipe.selection.embedded.design import Design
from dimpipe.selection.embedded.lasso import Lasso
from dimpipe.selection.embedded.learner import (
    EmbeddedLearner,
    design_from_moments,
    design_in_place,
    is_near_centred,
    is_plain_array,
)
from dimpipe.selection.variables import Variables

# With fewer columns than this for each vector of residuals, checking costs as much as the moments.
_COLUMNS_PER_RESIDUAL = 50
# Screening is given up if more than this share of the columns is wanted, or after so many checks.
_LARGEST_SHARE, _MOST_CHECKS = 1 / 8, 3
# A column is likely if its gradient is this near the penalty, since the folds' gradients differ.
_LIKELY_SHARE = 0.8
_SAMPLED_ROWS = 1000


def screening_bytes(learner: EmbeddedLearner, labelled: LabelledData, folds: Folds) -> int:
    """The memory for the likely columns, their copies and residuals; 0 if it does not suit."""
    data, (height, width) = labelled.dataset, labelled.rows.shape
    n_residuals = (len(folds) + 1) * (labelled.n_classes if labelled.n_classes > 2 else 1)
    at_one_penalty = isinstance(learner, Lasso) and learner.alpha is not None
    plain = is_plain_array(data) and not data.categories
    if not (at_one_penalty and plain) or width < _COLUMNS_PER_RESIDUAL * n_residuals:
        return 0
    return 8 * height * (round(3 * _LARGEST_SHARE * width) + 6 * n_residuals)


def screened_design(
    lasso: Lasso, labelled: LabelledData, folds: Folds, forced: Array
) -> Design | None:
    """A design in which columns that no fit gives weight to are zero. None if few are such."""
    rows = design_in_place(labelled, folds)
    kept = forced | _likely(lasso, rows)
    for _ in range(_MOST_CHECKS):
        if kept.mean() > _LARGEST_SHARE or not is_near_centred(rows):
            break
        columns = np.flatnonzero(kept)
        values = rows.x[:, columns]
        few = _compressed(values, rows.y, folds)
        weights = lasso.weights(few, forced[columns])
        shares = _gradient_shares(lasso, rows, rows.y.T - weights.mT @ values.T)
        if (shares[~kept] <= 1).all():
            x = np.zeros((len(few.x), len(kept)), order="F")
            x[:, columns] = few.x
            return replace(few, x=x, variables=rows.variables)
        kept |= shares > _LIKELY_SHARE
    return None


def _compressed(x: Array, y: Array, folds: Folds) -> Design:
    part, workspace, each = folds.part[:], Workspace(), []
    for number in range(folds.parts):
        rows = np.flatnonzero(part == number)
        each.append(Moments.of(np.hstack([x[rows], y[rows]]), FLOAT64, workspace))
    stacked = ([getattr(one, name) for one in each] for name in ("count", "mean", "scatter"))
    parts = Moments(*map(np.array, stacked))
    return design_from_moments(parts, folds, Variables(np.arange(x.shape[1] + 1)))


def _likely(lasso: Lasso, rows: Design) -> Array:
    """A mask of at least one column, by the gradients at weights of zero. It is only a guess."""
    height = len(rows.y)
    with np.errstate(all="ignore"):  # `is_near_centred` checks the values
        norms = np.linalg.norm((rows.y - rows.y.mean(axis=0)).T @ rows.x, axis=0) / height
        if lasso.standardize:
            stds = rows.x[:: max(height // _SAMPLED_ROWS, 1)].std(axis=0)
            norms /= np.where(stds > 0, stds, np.inf)
    likely = norms > _LIKELY_SHARE * (lasso.alpha or 0)
    likely[norms.argmax()] = True
    return likely


def _gradient_shares(lasso: Lasso, rows: Design, residuals: Array) -> Array:
    """Each column's steepest gradient over its penalty. `residuals` is fits x outputs x rows."""
    used, squares = rows.fits[:, None], rows.moments[1]
    counts = rows.fits.sum(axis=1, keepdims=True)
    errors = (residuals - residuals.mean(axis=2, keepdims=True, where=used)) * used
    gradients = (errors.reshape(-1, len(rows.y)) @ rows.x).reshape(*errors.shape[:2], -1)
    penalties = lasso.alpha * (np.sqrt(counts * squares) if lasso.standardize else counts)
    return (np.linalg.norm(gradients, axis=1) / np.where(squares > 0, penalties, np.inf)).max(0)
