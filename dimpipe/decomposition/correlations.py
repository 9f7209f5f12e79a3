"""The correlation matrix, or its wide root, for factor analysis and for counting components."""

from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, Workspace
from dimpipe.arrays.moments import Moments
from dimpipe.arrays.points import as_dense
from dimpipe.arrays.weights import root_weighted
from dimpipe.base.step import StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.parallel_analysis import outliers_footprint, supported_factors
from dimpipe.engine.access import access
from dimpipe.stats.moments import check_spreads, scatter_footprint, scatter_moments
from dimpipe.stats.sampling import gather_rows, gathering_footprint

# Square matrices held: the scatter, the correlations, a scaled copy, and LAPACK's workspace.
_SQUARES_TO_FINISH = 8
# From this many columns for each row, the rows take less memory than their correlation matrix.
_WIDE = 2
# They are then held as read, without constant columns, scaled, and in algebra on their Gram matrix.
_COPIES_OF_ROWS = 5


def plan_correlations(data: Dataset, *, counting: bool) -> StepPlan:
    """The plan of `find_correlations`, and of `count_supported` if `counting`."""
    width = data.shape[1]
    # Parallel analysis shuffles wide rows themselves, with their repeats written out.
    height = round(data.total_weight) if counting else data.shape[0]
    if wide := width >= _WIDE * height:
        footprint = gathering_footprint(data, data.shape[0], FLOAT64)
        finish = _COPIES_OF_ROWS * 8 * height * width
    else:
        footprint = scatter_footprint(data, FLOAT64)
        finish = _SQUARES_TO_FINISH * footprint.summary
    reading, more = access(data, replace(footprint, finish=finish)), ""
    if counting and not wide:
        outliers = outliers_footprint(data)
        peak = access(data, replace(outliers, finish=outliers.finish + finish)).peak
        reading = replace(reading, peak=max(reading.peak, peak))
        more = "one more if the number of factors is in doubt"
    return StepPlan(
        f"the {'rows' if wide else 'covariance matrix'} in float64",
        passes=1,
        access=reading,
        output=data,
        more_passes=more,
        scatter=None if wide else FLOAT64,
    )


def find_correlations(data: Dataset, plan: StepPlan) -> tuple[Moments, Array]:
    """The columns' moments, and the correlation matrix of those that vary or its wide root."""
    return _from_rows(data) if plan.scatter is None else _from_scatter(data)


def count_supported(data: Dataset, moments: Moments, correlation: Array) -> int:
    """Parallel analysis of what `find_correlations` gave."""
    varying = np.flatnonzero(moments.varies)
    centered = replace(data, moments=None).rescaled(moments.mean).select_columns(varying)
    standardized = centered.rescaled(None, np.sqrt(moments.variance[varying]))
    return supported_factors(correlation, standardized)


def _from_scatter(data: Dataset) -> tuple[Moments, Array]:
    moments = check_spreads(data, scatter_moments(data))
    varying = np.flatnonzero(moments.varies)
    lengths = np.sqrt(moments.squares[varying])
    return moments, moments.scatter[np.ix_(varying, varying)] / lengths / lengths[:, None]


def _from_rows(data: Dataset) -> tuple[Moments, Array]:
    """The columns' moments, and a wide root Z of the correlation matrix Z.T @ Z of those that vary.

    If too few vary for the root to be wide, the matrix itself is returned.
    """
    rows = as_dense(gather_rows(data, np.arange(data.shape[0]), FLOAT64, label="reading rows"))
    weights = None if data.weighting is None else data.weighting[:]
    with np.errstate(over="ignore", invalid="ignore"):
        moments = check_spreads(data, Moments.of_columns(rows, Workspace(), weights))
    varying = np.flatnonzero(moments.varies)
    rows -= moments.origin
    rows -= moments.offset
    root = root_weighted(rows.take(varying, axis=1), weights)
    root /= np.sqrt(moments.squares[varying])
    return moments, root if len(root) < len(varying) else root.T @ root
