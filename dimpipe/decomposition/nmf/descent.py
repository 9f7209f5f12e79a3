"""Alternating non-negative least squares with extrapolation (after Ang and Gillis, 2019).

Each iteration is one read. It tries components a little beyond the best ones for the last weights,
and keeps them only if the objective is no higher, so the objective never rises.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.nmf.objective import Fit, Objective, footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.spectrum.solve import Spectrum

# Progress is averaged over this many iterations, since momentum takes a few to build.
_WINDOW = 5
# After s steps kept in a row, the momentum is s / (s + this).
_MOMENTUM_DELAY = 1.5
# A near-exact fit measures its progress against this share of the data, not against nothing.
_NEARLY_EXACT = 1e-6
# A component that dies this often is not wanted by the data, or by the penalty.
_MOST_RESEEDINGS = 4


@dataclass(frozen=True, eq=False)
class Descent:
    fit: Fit
    objectives: list[float]
    """At the start and after each iteration."""
    progress: float
    """The last relative fall of the objective per iteration."""
    converged: bool


def descend(objective: Objective, start: Array, tol: float, max_iter: int) -> Descent:
    fit = objective.evaluate(start)
    objectives, previous = [fit.objective], fit.components
    floor = _NEARLY_EXACT * objective.squares + np.finfo(float).tiny
    length = np.linalg.norm(start, axis=1).mean()
    streak = reseedings = 0
    for _ in range(max_iter):
        best = objective.improved(fit)
        reseeding = fit.dead.any() and reseedings < _MOST_RESEEDINGS and fit.squared_error > floor
        if reseeding:
            best[fit.dead] = _seeds(objective, best, int(fit.dead.sum()), length)
            streak, reseedings = 0, reseedings + 1
        momentum = streak / (streak + _MOMENTUM_DELAY)
        trial = objective.evaluate(np.maximum(best + momentum * (best - previous), 0))
        kept = trial.objective <= fit.objective
        if kept:
            fit, previous = trial, best
        del trial
        objectives.append(fit.objective)

        recent = objectives[-_WINDOW - 1 :]
        progress = (recent[0] - recent[-1]) / (len(recent) - 1) / max(fit.objective, floor)
        # A plain step cannot raise the objective, so if it does, only rounding is left.
        stalled = not kept and not streak
        if not reseeding and (stalled or (len(recent) > _WINDOW and progress < tol)):
            return Descent(fit, objectives, progress, converged=True)
        streak = streak + 1 if kept and not reseeding else 0
    return Descent(fit, objectives, progress, converged=False)


def _seeds(objective: Objective, components: Array, count: int, length: float) -> Array:
    """New components of this length, that point where the fit is worst."""
    residuals = objective.worst_residuals(components, count)
    lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
    return length * residuals / np.where(lengths > 0, lengths, 1)


def nndsvd(data: Dataset, spectrum: Spectrum) -> Array:
    """The larger non-negative part of each singular pair (Boutsidis and Gallopoulos, 2008)."""
    axes = spectrum.axes
    summarize = partial(_squares_by_sign, np.ascontiguousarray(axes.T))
    needs = replace(footprint(data, len(axes)), summary=0)
    score_lengths = np.sqrt(reduce_blocks(data, summarize, needs, label="NNDSVD"))
    parts = np.maximum([axes, -axes], 0)
    part_lengths = np.linalg.norm(parts, axis=2)
    sizes = score_lengths * part_lengths
    larger = sizes.argmax(axis=0), np.arange(len(axes))
    # Beyond the data's rank, an axis is only rounding.
    real = spectrum.singular_values**2 > NEGLIGIBLE * spectrum.singular_values[0] ** 2
    # Each part's size is shared evenly with its weights.
    scales = real * np.sqrt(sizes[larger]) / np.where(sizes[larger] > 0, part_lengths[larger], 1)
    return parts[larger] * scales[:, None]


def _squares_by_sign(factor: Array, block: Block) -> Array:
    scores = block.times(factor)
    return np.array([np.sum(np.maximum(signed, 0) ** 2, axis=0) for signed in (scores, -scores)])


def random_start(shape: tuple[int, int], squares: float, seed: list[int]) -> Array:
    """Of about the size that NNDSVD gives for data with this sum of squares."""
    components = np.random.default_rng(seed).exponential(size=shape)
    return components * (squares / shape[0]) ** 0.25 / np.linalg.norm(components, axis=1)[:, None]
