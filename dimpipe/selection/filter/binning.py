"""Columns cut into bins of about equal counts, and counts of those bins against labels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array, Matrix, csr_view
from dimpipe.arrays.points import as_dense
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.stats.columns import unscaled
from dimpipe.stats.sampling import draw_rows, gather_rows, gathering_footprint

BINS = np.dtype(np.uint8)
_SPARSE_BINS = np.dtype(np.int32)
# The edges come from a sample: 5,000 rows place a decile to within half a percent of the rows.
# Very wide data gets by with fewer.
_EDGE_ROWS = (500, 5000)
_EDGE_CELLS = 20_000_000
_SORTED_CELLS = 2**19


def edge_rows(data: Dataset) -> int:
    return min(int(np.clip(_EDGE_CELLS // data.shape[1], *_EDGE_ROWS)), data.shape[0])


def edges_of(sample: Array, n_bins: int) -> Array:
    """Edges x columns, with infinity for unused ones. Each is a value that ends a bin.

    A column with no more values than bins keeps each of them apart.
    """
    from dimpipe.selection.filter.binning_loops import equal_count_edges

    ordered = np.array(sample.T, order="C")
    ordered.sort()
    edges = np.full((n_bins - 1, len(ordered)), np.inf, ordered.dtype)
    equal_count_edges(ordered, edges)
    return edges


def even_edges(sample: Array, n_bins: int) -> Array:
    """As `edges_of`, for bins of equal width."""
    return np.linspace(sample.min(axis=0), sample.max(axis=0), n_bins + 1, dtype=float)[1:-1]


def binned_values(values: Array, n_bins: int) -> Array:
    return np.searchsorted(np.sort(edges_of(values[:, None], n_bins)[:, 0]), values)


def plan_edges(data: Dataset) -> Access:
    return access(
        unscaled(data), gathering_footprint(unscaled(data), edge_rows(data), data.float_dtype)
    )


def draw_edges(
    data: Dataset, n_bins: int, seed: int, cut: Callable[[Array, int], Array] = edges_of
) -> Array:
    """Edges x columns, in one pass.

    A pending shift and scale keep the order of values, so the bins can do without them.
    """
    positions = draw_rows(data.shape[0], edge_rows(data), seed)
    sample = gather_rows(unscaled(data), positions, data.float_dtype, label="bin edges")
    step = max(_SORTED_CELLS // len(positions), 1)
    sample = sample if isinstance(sample, np.ndarray) else sample.tocsc()
    bands = (sample[:, start : start + step] for start in range(0, data.shape[1], step))
    return np.hstack([cut(as_dense(band), n_bins) for band in bands])


def first_bins(data: Dataset, edges: Array) -> Array:
    """Each column's place, in order of value, of the bin numbered 0: if sparse, that of zero."""
    return (edges.astype(data.float_dtype) < 0).sum(axis=0) * data.sparse


def with_edges(data: Dataset, edges: Array) -> Dataset:
    """The bin of every value, found as rows are read."""
    width, edges = data.shape[1], edges.astype(data.float_dtype)
    row_map = RowMap(partial(_bin_block, edges), width, BINS, None, 16 * width, edges.nbytes)
    if data.sparse:
        row_map = replace(row_map, dtype=_SPARSE_BINS, density=data.density, row_bytes=0)
    return unscaled(data).mapped(row_map, data.columns)


def _bin_block(edges: Array, block: Block) -> Matrix:
    from dimpipe.selection.filter.binning_loops import bin_numbers, sparse_bin_numbers

    if block.sparse:
        raw = block.raw
        bins = sparse_bin_numbers(raw.data.astype(edges.dtype, copy=False), raw.indices, edges)
        return csr_view(bins, raw.indices, raw.indptr, block.shape[1])
    return bin_numbers(np.ascontiguousarray(block.dense(edges.dtype)), edges)


def counting_footprint(bins: Dataset, n_bins: int, tables: int) -> Footprint:
    summary = 8 * tables * bins.shape[1] * n_bins
    return Footprint(cell=1, line=8, summary=summary, finish=5 * summary)


def counts_by_label(bins: Dataset, n_bins: int, labels: Array, span: int) -> Array:
    """Labels x columns x bins, in one pass."""
    footprint = counting_footprint(bins, n_bins, span)
    summarize = partial(_count_labels, labels, span, n_bins)
    return reduce_blocks(bins, summarize, footprint, label="counting bins")


def counts_by_column(bins: Dataset, n_bins: int, anchors: list[int]) -> Array:
    """The same with each anchor column's bins as the labels, along a first axis."""
    footprint = counting_footprint(bins, n_bins, n_bins * len(anchors))
    summarize = partial(_count_pairs, anchors, n_bins)
    return reduce_blocks(bins, summarize, footprint, label="counting pairs")


def _count_labels(labels: Array, span: int, n_bins: int, block: Block) -> Array:
    return _counted(block.raw, labels[block.rows], span, n_bins)


def _count_pairs(anchors: list[int], n_bins: int, block: Block) -> Array:
    columns = as_dense(block.raw[:, anchors]).T
    return np.array([_counted(block.raw, labels, n_bins, n_bins) for labels in columns])


def _counted(bins: Matrix, labels: Array, span: int, n_bins: int) -> Array:
    from dimpipe.selection.filter.binning_loops import count_bins, count_sparse_bins

    counts = np.zeros((span, bins.shape[1], n_bins), np.int64)
    if isinstance(bins, np.ndarray):
        count_bins(np.ascontiguousarray(bins), labels.astype(np.intp), counts)
    else:
        count_sparse_bins(bins.data, bins.indices, bins.indptr, labels.astype(np.intp), counts)
    return counts
