"""Alternating non-negative least squares with extrapolation (after Ang and Gillis, 2019).

Each iteration is one read. It tries components a little beyond the best ones for the last weights,
and keeps them only if the objective is no higher, so the objective never rises. On large data,
each start is first fitted to a sample of the rows, which then proposes longer steps for the whole.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.nmf.objective import Iterate, NMFObjective, Penalty
from dimpipe.decomposition.nmf.planning import NMFChoices, iteration_footprint, proposal_bytes
from dimpipe.decomposition.nmf.sampling import draw_sample
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.persist import persist, persist_source
from dimpipe.engine.session import holding, reserving
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.spectrum.problem import Eigenproblem
from dimpipe.linalg.spectrum.solve import Spectrum, leading_spectrum

# Progress is averaged over this many iterations, since momentum takes a few to build.
_WINDOW = 5
# After s steps kept in a row, the momentum is s / (s + this).
_MOMENTUM_DELAY = 1.5
# Progress is relative to the objective, or to this share of the data's squares if that is more.
_NEARLY_EXACT = 1e-6
# A proposal takes this many iterations on the sample: the fewest, or twice as many as the last time
# if the whole's objective then fell by the first of these shares of what the sample foresaw. Under
# the second share, the sample is no guide.
_FEWEST_STEPS, _MOST_STEPS = 5, 40
_FAITHFUL, _MISLEADING = 0.95, 0.25
# If components fall out of use this many times, the data or the penalty does not want them.
_MOST_RESEEDINGS = 4
# The error is found as a difference from the data's sum of squares. float32 resolves this share of
# that sum, with a margin, once there are this many products for their rounding errors to cancel.
_FLOAT32_RESOLUTION, _FLOAT32_PRODUCTS = 1e-7, 1e8


@dataclass(frozen=True, eq=False)
class Descent:
    """The outcome of iterating from one start."""

    best: Iterate
    objectives: list[float]
    """The objective at the start and after each iteration."""
    progress: float
    """The last relative fall of the objective per iteration."""
    converged: bool


def factorize(
    data: Dataset,
    choices: NMFChoices,
    penalties: tuple[Penalty, Penalty],
    *,
    n_init: int,
    tol: float,
    max_iter: int,
    seed: int,
) -> tuple[Descent, float]:
    """The best descent from `n_init` starts, and the data's sum of squares.

    The `penalties` are on the weights and on the components.
    """
    objectives = _objectives(data, choices, penalties, seed)
    first, whole = objectives[0], objectives[-1]
    with holding(first.data, data):
        svd = Eigenproblem(first.data, False, choices.n_components, seed)  # not centred
        spectrum = leading_spectrum(svd, choices.svd_solvers)
        start = nndsvd(first.data, spectrum)
    # No factorization has a lower error than the SVD.
    least_error = first.squares - np.sum(spectrum.singular_values**2)
    del spectrum
    if _float32_suffices(data.shape[0] * start.size, first.squares, tol * least_error):
        objectives = [replace(one, precision=choices.dtype) for one in objectives]
    objectives[-1] = replace(objectives[-1], data=persist_source(data, choices.iterations))

    with holding(*(one.data for one in objectives)):
        best = _descend_in_stages(objectives, start, tol, max_iter)
        for number in range(1, n_init):
            start = random_start(start.shape, whole.squares, [seed, number])
            best = min(
                best, _descend_in_stages(objectives, start, tol, max_iter), key=_final_objective
            )
    return best, whole.squares


def _objectives(
    data: Dataset, choices: NMFChoices, penalties: tuple[Penalty, Penalty], seed: int
) -> list[NMFObjective]:
    """The objectives to minimise in turn: that of the sample, if there is one, and the whole's."""
    on_weights, on_components = penalties
    drawn = draw_sample(data, choices.sample_size, seed, choices.sampling)
    whole = NMFObjective(data, drawn.total_squares, on_weights, on_components)
    if not choices.sample_size:
        return [whole]
    in_range = squares_suit_float32(np.array([whole.squares]))
    rows, squares = drawn.weighted_rows(data, choices.dtype if in_range else FLOAT64)
    rows = persist(rows, label="drawing a sample")
    # Scaling a row up scales its error as the square, but its L1 penalty only in proportion.
    l1 = on_weights.l1 * np.sqrt(data.shape[0] / choices.sample_size)
    on_weights = replace(on_weights, l1=l1)
    return [NMFObjective(rows, squares, on_weights, on_components, "factorizing a sample"), whole]


def _float32_suffices(products: int, squares: float, smallest_change: float) -> bool:
    """Whether so many float32 products resolve this change in the squared error."""
    resolved = smallest_change > _FLOAT32_RESOLUTION * squares
    return products >= _FLOAT32_PRODUCTS and resolved and squares_suit_float32(np.array([squares]))


# If the small algebra between passes woke BLAS's threads, they would spin through the next pass.
@blas_threads(1)
def _descend_in_stages(
    stages: list[NMFObjective], start: Array, tol: float, max_iter: int
) -> Descent:
    first = descend(stages[0], stages[0].evaluate(start), tol, max_iter)
    if len(stages) == 1:
        return first
    sample, whole = stages
    start = first.best.components
    del first
    return _descend_by_proposals(sample, whole, start, tol, max_iter)


