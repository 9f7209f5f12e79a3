"""A scatter plot of the reduced rows, from a sample that is read without a pass."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace, floats_with_nan
from dimpipe.arrays.points import as_dense
from dimpipe.data.dataset import Dataset
from dimpipe.report.figures import Plot, PlotAxis, color, distinct_labels
from dimpipe.stats.sampling import draw_rows
from dimpipe.storage.labels import BAND, as_text, in_bands, mapped_labels
from dimpipe.storage.paths import AnyPath
from dimpipe.storage.tally import tally
from dimpipe.storage.zarr.source import rows_source
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.storage.zarr.writing import CHUNK_BYTES

_POINTS = 2000
_POOL = 100_000
# Points are added until each class has this many, unless the target has too many distinct values.
_FEWEST_OF_A_CLASS, _MOST_CLASSES = 10, 100
# If rows can only be read by the chunk, this many are read, and any more that a rare class needs.
_MOST_CHUNKS = 8

_MOST_COLORS = 40
_GRAY = "#b8bec8"
_RAMP = ("#46307e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0d239", "#e9c716")
# Points are drawn in this many batches, so that the last class does not hide the others.
_BATCHES = 8


@dataclass(frozen=True, eq=False)
class RowSample:
    points: Array
    """One row for each of `positions`, which are in random order."""
    positions: Array
    labels: Array | None
    caption: str


def sample_written(path: AnyPath, columns: Array, target: Array | None, seed: int) -> RowSample:
    """A sample of the rows that `write_rows` left at `path`."""
    array: Any = open_zarr(path)
    source = rows_source(array, str(path))
    rows, height = source.shape[0], source.chunk_shape[0]
    if source.density is not None:
        height = min(max(rows * CHUNK_BYTES // (source.nbytes + 1), 1), rows)
    # If the only codec is the checksum, a value can be read at its offset in a chunk's file.
    seekable = source.density is None and not source.remote and len(array.compressors) == 1
    pool, how = draw_rows(rows, _POOL, seed), "drawn at random"
    if not seekable and rows > _MOST_CHUNKS * height:
        bands = np.linspace(0, (rows - 1) // height, _MOST_CHUNKS).round().astype(int)
        pool = np.add.outer(bands * height, draw_rows(height, _POOL // _MOST_CHUNKS, seed)).ravel()
        pool, how = pool[pool < rows], f"drawn from {_MOST_CHUNKS} evenly spaced stretches"
    pool = np.random.default_rng(seed).permutation(pool)
    rare = [] if target is None else _rows_of_rare_classes(target, pool, 0 if seekable else height)
    if rare:
        how += ", with more of rare classes"
    positions = np.concatenate([pool[:_POINTS], np.array(rare, np.intp)])
    caption = f"{len(pool):,} rows."
    if len(pool) > _POINTS:
        caption = f"{len(positions):,} of {rows:,} rows, {how}."
    points, workspace = np.empty((len(positions), len(columns))), Workspace()
    for band in np.unique(positions // height).tolist():
        inside = positions // height == band
        offsets = positions[inside] - band * height
        if seekable:
            file = path / array.metadata.encode_chunk_key((band, 0))
            points[inside] = _read_by_seeking(file, array, offsets, columns)
        else:
            values = source.read_rows(slice(band * height, (band + 1) * height), workspace)
            points[inside] = as_dense(values[:, columns][offsets])
    return RowSample(points, positions, None if target is None else target[positions], caption)


def _rows_of_rare_classes(target: Array, pool: Array, chunk_rows: int) -> list[int]:
    """More rows, for classes that have too few among the first points of the pool.

    They come from the rest of the pool, and then from all the rows. `chunk_rows` is 0 if single
    rows can be read. Otherwise only a class with no point at all is worth reading another chunk.
    """
    pooled = target[pool]
    counts, rare = Counter(as_text(pooled[:_POINTS]).tolist()), []
    if len(counts) > _MOST_CLASSES:
        return []
    for row, label in zip(pool[_POINTS:].tolist(), as_text(pooled[_POINTS:]), strict=True):
        if counts[label] < _FEWEST_OF_A_CLASS:
            counts[label] += 1
            rare.append(row)
    taken = {*pool[:_POINTS].tolist(), *rare}
    enough = 1 if chunk_rows else _FEWEST_OF_A_CLASS
    scans = len(pool) < len(target)
    coded = getattr(target, "levels", None) is not None or target.dtype.kind in "biuf"
    if scans and coded and (found := tally(target)):
        # The classes are known, so the rows are searched only if one of them lacks points.
        shown = np.array([counts[label] for label in as_text(found.values)])
        scans = bool((shown < np.minimum(found.counts, enough)).any())
    for number, band in enumerate(in_bands(target) if scans else ()):
        labels = as_text(band)
        present = sorted(set(labels.tolist()))
        if len(counts.keys() | present) > _MOST_CLASSES:
            return []
        for label in present:
            if counts[label] >= enough:
                continue
            rows = number * BAND + np.flatnonzero(labels == label)
            if chunk_rows:
                rows = rows[rows // chunk_rows == rows[0] // chunk_rows]
            fresh = [row for row in rows.tolist() if row not in taken]
            fresh = fresh[: _FEWEST_OF_A_CLASS - counts[label]]
            counts[label] += len(fresh)
            rare += fresh
    return rare if len(counts) <= _MOST_CLASSES else []


def _read_by_seeking(file: AnyPath, array: Any, offsets: Array, columns: Array) -> Array:
    stored, width, parts = array.dtype.newbyteorder("<"), array.shape[1], []
    with file.open("rb", buffering=0) as chunk:
        for offset in offsets.tolist():
            for column in columns.tolist():
                chunk.seek((offset * width + column) * stored.itemsize)
                parts.append(chunk.read(stored.itemsize))
    return np.frombuffer(b"".join(parts), stored).reshape(-1, len(columns))


def scatter_plot(sample: RowSample, names: list[str]) -> Plot:
    if sample.points.shape[1] == 1:
        x, y = sample.positions, sample.points[:, 0]
        axes = PlotAxis.around("Row", x, "whole"), PlotAxis.around(names[0], y)
    else:
        x, y = sample.points.T
        axes = PlotAxis.around(names[0], x), PlotAxis.around(names[1], y)
    plot, coloring = empty_plot(*axes, sample.caption), coloring_of(sample.labels)
    codes = np.zeros(len(x), np.intp) if sample.labels is None else coloring.codes(sample.labels)
    plot.legend = coloring.legend(np.bincount(codes, minlength=len(coloring.shades)) > 0)
    for batch in np.array_split(np.arange(len(x)), _BATCHES):
        for code in dict.fromkeys(codes[batch].tolist()):
            alike = batch[codes[batch] == code]
            plot.dots(x[alike], y[alike], coloring.shades[code])
    return plot


def empty_plot(x: PlotAxis, y: PlotAxis, caption: str) -> Plot:
    return Plot("The reduced rows", x, y, caption=caption, wide=True, tall=True)


def coloring_labels(rows: Dataset) -> tuple[Array | None, str]:
    """What colours the rows, and its name: the target, or the first kept category, or number."""
    if rows.target is not None:
        return rows.target, "the target"
    kept = rows.obs.opened(name for name in rows.carried if name in rows.obs).items()
    for name, one in kept:
        if one.levels is not None:
            return mapped_labels(np.append(as_text(one.levels), [""]).__getitem__, one.values), name
    for name, one in kept:
        if one.kind == "number":
            return mapped_labels(floats_with_nan, one.values), name
    return None, ""


@dataclass(frozen=True, eq=False)
class Coloring:
    """A shade for each name, and a last one for all other labels."""

    names: list[str]
    shades: list[str]
    edges: Array | None = None
    """If the names are ranges of numbers, the values that part them."""

    def codes(self, labels: Array) -> Array:
        """Each label's place among the shades."""
        other = len(self.names)
        if self.edges is not None:
            bins = np.searchsorted(self.edges, labels, "right")
            return np.where(np.isfinite(labels), bins, other)
        places = {name: place for place, name in enumerate(self.names)}
        return np.array([places.get(str(word), other) for word in as_text(labels)], np.intp)

    def legend(self, used: Array) -> dict[str, str]:
        """`used` is a mask of the shades that were drawn."""
        legend = dict(zip(self.names, self.shades, strict=False))
        return legend | {"(other or none)": _GRAY} if used[-1] and self.names else legend


def coloring_of(labels: Array | None) -> Coloring:
    if labels is None:
        return Coloring([], [color(0)])
    numeric = labels.dtype.kind in "iuf"
    if numeric and len(distinct := np.unique(labels[np.isfinite(labels)])) > _MOST_COLORS:
        return _ramp(labels[np.isfinite(labels)])
    words = [str(word) for word in as_text(labels)]
    common = [word for word, _ in Counter(words).most_common(_MOST_COLORS) if word]
    names = as_text(distinct).tolist() if numeric else sorted(common)
    return Coloring(names, [*map(color, range(len(names))), _GRAY])


def _ramp(values: Array) -> Coloring:
    """For numbers, in bins of equal count."""
    edges = np.unique(np.quantile(values, np.linspace(0, 1, len(_RAMP) + 1)))
    spans = [f"{low} to {high}" for low, high in pairwise(distinct_labels(edges.tolist(), 4))]
    return Coloring(spans, [*_RAMP[: len(spans)], _GRAY], edges[1:-1])
