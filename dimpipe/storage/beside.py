"""Several dense sources with the same rows, side by side."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.storage.source import Loader, Source, Tile


class BesideSource(Source):
    def __init__(self, parts: Sequence[Source], name: str) -> None:
        self.parts, self.name = parts, name
        self.edges = list(accumulate((part.shape[1] for part in parts), initial=0))
        self.shape = parts[0].shape[0], self.edges[-1]
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self._tallest = max(parts, key=lambda part: part.chunk_shape[0])
        widest = max(min(part.chunk_shape[1], part.shape[1]) for part in parts)
        self.chunk_shape = self._tallest.chunk_shape[0], widest
        self.read_rate = min(part.read_rate for part in parts)
        self.resident_bytes = sum(part.resident_bytes for part in parts)
        self.remote = any(part.remote for part in parts)
        self.reader_bytes = max(part.reader_bytes for part in parts)
        self.readable = all(part.readable for part in parts)

    def loader(self, tile: Tile) -> Loader:
        loaders = []
        for part, left in zip(self.parts, self.edges, strict=False):
            start = max(tile.columns.start - left, 0)
            stop = min(tile.columns.stop - left, part.shape[1])
            if start < stop:
                loaders.append(part.loader(Tile(tile.rows, slice(start, stop))))
        return partial(_joined, loaders, tile.shape, self.dtype)

    def tile_bytes(self, rows: int, columns: int) -> int:
        reading = max(part.tile_bytes(rows, min(columns, part.shape[1])) for part in self.parts)
        return reading + super().tile_bytes(rows, columns)

    def cuts(self, start: int, stop: int, length: int) -> list[int]:
        return self._tallest.cuts(start, stop, length)

    def cropped(self, columns: Array) -> tuple[Source, Array]:
        owners = np.searchsorted(self.edges, columns, "right") - 1
        parts, places, left = [], np.empty_like(columns), 0
        for at in np.unique(owners).tolist():
            own = owners == at
            part, inside = self.parts[at].cropped(columns[own] - self.edges[at])
            parts.append(part)
            places[own], left = left + inside, left + part.shape[1]
        return self if left == self.shape[1] else BesideSource(parts, self.name), places

    def describe_row(self, row: int) -> str:
        return self.parts[0].describe_row(row)


def _joined(
    loaders: list[Loader], shape: tuple[int, int], dtype: DType, workspace: Workspace
) -> Array:
    joined, left = workspace.array("beside", shape, dtype), 0
    for loader in loaders:
        values = loader(workspace)
        joined[:, left : left + values.shape[1]] = values
        left += values.shape[1]
    return joined
