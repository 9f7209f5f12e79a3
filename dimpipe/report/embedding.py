"""The reduced rows as points, coloured by their labels."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.report.figures import Plot, PlotAxis, colour, distinct_labels
from dimpipe.stats.sampling import draw_rows
from dimpipe.storage.labels import BAND, as_text, in_bands
from dimpipe.storage.paths import AnyPath, is_remote
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.source import open_zarr, read_region

_POINTS = 2000
_POOL = 100_000
# A rare class has this many points, if there are few enough values for them to be classes.
_FEWEST_OF_A_CLASS, _MOST_CLASSES = 10, 100
# Where single rows cannot be read, this many chunks are, and those that a rare class needs.
_MOST_CHUNKS = 8


@dataclass(frozen=True, eq=False)
class RowSample:
    points: Array
    """In a random order of rows."""
    positions: Array
    labels: Array | None
    how: str


def sample_written(path: AnyPath, columns: Array, target: Array | None, seed: int) -> RowSample:
    """`path` is that of an array written by `write_rows`, which has whole rows in each chunk."""
    array: Any = open_zarr(path)
    rows, height = array.shape[0], array.chunks[0]
    seekable = not is_remote(path) and len(array.compressors) == 1  # only its checksum
    pool, how = draw_rows(rows, _POOL, seed), "drawn at random"
    if not seekable and rows > _MOST_CHUNKS * height:
        bands = np.linspace(0, (rows - 1) // height, _MOST_CHUNKS).round().astype(int)
        pool = np.add.outer(bands * height, draw_rows(height, _POOL // _MOST_CHUNKS, seed)).ravel()
        pool, how = pool[pool < rows], f"drawn from {_MOST_CHUNKS} evenly spaced stretches"
    pool = np.random.default_rng(seed).permutation(pool)
    rare = [] if target is None else _of_rare_classes(target, pool, 0 if seekable else height)
    positions = np.concatenate([pool[:_POINTS], np.array(rare, np.intp)])
    points = np.empty((len(positions), len(columns)))
    chunks, workspace = Chunks(array, str(path)), Workspace()
    for band in np.unique(positions // height).tolist():
        inside = positions // height == band
        offsets = positions[inside] - band * height
        if seekable:
            file = path / array.metadata.encode_chunk_key((band, 0))
            points[inside] = _sought(file, array, offsets, columns)
        else:
            span = slice(band * height, min((band + 1) * height, rows))
            values = np.empty((span.stop - span.start, array.shape[1]), array.dtype)
            read_region(chunks, (span, slice(0, array.shape[1])), values, workspace)
            points[inside] = values[np.ix_(offsets, columns)]
    how = f"{len(positions):,} of {rows:,} rows, {how}{', with more of rare classes' * bool(rare)}."
    labels = None if target is None else target[positions]
    return RowSample(
        points, positions, labels, how if len(pool) > _POINTS else f"{len(pool):,} rows."
    )


def _of_rare_classes(target: Array, pool: Array, chunk_rows: int) -> list[int]:
    """More rows, for classes that have too few among the first points of the pool.

    They come from the rest of the pool, and then from all the rows. If rows are read by the chunk,
    only a class with no point at all is worth another chunk.
    """
    pooled = target[pool]
    if len(set(as_text(pooled[:_POINTS]).tolist())) > _MOST_CLASSES:
        return []
    counts, rare = Counter(as_text(pooled[:_POINTS]).tolist()), []
    for row, label in zip(pool[_POINTS:].tolist(), as_text(pooled[_POINTS:]), strict=True):
        if counts[label] < _FEWEST_OF_A_CLASS:
            counts[label] += 1
            rare.append(row)
    taken = {*pool[:_POINTS].tolist(), *rare}
    for number, band in enumerate(in_bands(target) if len(pool) < len(target) else ()):
        labels = as_text(band)
        present = sorted(set(labels.tolist()))
        if len(counts.keys() | present) > _MOST_CLASSES:
            return []
        for label in present:
            if counts[label] >= (1 if chunk_rows else _FEWEST_OF_A_CLASS):
                continue
            rows = number * BAND + np.flatnonzero(labels == label)
            if chunk_rows:
                rows = rows[rows // chunk_rows == rows[0] // chunk_rows]
            fresh = [row for row in rows.tolist() if row not in taken]
            fresh = fresh[: _FEWEST_OF_A_CLASS - counts[label]]
            counts[label] += len(fresh)
            rare += fresh
    return rare if len(counts) <= _MOST_CLASSES else []


def _sought(file: AnyPath, array: Any, offsets: Array, columns: Array) -> Array:
    stored, width, parts = array.dtype.newbyteorder("<"), array.shape[1], []
    with file.open("rb", buffering=0) as chunk:
        for offset in offsets.tolist():
            for column in columns.tolist():
                chunk.seek((offset * width + column) * stored.itemsize)
                parts.append(chunk.read(stored.itemsize))
    return np.frombuffer(b"".join(parts), stored).reshape(-1, len(columns))


_MOST_CLASSES = 40
_GRAY = "#b8bec8"
_RAMP = ("#46307e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0d239", "#e9c716")
# Classes are drawn in turns, so that the last does not hide the others.
_TURNS = 8


def embedding(sample: RowSample, names: list[str]) -> Plot:
    if sample.points.shape[1] == 1:
        x, y = sample.positions, sample.points[:, 0]
        axes = PlotAxis.around("Row", x, "whole"), PlotAxis.around(names[0], y)
    else:
        x, y = sample.points.T
        axes = PlotAxis.around(names[0], x), PlotAxis.around(names[1], y)
    plot = Plot("The reduced rows", *axes, caption=sample.how, wide=True, tall=True)
    colours = np.full(len(x), colour(0), object)
    if sample.labels is not None:
        colours, plot.legend = _colors_and_legend(sample.labels)
    for turn in np.array_split(np.arange(len(x)), _TURNS):
        for shade in dict.fromkeys(colours[turn]):
            alike = turn[colours[turn] == shade]
            plot.dots(x[alike], y[alike], shade)
    return plot


def _colors_and_legend(labels: Array) -> tuple[Array, dict[str, str]]:
    """Each point's colour, and the legend."""
    numeric = labels.dtype.kind in "iuf"
    if numeric and len(distinct := np.unique(labels[np.isfinite(labels)])) > _MOST_CLASSES:
        return _ramp(labels)
    words = [str(word) for word in as_text(labels)]
    common = [word for word, _ in Counter(words).most_common(_MOST_CLASSES) if word]
    ordered = as_text(distinct).tolist() if numeric else sorted(common)
    legend = {word: colour(number) for number, word in enumerate(ordered)}
    colours = np.array([legend.get(word, _GRAY) for word in words], object)
    return colours, legend | ({"(other or none)": _GRAY} if (colours == _GRAY).any() else {})


def _ramp(values: Array) -> tuple[Array, dict[str, str]]:
    """As many rows in each shade."""
    known = np.isfinite(values)
    edges = np.unique(np.quantile(values[known], np.linspace(0, 1, len(_RAMP) + 1)))
    shades = np.array(_RAMP, object)[np.searchsorted(edges[1:-1], values, "right")]
    spans = (f"{low} to {high}" for low, high in pairwise(distinct_labels(edges.tolist(), 4)))
    return np.where(known, shades, _GRAY), dict(zip(spans, _RAMP, strict=False))
