"""Cuts columns into bins, and counts contingency tables of those bins."""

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
from dimpipe.storage.labels import is_long, mapped_labels
from dimpipe.storage.masks import selected, thinned

BIN_DTYPE = np.dtype(np.uint8)
_SPARSE_BIN_DTYPE = np.dtype(np.int32)
# The edges come from a sample: 5,000 rows place a decile to within half a percent of the rows.
# Very wide data gets by with fewer.
_EDGE_ROWS = (500, 5000)
_EDGE_CELLS = 20_000_000
_SORTED_CELLS = 2**19


def edge_rows(data: Dataset) -> int:
    """The size of the sample from which the edges are found."""
    return min(int(np.clip(_EDGE_CELLS // data.shape[1], *_EDGE_ROWS)), data.shape[0])


def quantile_edges(sample: Array, n_bins: int) -> Array:
    """The upper edges of bins of about equal counts, as edges x columns. Unused ones are infinity.

    In a column with no more distinct values than bins, each value gets its own.
    """
    from dimpipe.selection.filter.binning_loops import fill_quantile_edges

    ordered = np.array(sample.T, order="C")
    ordered.sort()
    edges = np.full((n_bins - 1, len(ordered)), np.inf, ordered.dtype)
    fill_quantile_edges(ordered, edges)
    return edges


def uniform_edges(sample: Array, n_bins: int) -> Array:
    """The upper edges of bins of equal width, as edges x columns."""
    low, high = np.fmin.reduce(sample, axis=0), np.fmax.reduce(sample, axis=0)
    return np.linspace(low, high, n_bins + 1, dtype=float)[1:-1]


def binned_vector(values: Array, n_bins: int) -> Array:
    sample = selected(values, thinned(len(values)))[:] if is_long(len(values)) else values
    edges = np.sort(quantile_edges(sample[:, None], n_bins)[:, 0])
    return mapped_labels(edges.searchsorted, values)


def plan_edges(data: Dataset) -> Access:
    stored = unscaled(data)
    return access(stored, gathering_footprint(stored, edge_rows(data), data.float_dtype))


def fit_edges(
    data: Dataset, n_bins: int, seed: int, strategy: Callable[[Array, int], Array]
) -> Array:
    """Find the edges from a sample, in one pass.

    A pending shift and scale do not change which values share a bin, so they are left out.
    """
    positions = draw_rows(data.shape[0], edge_rows(data), seed)
    sample = gather_rows(unscaled(data), positions, data.float_dtype, label="bin edges")
    step = max(_SORTED_CELLS // len(positions), 1)
    sample = sample if isinstance(sample, np.ndarray) else sample.tocsc()
    bands = (sample[:, start : start + step] for start in range(0, data.shape[1], step))
    return np.hstack([strategy(as_dense(band), n_bins) for band in bands])


def first_bins(data: Dataset, edges: Array) -> Array:
    """How many of each column's bins hold lower values than bin 0, which if sparse holds zero."""
    if not data.sparse:
        return np.zeros(data.shape[1], np.intp)
    return (edges.astype(data.float_dtype) < 0).sum(axis=0)


def binned(data: Dataset, edges: Array) -> Dataset:
    """A dataset of each value's bin number, which is computed as the rows are read.

    A gap counts as infinity, which only an edge at the largest number parts from other values.
    """
    width, edges = data.shape[1], edges.astype(data.float_dtype)
    row_map = RowMap(
        partial(_bin_block, edges, data.view.allow_missing),
        width,
        BIN_DTYPE,
        None,
        16 * width,
        edges.nbytes,
    )
    if data.sparse:
        row_map = replace(row_map, dtype=_SPARSE_BIN_DTYPE, density=data.density, row_bytes=0)
    return unscaled(data).mapped(row_map, data.columns)


def _bin_block(edges: Array, gaps: bool, block: Block) -> Matrix:
    from dimpipe.selection.filter.binning_loops import bin_numbers, sparse_bin_numbers

    raw = block.raw
    values = raw.data.astype(edges.dtype, copy=False) if block.sparse else block.dense(edges.dtype)
    if gaps:
        values = np.where(np.isnan(values), np.inf, values)
    if block.sparse:
        bins = sparse_bin_numbers(values, raw.indices, edges)
        return csr_view(bins, raw.indices, raw.indptr, block.shape[1])
    return bin_numbers(np.ascontiguousarray(values), edges)


def counting_footprint(bins: Dataset, n_bins: int, n_labels: int) -> Footprint:
    summary = 8 * n_labels * bins.shape[1] * n_bins
    return Footprint(cell=1, line=8, summary=summary, finish=5 * summary)


def counts_by_label(bins: Dataset, n_bins: int, labels: Array, n_labels: int) -> Array:
    """Each column's contingency table with the labels, as labels x columns x bins. One pass."""
    footprint = counting_footprint(bins, n_bins, n_labels)
    summarize = partial(_count_labels, labels, n_labels, n_bins)
    return reduce_blocks(bins, summarize, footprint, label="counting bins")


def counts_by_column(bins: Dataset, n_bins: int, anchors: list[int], held: int) -> Array:
    """Each anchor column's tables with every column, as anchors x bins x columns x bins. One pass.

    `held` is the memory that the caller keeps meanwhile.
    """
    footprint = replace(counting_footprint(bins, n_bins, n_bins * len(anchors)), held=held)
    summarize = partial(_count_pairs, anchors, n_bins)
    return reduce_blocks(bins, summarize, footprint, label="counting pairs")


def _count_labels(labels: Array, n_labels: int, n_bins: int, block: Block) -> Array:
    return _tables(block.raw, labels[block.rows], n_labels, n_bins)


def _count_pairs(anchors: list[int], n_bins: int, block: Block) -> Array:
    columns = as_dense(block.raw[:, anchors]).T
    return np.array([_tables(block.raw, labels, n_bins, n_bins) for labels in columns])


def _tables(bins: Matrix, labels: Array, n_labels: int, n_bins: int) -> Array:
    from dimpipe.selection.filter.binning_loops import count_bins, count_sparse_bins

    counts = np.zeros((n_labels, bins.shape[1], n_bins), np.int64)
    if isinstance(bins, np.ndarray):
        count_bins(np.ascontiguousarray(bins), labels.astype(np.intp), counts)
    else:
        count_sparse_bins(bins.data, bins.indices, bins.indptr, labels.astype(np.intp), counts)
    return counts
