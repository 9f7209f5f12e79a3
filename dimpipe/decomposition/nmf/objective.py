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
from dimpipe.decomposition.nmf.planning import iteration_footprint
from dimpipe.engine.passes import reduce_blocks


@dataclass(frozen=True)
class Penalty:
    """The penalty l1 * sum(f) + l2 * sum(f**2) / 2 on a factor f."""

    l1: float = 0.0
    l2: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2)

    def of(self, factor: Array) -> float:
        return float(self.l1 * factor.sum() + self.l2 * np.vdot(factor, factor) / 2) if self else 0

    def solve(self, gram: Array, products: Array, guess: Array | None = None) -> Array:
        """The best factor, given the other one's Gram matrix and its products with the data."""
        from dimpipe.decomposition.nmf.nnls import nonnegative_solutions

        products = products - np.float64(self.l1) if self.l1 else products
        return nonnegative_solutions(gram + self.l2 * np.eye(len(gram)), products, guess)


@dataclass(frozen=True, eq=False)
class Iterate:
    """Components, the objective that the best weights for them reach, and those weights' sums."""

    components: Array
    objective: float
    squared_error: float
    gram: Array
    """W.T @ W"""
    products: Array
    """x.T @ W"""

    @property
    def unused(self) -> Array:
        """A mask of the components that no row uses."""
        return self.gram.diagonal() == 0

    def tilted(self, tilt: Array) -> Self:
        objective = self.objective - float(np.vdot(tilt, self.components.T))
        return replace(self, objective=objective, products=self.products + tilt)


@dataclass(frozen=True, eq=False)
class NMFObjective:
    """Half the squared Frobenius error, plus a penalty on each factor."""

    data: Dataset
    squares: float
    """The sum of the squares of the data."""
    on_weights: Penalty
    on_components: Penalty
    label: str = "factorizing"
    precision: DType = FLOAT64
    tilt: Array | None = None
    """The objective is lowered by `vdot(tilt, H.T)`, as if this were added to x.T @ W."""

    def evaluate(self, components: Array) -> Iterate:
        solver = self._solver(components)
        footprint = iteration_footprint(self.data, len(components), self.precision)
        sums = reduce_blocks(
            self.data, partial(_IterationSums.of, solver), footprint, label=self.label
        )
        components = solver.factor.T.astype(FLOAT64)
        error = max(self.squares - sums.explained, 0)
        objective = error / 2 + sums.penalty + self.on_components.of(components)
        iterate = Iterate(components, objective, error, sums.gram, sums.products)
        return iterate if self.tilt is None else iterate.tilted(self.tilt)

    def matched_to(self, other: Iterate) -> tuple[Self, Iterate]:
        """This objective, tilted to have another's gradient at its iterate; and its own there."""
        own = self.evaluate(other.components)
        tilt = other.products - own.products - other.components.T @ (other.gram - own.gram)
        return replace(self, tilt=tilt), own.tilted(tilt)

    def best_components(self, iterate: Iterate) -> Array:
        """The best components for the weights of this iterate."""
        return self.on_components.solve(iterate.gram, iterate.products, iterate.components.T).T

    def worst_residuals(self, components: Array, count: int) -> Array:
        """What the components leave unexplained of the `count` rows that they fit worst."""
        summarize = partial(_WorstRows.of, self._solver(components), count)
        footprint = iteration_footprint(self.data, len(components), self.precision)
        return reduce_blocks(self.data, summarize, footprint, label="re-seeding").residuals

    def _solver(self, components: Array) -> "WeightSolver":
        return WeightSolver.of(components, self.on_weights, self.precision)


@dataclass(frozen=True, eq=False)
class WeightSolver:
    """Finds the best rows of W for fixed components."""

    factor: Array
    """H.T, in the precision of products."""
    gram: Array
    penalty: Penalty

    @classmethod
    def of(cls, components: Array, penalty: Penalty, precision: DType) -> Self:
        factor = np.ascontiguousarray(components.T, precision)
        # Use the rounded factor, so that the error found is exactly that factor's.
        rounded = factor.astype(FLOAT64, copy=False)
        return cls(factor, rounded.T @ rounded, penalty)

    def solve(self, block: Block) -> tuple[Array, Array]:
        """The weights of a block's rows, and the rows' products with the components."""
        products = block.times(self.factor)
        return self.penalty.solve(self.gram, products), products


@dataclass(eq=False)
class _IterationSums:
    """For some rows x and their best weights W: W.T @ W, x.T @ W, and the objective's terms."""

    gram: Array
    products: Array
    explained: float
    """The data's sum of squares, less the error's."""
    penalty: float

    @classmethod
    def of(cls, solver: WeightSolver, block: Block) -> Self:
        precision = solver.factor.dtype
        if block.sparse:
            weights, products = solver.solve(block)
            with_weights = block.transposed_times(weights.astype(precision, copy=False))
        else:
            # Convert the block once for both products. BLAS is quicker with the thin side first.
            values = block.dense(precision)
            weights, products = solver.solve(replace(block, raw=values, shift=None, scale=None))
            with_weights = (weights.astype(precision, copy=False).T @ values).T
        gram = weights.T @ weights
        return cls(
            gram,
            np.ascontiguousarray(with_weights, FLOAT64),
            float(2 * np.vdot(weights, products) - np.vdot(gram, solver.gram)),
            solver.penalty.of(weights),
        )

    def __iadd__(self, other: Self) -> Self:
        self.gram += other.gram
        self.products += other.products
        self.explained += other.explained
        self.penalty += other.penalty
        return self


@dataclass(eq=False)
class _WorstRows:
    """The `count` rows with the largest errors, and the positive part of their residuals."""

    count: int
    errors: Array
    residuals: Array

    @classmethod
    def of(cls, solver: WeightSolver, count: int, block: Block) -> Self:
        weights, products = solver.solve(block)
        values = block.values(solver.factor.dtype)
        explained = np.einsum("ij,ij->i", weights, 2 * products - weights @ solver.gram)
        errors = squared_lengths(values, FLOAT64) - explained
        worst = np.argsort(-errors, kind="stable")[:count]
        residuals = np.asarray(values[worst] - weights[worst] @ solver.factor.T)
        return cls(count, errors[worst], np.maximum(residuals, 0))

    def __iadd__(self, other: Self) -> Self:
        errors = np.concatenate([self.errors, other.errors])
        worst = np.argsort(-errors, kind="stable")[: self.count]
        self.errors = errors[worst]
        self.residuals = np.concatenate([self.residuals, other.residuals])[worst]
        return self
