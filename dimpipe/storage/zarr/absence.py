"""Whether a Zarr array's absent chunks may have been left out for holding only the fill value.

Nothing in a store tells such a chunk from a lost one, so some of the chunks that exist are read.
"""

from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.storage.zarr.chunks import Chunks, Position

# The share of cells from which the fill value counts as common. One class in ten is below it.
_COMMON = 0.2
# A last chunk of so few cells can hold only the fill value by chance, if that occurs at all.
_FEW_CELLS = 4
_SAMPLED_CHUNKS, _SAMPLED_COLUMNS = 8, 16


def unexplained_absence(chunks: Chunks, present: Array) -> Position | None:
    """An absent chunk that looks lost, if there is one. Some must be present."""
    if _is_border(present):
        return None
    for scope in _scopes(present):
        absent = scope & ~present
        evidence = scope & present if (scope & present).any() else present
        if not _explained(chunks, absent, evidence):
            return _first(absent)
    return None


def _scopes(present: Array) -> list[Array]:
    """Masks of the chunks to judge together. In a table, that is each column of chunks."""
    if present.ndim != 2:
        return [np.ones_like(present)]
    columns = np.arange(present.shape[1])
    absences = np.count_nonzero(~present, axis=0)
    # Columns with the fewest absent chunks come first, as those are the likeliest to be lost.
    suspects = sorted(np.flatnonzero(absences), key=absences.__getitem__)[:_SAMPLED_COLUMNS]
    return [np.broadcast_to(columns == column, present.shape) for column in suspects]


def _explained(chunks: Chunks, absent: Array, evidence: Array) -> bool:
    """Whether the `evidence` chunks make it plausible that the absent ones were all fill."""
    few = absent.sum() == 1 and np.prod(_extent(chunks, _first(absent))) <= _FEW_CELLS
    for sample in (evidence, evidence & _touching(absent)):
        share = _share_of_fill(chunks, _spread(sample))
        if share >= _COMMON or (few and share > 0):
            return True
    return absent.ndim == 1 and _are_sorted_labels(chunks, absent, evidence)


def _share_of_fill(chunks: Chunks, positions: list[Position]) -> float:
    filled, cells, workspace = 0, 0, Workspace()
    for position in positions:
        values = _read(chunks, position, workspace)
        filled += int(np.count_nonzero(values == chunks.fill_value))
        cells += values.size
    return filled / max(cells, 1)


def _are_sorted_labels(chunks: Chunks, absent: Array, evidence: Array) -> bool:
    """Whether the absent chunks could be one whole class, such as the 0s among 0s and 1s."""
    if chunks.array.dtype.kind not in "biuf":
        return False
    stored = {*_spread(evidence), *_spread(evidence & _touching(absent))}
    # Each chunk is summed up by three values, less the fill value: first, nearest to it, and last.
    sketches, workspace = {position: np.zeros(1) for position in _spread(absent)}, Workspace()
    for position in stored:
        steps = _read(chunks, position, workspace).astype(float) - float(chunks.fill_value)
        if (steps != np.round(steps)).any() or not _is_monotonic(steps):
            return False
        sketches[position] = np.array([steps[0], steps[np.abs(steps).argmin()], steps[-1]])
    found = np.concatenate([sketches[position] for position in stored])
    whole = np.concatenate([sketches[position] for position in sorted(sketches)])
    return bool((found == 1).all() or (np.abs(found).min() <= 1 and _is_monotonic(whole)))


def _is_monotonic(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _is_border(present: Array) -> bool:
    """Whether every row lacks the same margins on both sides, like padding and unlike a loss."""
    if present.ndim == 1:
        return False
    box = tuple(slice(int(along.min()), int(along.max()) + 1) for along in np.nonzero(present))
    margins = [
        (span.start > 0, span.stop < size) for span, size in zip(box, present.shape, strict=True)
    ]
    # A flat table with one band of rows would show this after losing just two chunks.
    repeated = present.ndim > 2 or len(present) > 1
    return bool(repeated and not any(margins[0]) and any(map(all, margins)) and present[box].all())


def _touching(absent: Array) -> Array:
    """A mask of the chunks next to an absent one."""
    near = np.zeros_like(absent)
    for axis in range(absent.ndim):
        source, target = np.moveaxis(absent, axis, 0), np.moveaxis(near, axis, 0)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
    return near


def _spread(mask: Array) -> list[Position]:
    """A few of the marked chunks, from the first to the last."""
    marked = np.flatnonzero(mask)
    picks = np.linspace(0, len(marked) - 1, min(len(marked), _SAMPLED_CHUNKS)).round().astype(int)
    return [_position(index, mask) for index in marked[picks]]


def _first(mask: Array) -> Position:
    return _position(np.argmax(mask), mask)


def _position(index: Any, grid: Array) -> Position:
    return tuple(map(int, np.unravel_index(index, grid.shape)))


def _extent(chunks: Chunks, position: Position) -> Position:
    """A chunk's shape, less the padding beyond the array's end."""
    axes = zip(position, chunks.shape, chunks.array.shape, strict=True)
    return tuple(min(size, whole - at * size) for at, size, whole in axes)


def _read(chunks: Chunks, position: Position, workspace: Workspace) -> Array:
    values = chunks.read(position, workspace, None)
    if values is None:
        raise chunks.missing(position)
    return values[tuple(map(slice, _extent(chunks, position)))]
