"""Projects rows that have gaps, by least squares on the columns that they do have."""

from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.decomposition.principal_axes import LinearProjection

# A direction with less than this share of its squared length in a row's columns is unseen there.
_UNSEEN = 1e-10


def transform_with_gaps(step: LinearProjection, data: Dataset) -> Dataset:
    """The scores of the point, in the span of the components, that best fits each row's values.

    Of several such points, it is the nearest to the centre. A whole row gets its usual scores.
    """
    data, count = step._centered(step._aligned(data)), step.n_components_
    axes, factor = np.linalg.qr(step.components_.T)[0], step._score_weights() * step._output_scale()
    function = partial(_fitted, np.ascontiguousarray(axes), axes.T @ factor, data.float_dtype)
    row_bytes = 18 * data.shape[1] + 32 * count**2
    row_map = RowMap(function, count, data.float_dtype, None, row_bytes, 2 * axes.nbytes)
    return data.allowing_missing().mapped(row_map, step.get_feature_names_out())


def _fitted(axes: Array, turn: Array, dtype: DType, block: Block) -> Array:
    values, gaps = block.filled().without_gaps(axes.dtype)
    scores = values @ axes
    if gaps is not None:
        rows = np.flatnonzero(gaps.any(axis=1))
        shares, directions = np.linalg.eigh([_seen(axes, gaps[row]) for row in rows])
        along = np.einsum("ijk,ij->ik", directions, scores[rows])
        along /= np.where(shares > _UNSEEN, shares, np.inf)
        scores[rows] = np.einsum("ijk,ik->ij", directions, along)
    return np.asarray(scores @ turn, dtype)


def _seen(axes: Array, gaps: Array) -> Array:
    """`a.T @ a` for the axes without these columns, from the gaps if they are the fewer."""
    few = 2 * np.count_nonzero(gaps) < len(gaps)
    part = axes.compress(gaps if few else ~gaps, axis=0)
    return np.eye(axes.shape[1]) - part.T @ part if few else part.T @ part
