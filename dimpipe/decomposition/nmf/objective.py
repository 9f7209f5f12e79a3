"""One read of the data for given components H: the best weights W, and what H's update needs.

W is solved block by block and forgotten, so nothing as tall as the data outlives a block.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.arrays.points import squared_lengths
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks

# A row's products, their scaled copy, its solution, and two in the working precision.
WEIGHT_COPIES = 5
# Current, previous, trial and best components; the current products; an update's temporaries.
_HELD_COPIES, _UPDATE_COPIES = 7, 7


@dataclass(frozen=True)
class Penalty:
    """l1 * sum(f) + l2 * sum(f**2) / 2, on a factor f."""

    l1: float = 0.0
    l2: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2)

    def of(self, factor: Array) -> float:
        return float(self.l1 * factor.sum() + self.l2 * np.vdot(factor, factor) / 2) if self else 0

    def solve(self, gram: Array, products: Array, guess: Array | None = None) -> Array:
        """The rows of a penalised factor, from the other's Gram matrix and its products with x."""
        from dimpipe.decomposition.nmf.nnls import nonnegative_solutions

        products = products - np.float64(self.l1) if self.l1 else products
        return nonnegative_solutions(gram + self.l2 * np.eye(len(gram)), products, guess)


@dataclass(frozen=True, eq=False)
class Fit:
    """Components, judged with the best weights for them."""

    components: Array
    objective: float
    squared_error: float
    gram: Array
    """W.T @ W"""
    products: Array
    """x.T @ W"""

    @property
    def dead(self) -> Array:
        """The components that no row uses."""
        return self.gram.diagonal() == 0


@dataclass(frozen=True, eq=False)
class Objective:
    """Half the squared Frobenius error, plus a penalty on each factor."""

    data: Dataset
    squares: float
    """The sum of the squares of the data."""
    on_weights: Penalty
    on_components: Penalty
    precision: DType = FLOAT64
    label: str = "factorizing"

    def evaluate(self, components: Array) -> Fit:
        weights = self._weights(components)
        needs = footprint(self.data, len(components), self.precision)
        sums = reduce_blocks(self.data, partial(_Sums.of, weights), needs, label=self.label)
        components = weights.factor.T.astype(FLOAT64)
        error = max(self.squares - sums.explained, 0)
        objective = error / 2 + sums.penalty + self.on_components.of(components)
        return Fit(components, objective, error, sums.gram, sums.products)

    def improved(self, fit: Fit) -> Array:
        """The best components for the weights of this fit."""
        return self.on_components.solve(fit.gram, fit.products, fit.components.T).T

    def worst_residuals(self, components: Array, count: int) -> Array:
        """What the components leave unexplained of the `count` rows that they fit worst."""
        summarize = partial(_Worst.of, self._weights(components), count)
        needs = footprint(self.data, len(components), self.precision)
        return reduce_blocks(self.data, summarize, needs, label="re-seeding").residuals

    def _weights(self, components: Array) -> "Weights":
        return Weights.of(components, self.on_weights, self.precision)


@dataclass(frozen=True, eq=False)
class Weights:
    """Finds the rows of W."""

    factor: Array
    """H.T, in the precision of products."""
    gram: Array
    penalty: Penalty

    @classmethod
    def of(cls, components: Array, penalty: Penalty, precision: DType) -> Self:
        factor = np.ascontiguousarray(components.T, precision)
        # From the rounded factor, so that the error found is exactly that factor's.
        rounded = factor.astype(FLOAT64, copy=False)
        return cls(factor, rounded.T @ rounded, penalty)

    def solve(self, block: Block) -> tuple[Array, Array]:
        """The weights of a block's rows, and the rows' products with the components."""
        products = block.times(self.factor)
        return self.penalty.solve(self.gram, products), products


def footprint(data: Dataset, count: int, precision: DType = FLOAT64) -> Footprint:
    size = 8 * count * (data.shape[1] + count)
    return Footprint(
        cell=precision.itemsize,
        line=8 * WEIGHT_COPIES * count,
        summary=size,
        held=_HELD_COPIES * size,
        finish=_UPDATE_COPIES * size,
        densifies=data.view.shift is not None,
    )


@dataclass(eq=False)
class _Sums:
    gram: Array
    products: Array
    explained: float
    """The data's sum of squares, less the error's."""
    penalty: float

    @classmethod
    def of(cls, weights: Weights, block: Block) -> Self:
        precision = weights.factor.dtype
        if block.sparse:
            rows, products = weights.solve(block)
            back = block.transposed_times(rows.astype(precision, copy=False))
        else:
            # Converted once for both products. BLAS is quicker with the thin side first.
            values = block.dense(precision)
            rows, products = weights.solve(replace(block, raw=values, shift=None, scale=None))
            back = (rows.astype(precision, copy=False).T @ values).T
        gram = rows.T @ rows
        return cls(
            gram,
            np.ascontiguousarray(back, FLOAT64),
            float(2 * np.vdot(rows, products) - np.vdot(gram, weights.gram)),
            weights.penalty.of(rows),
        )

    def __iadd__(self, other: Self) -> Self:
        self.gram += other.gram
        self.products += other.products
        self.explained += other.explained
        self.penalty += other.penalty
        return self


@dataclass(eq=False)
class _Worst:
    count: int
    errors: Array
    residuals: Array

    @classmethod
    def of(cls, weights: Weights, count: int, block: Block) -> Self:
        rows, products = weights.solve(block)
        values = block.values(weights.factor.dtype)
        explained = np.einsum("ij,ij->i", rows, 2 * products - rows @ weights.gram)
        errors = squared_lengths(values, FLOAT64) - explained
        worst = np.argsort(-errors, kind="stable")[:count]
        residuals = np.asarray(values[worst] - rows[worst] @ weights.factor.T)
        return cls(count, errors[worst], np.maximum(residuals, 0))

    def __iadd__(self, other: Self) -> Self:
        errors = np.concatenate([self.errors, other.errors])
        worst = np.argsort(-errors, kind="stable")[: self.count]
        self.errors = errors[worst]
        self.residuals = np.concatenate([self.residuals, other.residuals])[worst]
        return self