def _descend_by_proposals(
    sample: NMFObjective, whole: NMFObjective, start: Array, tol: float, max_iter: int
) -> Descent:
    """Each read of the whole corrects the sample's gradient, and tries where the sample then leads.

    Such a read does the work of about three plain iterations, which take over if that fails.
    """
    best = whole.evaluate(start)
    objectives, steps, progress = [best.objective], _FEWEST_STEPS, np.inf
    while len(objectives) <= max_iter and not best.unused.any():
        with reserving(proposal_bytes(*start.shape)):
            proposal, foreseen = _proposal(sample, best, steps)
        trial = whole.evaluate(proposal)
        fall = best.objective - trial.objective
        best = trial if fall >= 0 else best
        del trial, proposal
        objectives.append(best.objective)
        # The fall is shared among as many plain iterations as would have read so many rows.
        cost = 1 + steps * sample.data.shape[0] / whole.data.shape[0]
        progress = max(fall, foreseen) / cost / max(best.objective, _floor(whole))
        if not foreseen or (fall < _MISLEADING * foreseen and steps == _FEWEST_STEPS):
            break
        if progress < tol and not best.unused.any():
            return Descent(best, objectives, progress, converged=True)
        steps = min(2 * steps, _MOST_STEPS) if fall > _FAITHFUL * foreseen else _FEWEST_STEPS
    if len(objectives) > max_iter:
        return Descent(best, objectives, progress, converged=False)
    with reserving(proposal_bytes(*start.shape)):
        rest = descend(whole, best, tol, max_iter + 1 - len(objectives))
    return replace(rest, objectives=objectives + rest.objectives[1:])


def _proposal(sample: NMFObjective, best: Iterate, steps: int) -> tuple[Array, float]:
    """Components that should improve on the whole's `best`, and by how much."""
    matched, start = sample.matched_to(best)
    end = descend(matched, start, 0, steps).best
    return end.components, start.objective - end.objective


def _floor(objective: NMFObjective) -> float:
    return float(_NEARLY_EXACT * objective.squares + np.finfo(float).tiny)


def _final_objective(descent: Descent) -> float:
    return descent.best.objective


def descend(objective: NMFObjective, best: Iterate, tol: float, max_iter: int) -> Descent:
    """Improve on `best` until the objective falls by less than `tol`."""
    objectives, previous, floor = [best.objective], best.components, _floor(objective)
    length = np.linalg.norm(best.components, axis=1).mean()
    streak = reseedings = 0
    for _ in range(max_iter):
        update = objective.best_components(best)
        unused = best.unused
        reseeding = unused.any() and reseedings < _MOST_RESEEDINGS and best.squared_error > floor
        if reseeding:
            update[unused] = _seeds(objective, update, int(unused.sum()), length)
            streak = 0
            reseedings += 1
        momentum = streak / (streak + _MOMENTUM_DELAY)
        trial = objective.evaluate(np.maximum(update + momentum * (update - previous), 0))
        kept = trial.objective <= best.objective
        if kept:
            best, previous = trial, update
        del trial
        objectives.append(best.objective)

        recent = objectives[-_WINDOW - 1 :]
        progress = (recent[0] - recent[-1]) / (len(recent) - 1) / max(best.objective, floor)
        # A step without momentum can raise the objective only by rounding error.
        stalled = not kept and not streak
        if not reseeding and (stalled or (len(recent) > _WINDOW and progress < tol)):
            return Descent(best, objectives, progress, converged=True)
        streak = streak + 1 if kept and not reseeding else 0
    return Descent(best, objectives, progress, converged=False)


def _seeds(objective: NMFObjective, components: Array, count: int, length: float) -> Array:
    """New components of this length, that point where the fit is worst."""
    residuals = objective.worst_residuals(components, count)
    lengths = np.linalg.norm(residuals, axis=1, keepdims=True)
    return length * residuals / np.where(lengths > 0, lengths, 1)


def nndsvd(data: Dataset, spectrum: Spectrum) -> Array:
    """A start: the larger one-signed part of each singular pair (Boutsidis, Gallopoulos, 2008)."""
    axes = spectrum.axes
    summarize = partial(_squares_by_sign, np.ascontiguousarray(axes.T))
    footprint = replace(iteration_footprint(data, len(axes)), summary=0)
    score_lengths = np.sqrt(reduce_blocks(data, summarize, footprint, label="NNDSVD"))
    parts = np.maximum([axes, -axes], 0)
    part_lengths = np.linalg.norm(parts, axis=2)
    sizes = score_lengths * part_lengths
    # For each component, the index of its larger part: the positive or the negative.
    larger = sizes.argmax(axis=0), np.arange(len(axes))
    # A component and its weights get the same length: the root of the part's size.
    scales = np.sqrt(sizes[larger]) / np.where(sizes[larger] > 0, part_lengths[larger], 1)
    # Beyond the data's rank, an axis is only rounding error.
    scales[spectrum.singular_values**2 <= NEGLIGIBLE * spectrum.singular_values[0] ** 2] = 0
    return parts[larger] * scales[:, None]


def _squares_by_sign(factor: Array, block: Block) -> Array:
    scores = block.times(factor)
    return np.array([np.sum(np.maximum(signed, 0) ** 2, axis=0) for signed in (scores, -scores)])


def random_start(shape: tuple[int, int], squares: float, seed: list[int]) -> Array:
    """Random components, about as long as NNDSVD's for data with this sum of squares."""
    components = np.random.default_rng(seed).exponential(size=shape)
    return components * (squares / shape[0]) ** 0.25 / np.linalg.norm(components, axis=1)[:, None]
