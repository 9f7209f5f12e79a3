"""A source with indicators of categories among its columns, filled in as each tile is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, DType, Matrix, Workspace
from dimpipe.storage.source import SPARSE_COPIES, Loader, Source, Tile, Wrapped

# A row's code, its indicator, and the positions by which that is set.
_BYTES_PER_CODE = 32


@dataclass(frozen=True, eq=False)
class Indicators:
    """The columns that stand for one category."""

    codes: Any
    """Each source row's level, or -1."""
    of_code: Array
    """Each level's indicator, and last that of a gap; -1 for none."""
    width: int

    def of_rows(self, rows: slice) -> "Indicators":
        """What a worker needs for these rows. Codes on disk stay there until it reads them."""
        in_memory = isinstance(self.codes, np.ndarray)
        return replace(self, codes=self.codes[rows] if in_memory else self.codes.span(rows))

    def ones(self) -> tuple[Array, Array]:
        """The rows that have an indicator, and which."""
        columns = self.of_code[self.codes[:]]
        rows = np.flatnonzero(columns >= 0)
        return rows, columns[rows]


Run = slice | Indicators
"""Consecutive columns of the output: some of the inner source's, or a category's."""


class WithIndicators(Wrapped):
    def __init__(self, inner: Source, runs: Sequence[Run]) -> None:
        super().__init__(inner)
        self.runs = runs
        self._categories = sum(isinstance(run, Indicators) for run in runs)
        self._reads = self._categories < len(runs)
        width = sum(map(_width, runs))
        self.shape = inner.shape[0], width
        self.chunk_shape = inner.chunk_shape[0] if self._reads else 1, width
        self.dtype = np.result_type(inner.dtype, np.uint8)
        if inner.density is not None:
            self.density = min((inner.density * inner.shape[1] + self._categories) / width, 1)

    def loader(self, tile: Tile) -> Loader:
        whole = Tile(tile.rows, slice(0, self.inner.shape[1]))
        numbers = self.inner.loader(whole) if self._reads else None
        runs = [run if isinstance(run, slice) else run.of_rows(tile.rows) for run in self.runs]
        return partial(_assemble, numbers, runs, tile, self.dtype, self.density is not None)

    def tile_bytes(self, rows: int, columns: int) -> int:
        share = 1 if self.density is None else 2 * SPARSE_COPIES * self.density
        own = round(share * rows * self.shape[1] * self.dtype.itemsize) + _BYTES_PER_CODE * rows
        return own + (self.inner.tile_bytes(rows, self.inner.shape[1]) if self._reads else 0)


def _width(run: Run) -> int:
    return run.stop - run.start if isinstance(run, slice) else run.width


def _assemble(
    loader: Loader | None,
    runs: Sequence[Run],
    tile: Tile,
    dtype: DType,
    sparse: bool,
    workspace: Workspace,
) -> Matrix:
    numbers: Any = loader(workspace) if loader else None
    height = tile.shape[0]
    if sparse:
        parts = [numbers[:, run] if isinstance(run, slice) else _csr(run, height) for run in runs]
        return scipy.sparse.hstack(parts, format="csr", dtype=dtype)[:, tile.columns]
    shape, left = (height, sum(map(_width, runs))), 0
    if numbers is not None and numbers.strides[0] < numbers.strides[1]:
        values = workspace.array("indicators", shape[::-1], dtype).T
    else:
        values = workspace.array("indicators", shape, dtype)
    for run in runs:
        part = values[:, left : (left := left + _width(run))]
        if isinstance(run, slice):
            part[...] = numbers[:, run]
        else:
            part[...] = 0
            part[run.ones()] = 1
    return values[:, tile.columns]


def _csr(indicators: Indicators, height: int) -> Matrix:
    rows, columns = (positions.astype(np.int32) for positions in indicators.ones())
    ones = np.ones(len(rows), np.uint8)
    return scipy.sparse.csr_array((ones, (rows, columns)), shape=(height, indicators.width))
