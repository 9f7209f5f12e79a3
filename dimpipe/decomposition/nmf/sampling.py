"""NMF's first read, which refuses negative values, sums the squares and draws a sample of rows.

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


@dataclass(frozen=True, eq=False)
class SignCheck:
    """Raises at a block's first negative value."""

    depth: int
    """How many edits lie between the source and these values; for the error message."""
    columns: Array | None
    """The source's number for each column, if only some were chosen."""

    @classmethod
    def of(cls, data: Dataset) -> Self:
        view = data.view
        depth = len(data.stages)
        if view.shift is not None or view.scale is not None:
            depth += 1
        return cls(depth, None if depth else view.columns)

    def __call__(self, block: Block, values: Matrix) -> None:
        if (values if isinstance(values, np.ndarray) else values.data).min(initial=0) >= 0:
            return
        row, column = divmod(int((values < 0).argmax()), values.shape[1])
        stored = column if self.columns is None else int(self.columns[column])
        value = float(values[row, column])
        raise BadValueError(int(block.source_rows[row]), stored, value, self.depth)


@dataclass(eq=False)
class PrioritySample:
    """The rows of highest priority so far, from the highest down."""

    total_squares: float
    """The sum of the squares of all the rows seen."""
    size: int
    """The rows wanted. One more is held, whose priority is the threshold."""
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
        self.total_squares += other.total_squares
        self.priorities = np.concatenate([self.priorities, other.priorities])
        self.positions = np.concatenate([self.positions, other.positions])
        self.row_squares = np.concatenate([self.row_squares, other.row_squares])
        return self._trimmed()

    def _trimmed(self) -> Self:
        top = np.argsort(-self.priorities, kind="stable")[: self.size + 1]
        self.priorities, self.positions = self.priorities[top], self.positions[top]
        self.row_squares = self.row_squares[top]
        return self

    def weighted_rows(self, data: Dataset, dtype: DType) -> tuple[Dataset, float]:
        """The drawn rows, scaled as they are read, and the sum of their squares."""
        order = np.argsort(self.positions[:-1])
        squares = self.row_squares[order]
        # A row under the threshold is scaled up to it, to stand for those that were not drawn.
        scaled = np.maximum(squares, self.priorities[-1])
        scales = np.sqrt(scaled / np.where(squares > 0, squares, np.inf))
        return scaled_rows(data, self.positions[order], scales, dtype), float(scaled.sum())


def draw_sample(data: Dataset, size: int, seed: int, footprint: Footprint) -> PrioritySample:
    summarize = partial(PrioritySample.of, SignCheck.of(data), size, seed)
    drawn = reduce_blocks(data, summarize, footprint, label="checking values")
    check_not_too_large(drawn.total_squares**0.5, f"{data.name}: the values")
    return drawn


def scaled_rows(data: Dataset, positions: Array, scales: Array, dtype: DType) -> Dataset:
    """The rows at these positions, each multiplied by its scale as it is read."""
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
