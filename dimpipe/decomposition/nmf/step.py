"""The `nmf` step."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT64, Array, DType
from dimpipe.base.outputs import Curve, StepFigure
from dimpipe.base.step import StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.decomposition.base import Factorization
from dimpipe.decomposition.nmf.objective import WEIGHT_COPIES, Fit, Penalty, Weights
from dimpipe.decomposition.nmf.sampling import SignCheck
from dimpipe.decomposition.nmf.solve import Factorizing, numba_bytes
from dimpipe.params import Count, Fraction, Seed, doc, expecting
from dimpipe.units import counted

Strength = Annotated[float, Field(ge=0)]

# Iterations over all the rows, after a rehearsal on a sample and without one.
_TYPICAL_AFTER_SAMPLE, _TYPICAL_ITERATIONS = 15, 50
# A direction with less than this share of the largest one's squares does not count for rank.
_RANK_SHARE = 1e-12


class NMF(Factorization):
    """Non-negative matrix factorization: rows as sums of non-negative parts.

    Minimises |x - W @ H|^2 / 2, plus any penalties, over W >= 0 and H >= 0. The components are H,
    and a row becomes its weights W, by non-negative least squares. One pass for each iteration;
    large data is first fitted on a sample, and then needs about 15. Sparse data stays sparse.
    """

    name = "nmf"
    takes_negative = False
    dimensions = {"components": ("component", "feature"), "objective_curve": ("iteration",)}

    n_components: Annotated[Count, doc("How many parts to find.")] = 2
    alpha_W: Annotated[Strength, doc("The penalty on the weights, for each column.")] = 0.0
    alpha_H: Annotated[
        Strength | Literal["same"],
        expecting('a number from 0, or "same"'),
        doc("The penalty on the components, for each row; `same` is `alpha_W`."),
    ] = "same"
    l1_ratio: Annotated[
        float, Field(ge=0, le=1), doc("The share of each penalty that is L1; the rest is L2.")
    ] = 0.0
    n_init: Annotated[
        Count, doc("Starts, of which the best is kept. The first is NNDSVD, the others random.")
    ] = 1
    tol: Annotated[
        Fraction, doc("Stop when the objective falls by less than this share an iteration.")
    ] = 1e-5
    max_iter: Annotated[Count, doc("The most iterations from each start.")] = 500
    random_state: Seed = None

    def plan(self, data: Dataset) -> StepPlan:
        problem = self._problem(data)
        reading, sample = problem.plan()
        method = "alternating non-negative least squares"
        if sample:
            method += f", first on a sample of {sample}"
        iterations = _TYPICAL_AFTER_SAMPLE if sample else _TYPICAL_ITERATIONS
        return StepPlan(
            method,
            passes=3 + problem.starts * min(iterations, problem.max_iter),
            access=reading,
            output=data.mapped(_row_map(data, problem.count, None)),
            more_passes="typically" + ", besides those over the sample" * bool(sample),
            model_bytes=8 * problem.count * data.shape[1],
        )

    def _problem(self, data: Dataset) -> Factorizing:
        parameters, (rows, columns) = self.checked(), data.shape
        alpha_h = parameters.alpha_W if parameters.alpha_H == "same" else parameters.alpha_H
        return Factorizing(
            data,
            self._count(data, min(rows, columns)),
            self._penalty(parameters.alpha_W * columns),
            self._penalty(alpha_h * rows),
            parameters.n_init,
            parameters.tol,
            parameters.max_iter,
            parameters.random_state or 0,
        )

    def _penalty(self, strength: float) -> Penalty:
        share = self.checked().l1_ratio
        return Penalty(strength * share, strength * (1 - share))

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        problem = self._problem(data)
        descent, squares = problem.solve()
        fit, penalised = descent.fit, problem.on_weights or problem.on_components
        self.components_ = _canonical(fit, rescale=not penalised)
        self.n_components_, self.rank_ = problem.count, _rank(fit)
        self.reconstruction_err_ = float(np.sqrt(fit.squared_error))
        self.relative_error_ = float(np.sqrt(fit.squared_error / (squares or 1)))
        self.objective_curve_ = np.array(descent.objectives, float)
        self.n_iter_, self.converged_ = len(descent.objectives) - 1, descent.converged
        self.progress_ = float(descent.progress)

    def _transform(self, data: Dataset) -> Dataset:
        penalty = self._penalty(self.checked().alpha_W * data.shape[1])
        weights = Weights.of(self.components_, penalty, FLOAT64)
        row_map = _row_map(data, self.n_components_, weights)
        return data.mapped(row_map, self._numbered(self.n_components_))

    def _patterns(self) -> Array:
        return self.components_

    def _variance_ratios(self) -> None:
        return None

    def figures(self) -> list[StepFigure]:
        objective = self.objective_curve_
        if len(objective) < 2:
            return super().figures()
        names, steps = ("Iteration", "Objective"), np.arange(len(objective))
        return [Curve("Convergence", names, steps, objective, wide=True), *super().figures()]

    def findings(self) -> list[str]:
        return [
            f"{counted(self.n_components_, 'component')}, with an error of "
            f"{self.reconstruction_err_:.6g} ({self.relative_error_:.1%} of the data's norm)",
            f"{counted(self.n_iter_, 'iteration')} over all the rows",
        ]

    def notices(self) -> list[str]:
        notices = []
        if not self.converged_:
            measure = f"the error is {self.reconstruction_err_:.6g}, its relative fall an iteration"
            notices.append(self._unfinished(self.n_iter_, measure, self.progress_))
        if self.rank_ < self.n_components_:
            notices.append(
                f"the factors have rank {self.rank_:,}, not {self.n_components_:,}: some "
                "components are zero or repeat others. Lower n_components or any penalty."
            )
        return notices


def _canonical(fit: Fit, *, rescale: bool) -> Array:
    """The largest part first. Without a penalty their scale is free, so each gets length 1."""
    components = np.where(fit.dead[:, None], 0, fit.components)
    lengths = np.linalg.norm(components, axis=1)
    if rescale:
        components /= np.where(lengths > 0, lengths, 1)[:, None]
    return components[np.argsort(-lengths * np.sqrt(fit.gram.diagonal()), kind="stable")]


def _rank(fit: Fit) -> int:
    """Of W @ H."""
    values, vectors = np.linalg.eigh(fit.gram)
    squares = np.linalg.svdvals((vectors * np.sqrt(np.maximum(values, 0))).T @ fit.components) ** 2
    return int(np.count_nonzero(squares > _RANK_SHARE * squares[0]))


def _row_map(data: Dataset, count: int, weights: Weights | None) -> RowMap:
    """Without weights, it serves only for a plan."""
    filled = data.sparse and data.view.shift is not None
    return RowMap(
        partial(_solved_rows, SignCheck.of(data), weights, data.float_dtype),
        count,
        data.float_dtype,
        row_bytes=8 * WEIGHT_COPIES * count + 16 * data.shape[1] * filled,
        held_bytes=8 * count * data.shape[1] + numba_bytes(data),
    )


def _solved_rows(check: SignCheck, weights: Weights | None, dtype: DType, block: Block) -> Array:
    assert weights is not None
    values = block.values(FLOAT64)
    check(block, values)
    rows, _ = weights.solve(replace(block, raw=values, shift=None, scale=None))
    return rows.astype(dtype, copy=False)
