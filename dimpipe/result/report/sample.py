"""A few of the written rows, drawn from all of them without a pass."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimpipe.algorithms.sampling import draw_rows
from dimpipe.numerics.arrays import Array, Workspace
from dimpipe.store.chunks import Chunks
from dimpipe.store.places import Place, is_remote
from dimpipe.store.zarr_source import open_zarr, read_region

_POINTS = 2000
# Labels are looked at in this many rows, so that a rare class has some points too.
_POOL, _FEWEST_OF_A_CLASS, _MOST_CLASSES = 100_000, 10, 100
# Where single rows cannot be read, this many chunks are.
_MOST_CHUNKS = 8


@dataclass(frozen=True, eq=False)
class Sample:
    points: Array
    """In a random order of rows."""
    positions: Array
    labels: Array | None
    how: str


def sample_written(path: Place, columns: Array, target: Array | None, seed: int) -> Sample:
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
    rare = [] if target is None else _of_rare_classes(target[pool].tolist())
    positions = np.concatenate([pool[:_POINTS], pool[rare]])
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
    return Sample(points, positions, labels, how if len(pool) > _POINTS else f"{len(pool):,} rows.")


def _of_rare_classes(labels: list[Any]) -> list[int]:
    """Places after the first points, for classes that have too few among those."""
    if len(set(labels)) > _MOST_CLASSES:
        return []
    counts, places = Counter(labels[:_POINTS]), []
    for place, label in enumerate(labels[_POINTS:], _POINTS):
        if counts[label] < _FEWEST_OF_A_CLASS:
            counts[label] += 1
            places.append(place)
    return places


def _sought(file: Place, array: Any, offsets: Array, columns: Array) -> Array:
    stored, width, parts = array.dtype.newbyteorder("<"), array.shape[1], []
    with file.open("rb", buffering=0) as chunk:
        for offset in offsets.tolist():
            for column in columns.tolist():
                chunk.seek((offset * width + column) * stored.itemsize)
                parts.append(chunk.read(stored.itemsize))
    return np.frombuffer(b"".join(parts), stored).reshape(-1, len(columns))
