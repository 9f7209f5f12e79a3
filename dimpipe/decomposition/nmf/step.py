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
from dimpipe.decomposition.base import ComponentStep
from dimpipe.decomposition.nmf.objective import Iterate, Penalty, WeightSolver
from dimpipe.decomposition.nmf.planning import plan_nmf, transform_bytes
from dimpipe.decomposition.nmf.sampling import SignCheck
from dimpipe.decomposition.nmf.solver import factorize
from dimpipe.params import Count, Fraction, Seed, doc, expecting
from dimpipe.units import counted

Strength = Annotated[float, Field(ge=0)]

# Typical iterations over all the rows: after a fit to a sample, and without one.
_TYPICAL_AFTER_SAMPLE, _TYPICAL_ITERATIONS = 6, 50
# A direction with less than this share of the largest one's squares does not count for rank.
_RANK_SHARE = 1e-12


class NMF(ComponentStep):
    """Non-negative matrix factorization: rows as sums of non-negative parts.

    Minimises |x - W @ H|^2 / 2, plus any penalties, over W >= 0 and H >= 0. The components are H,
    and a row becomes its weights W, by non-negative least squares. One pass for each iteration;
    large data is first fitted on a sample, and then needs about 6. Sparse data stays sparse.
    """

    name = "nmf"
    takes_negative = False
    centers = False
    dimensions = {"components": ("component", "feature"), "objective_curve": ("iteration",)}

    n_components: Annotated[Count, doc("How many parts to find.")] = 2
    alpha_W: Annotated[
        Strength, doc("The penalty on the weights, times the number of columns.")
    ] = 0.0
    alpha_H: Annotated[
        Strength | Literal["same"],
        expecting('a number from 0, or "same"'),
        doc("The penalty on the components, times the number of rows; `same` is `alpha_W`."),
    ] = "same"
    l1_ratio: Annotated[
        float, Field(ge=0, le=1), doc("The share of each penalty that is L1; the rest is L2.")
    ] = 0.0
    n_init: Annotated[
        Count, doc("Starts, of which the best is kept. The first is NNDSVD, the others random.")
    ] = 1
    tol: Annotated[
        Fraction, doc("Stop when the objective falls by less than this share per iteration.")
    ] = 1e-5
    max_iter: Annotated[Count, doc("The most iterations from each start.")] = 500
    random_state: Seed = None

    def plan(self, data: Dataset) -> StepPlan:
        parameters, count = self.checked(), self._checked_count(data, min(data.shape))
        choices, reading, where = plan_nmf(data, count)
        method, more = "alternating non-negative least squares", "typically"
        iterations = _TYPICAL_ITERATIONS
        if choices.sample_size:
            method += f", first on a sample of {choices.sample_size:,} rows ({where})"
            more += ", besides those over the sample"
            iterations = _TYPICAL_AFTER_SAMPLE
        return StepPlan(
            method,
            # Besides the iterations: checking the values, the SVD, and the start from it.
            passes=3 + parameters.n_init * min(iterations, parameters.max_iter),
            access=reading,
            output=data.mapped(_row_map(data, count, None)),
            more_passes=more,
            model_bytes=8 * count * data.shape[1],
            numba=True,
            choices=choices,
        )

    def _penalty(self, strength: float) -> Penalty:
        share = self.checked().l1_ratio
        return Penalty(strength * share, strength * (1 - share))

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters = self.checked()
        alpha_h = parameters.alpha_W if parameters.alpha_H == "same" else parameters.alpha_H
        rows, columns = data.shape
        penalties = self._penalty(parameters.alpha_W * columns), self._penalty(alpha_h * rows)
        descent, squares = factorize(
            data,
            plan.choices,
            penalties,
            n_init=parameters.n_init,
            tol=parameters.tol,
            max_iter=parameters.max_iter,
            seed=parameters.random_state or 0,
        )
        best = descent.best
        # Without a penalty, the scale of the components is arbitrary.
        self.components_ = _canonical(best, rescale=not any(penalties))
        self.n_components_, self.rank_ = len(self.components_), _rank(best)
        self.reconstruction_err_ = float(np.sqrt(best.squared_error))
        self.relative_error_ = float(np.sqrt(best.squared_error / (squares or 1)))
        self.objective_curve_ = np.array(descent.objectives, float)
        self.n_iter_, self.converged_ = len(descent.objectives) - 1, descent.converged
        self.progress_ = float(descent.progress)

    def _transform(self, data: Dataset) -> Dataset:
        penalty = self._penalty(self.checked().alpha_W * data.shape[1])
        solver = WeightSolver.of(self.components_, penalty, FLOAT64)
        row_map = _row_map(data, self.n_components_, solver)
        return data.mapped(row_map, self._numbered(self.n_components_))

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
            notices.append(self._not_converged(self.n_iter_, measure, self.progress_))
        if self.rank_ < self.n_components_:
            notices.append(
                f"the factors have rank {self.rank_:,}, not {self.n_components_:,}: some "
                "components are zero or repeat others. Lower n_components or any penalty."
            )
        return notices


def _canonical(best: Iterate, *, rescale: bool) -> Array:
    """The components, largest part first. With `rescale`, each gets a length of 1."""
    components = np.where(best.unused[:, None], 0, best.components)
    lengths = np.linalg.norm(components, axis=1)
    if rescale:
        components /= np.where(lengths > 0, lengths, 1)[:, None]
    return components[np.argsort(-lengths * np.sqrt(best.gram.diagonal()), kind="stable")]


def _rank(best: Iterate) -> int:
    """The rank of W @ H."""
    values, vectors = np.linalg.eigh(best.gram)
    root = (vectors * np.sqrt(np.maximum(values, 0))).T  # root.T @ root is W.T @ W
    squares = np.linalg.svdvals(root @ best.components) ** 2
    return int(np.count_nonzero(squares > _RANK_SHARE * squares[0]))


def _row_map(data: Dataset, count: int, solver: WeightSolver | None) -> RowMap:
    """The map from rows to their weights. Without a solver, it serves only for a plan."""
    function = partial(_solved_rows, SignCheck.of(data), solver, data.float_dtype)
    row_bytes, held_bytes = transform_bytes(data, count)
    return RowMap(function, count, data.float_dtype, row_bytes=row_bytes, held_bytes=held_bytes)


def _solved_rows(
    check: SignCheck, solver: WeightSolver | None, dtype: DType, block: Block
) -> Array:
    assert solver is not None
    values = block.values(FLOAT64)
    check(block, values)
    weights, _ = solver.solve(replace(block, raw=values, shift=None, scale=None))
    return weights.astype(dtype, copy=False)
