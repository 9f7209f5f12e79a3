"""The first read: refuses negative values, sums the squares, and draws rows to rehearse on.

Rows are drawn by priority sampling (Duffield, Lund and Thorup, 2007) on their squared lengths, and
scaled so that the sample's squared error estimates the whole's. A uniform draw would miss a few
large rows that deserve a component of their own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix
from dimpipe.arrays.points import squared_lengths
from dimpipe.arrays.ranges import check_not_too_large
from dimpipe.data.bad_values import BadValueError
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import stays_sparse
from dimpipe.stats.sampling import rows_at

# Enough rows to settle which local minimum the components fall into. With too few for its
# columns, a sample's components would fit its noise.
_FEWEST_ROWS, _ROWS_PER_COMPONENT, _ROWS_PER_COLUMN = 4096, 256, 5
# A sample saves little unless the data is this many times larger.
_WORTHWHILE = 4


def sample_size(data: Dataset, components: int) -> int:
    """Zero if the data is too small to need a sample."""
    size = max(_FEWEST_ROWS, _ROWS_PER_COMPONENT * components, _ROWS_PER_COLUMN * data.shape[1])
    return size if data.shape[0] >= _WORTHWHILE * size else 0


@dataclass(frozen=True, eq=False)
class SignCheck:
    """Raises at a block's first negative value."""

    depth: int
    """Zero if the values are the source's own."""
    columns: Array | None

    @classmethod
    def of(cls, data: Dataset) -> Self:
        view = data.view
        depth = len(data.stages) + (view.shift is not None or view.scale is not None)
        return cls(depth, None if depth else view.columns)

    def __call__(self, block: Block, values: Matrix) -> None:
        if (values if isinstance(values, np.ndarray) else values.data).min(initial=0) >= 0:
            return
        row, column = divmod(int((values < 0).argmax()), values.shape[1])
        stored = column if self.columns is None else int(self.columns[column])
        value = float(values[row, column])
        raise BadValueError(int(block.source_rows[row]), stored, value, self.depth)


@dataclass(eq=False)
class Survey:
    squares: float
    size: int
    """Of the sample. One more row is held, whose priority is the threshold."""
    priorities: Array
    positions: Array
    row_squares: Array

    @classmethod
    def of(cls, check: SignCheck, size: int, seed: int, block: Block) -> Self:
        values = block.values(FLOAT64)
        check(block, values)
        squares = squared_lengths(values)
        # Skipping ahead gives each row the same draw whatever block it falls in.
        random = np.random.Generator(np.random.PCG64(seed).advance(block.rows.start))
        priorities = squares / (1 - random.random(len(squares)))
        positions = np.arange(block.rows.start, block.rows.stop)
        return cls(float(squares.sum()), size, priorities, positions, squares)._trimmed()

    def __iadd__(self, other: Self) -> Self:
        self.squares += other.squares
        self.priorities = np.concatenate([self.priorities, other.priorities])
        self.positions = np.concatenate([self.positions, other.positions])
        self.row_squares = np.concatenate([self.row_squares, other.row_squares])
        return self._trimmed()

    def _trimmed(self) -> Self:
        top = np.argsort(-self.priorities, kind="stable")[: self.size + 1]
        self.priorities, self.positions = self.priorities[top], self.positions[top]
        self.row_squares = self.row_squares[top]
        return self

    def sample(self, data: Dataset, dtype: DType) -> tuple[Dataset, float]:
        """The drawn rows, scaled as they are read, and the sum of their squares."""
        order = np.argsort(self.positions[:-1])
        squares = self.row_squares[order]
        scaled = np.maximum(squares, self.priorities[-1])
        scales = np.sqrt(scaled / np.where(squares > 0, squares, np.inf))
        return scaled_rows(data, self.positions[order], scales, dtype), float(scaled.sum())


def survey_footprint(data: Dataset, size: int) -> Footprint:
    return Footprint(cell=16, line=64, summary=64 * size, densifies=not stays_sparse(data))


def survey(data: Dataset, size: int, seed: int) -> Survey:
    summarize = partial(Survey.of, SignCheck.of(data), size, seed)
    found = reduce_blocks(data, summarize, survey_footprint(data, size), label="checking values")
    check_not_too_large(found.squares**0.5, f"{data.name}: the values")
    return found


def scaled_rows(data: Dataset, positions: Array, scales: Array, dtype: DType) -> Dataset:
    chosen = rows_at(data, positions)
    density = data.density if stays_sparse(data) else None
    function = partial(_scaled, scales, dtype)
    return chosen.mapped(RowMap(function, data.shape[1], dtype, density, held_bytes=scales.nbytes))


def _scaled(scales: Array, dtype: DType, block: Block) -> Matrix:
    values, by = block.values(dtype), scales[block.rows].astype(dtype)
    if isinstance(values, np.ndarray):
        return values * by[:, None]
    values.data *= np.repeat(by, np.diff(values.indptr))
    return values
