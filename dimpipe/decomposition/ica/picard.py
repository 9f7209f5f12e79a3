"""The rotation that makes white columns most independent, by Picard-O.

It has the fixed points of symmetric FastICA, but reaches them by L-BFGS with FastICA's own
curvature as the preconditioner, in far fewer passes, and cannot oscillate as FastICA may
(Ablin, Cardoso and Gramfort, 2018).
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, roundoff
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks

Contrast = Literal["logcosh", "exp", "cube"]

# The mean of each contrast over a standard Gaussian.
_GAUSSIAN_MEANS = {"logcosh": 0.3745672075, "exp": -(0.5**0.5), "cube": 0.75}
# Steps that L-BFGS remembers, and the least curvature that it assumes, as in the paper.
_MEMORY, _LEAST_CURVATURE = 7, 0.01
# The largest angle of a step, in radians. Turning two sources much further only swaps them.
_LARGEST_ANGLE = 1.0
# The measured loss may rise by this many rounding errors while the true one falls.
_ROUNDINGS = 4
# Rows are stacked in bands of this many values; few enough that sums through them keep digits.
_BAND_CELLS, _STACK_BANDS = 2**13, 64
# With up to this many sources, each band is multiplied alone: BLAS does not copy small matrices.
_FEW_SOURCES = 48
# Square matrices held: L-BFGS's memory, rotations, gradients, and the workspace of a step.
_SQUARES = 2 * _MEMORY + 20


@dataclass(frozen=True, eq=False)
class Unmixing:
    """Where one run of the solver ended."""

    rotation: Array
    """The sources are `white @ rotation.T`."""
    iterations: int
    gradient: float
    """The largest slope of the contrast, for a turn of any pair of sources."""
    non_gaussianity: float
    """How far the sources' mean contrasts are from a Gaussian's, summed. The solver raises it."""


@dataclass(frozen=True, eq=False)
class _Point:
    """A rotation, and the means of G(y), G'(y) y.T and G''(y) for its sources y and contrast G."""

    rotation: Array
    contrasts: Array
    products: Array
    second_derivatives: Array

    @property
    def stability(self) -> Array:
        """The mean of G''(y) - y G'(y), whose sign tells light tails from heavy ones."""
        return self.second_derivatives - self.products.diagonal()

    @property
    def signs(self) -> Array:
        """1 for a source whose contrast is to be lowered, and -1 if it is to be raised."""
        return np.where(self.stability < 0, -1.0, 1.0)

    @property
    def gradient(self) -> Array:
        signed = self.signs[:, None] * self.products
        return (signed - signed.T) / 2

    @property
    def curvature(self) -> Array:
        sizes = np.abs(self.stability)
        return np.maximum((sizes[:, None] + sizes) / 2, _LEAST_CURVATURE)

    @property
    def largest_gradient(self) -> float:
        """The largest gradient; relative to the curvature where outliers have made that large."""
        return float(np.max(np.abs(self.gradient) / np.maximum(self.curvature, 1)))


def unmixing_footprint(white: Dataset) -> Footprint:
    square = 8 * white.shape[1] ** 2
    return Footprint(cell=4 * white.dtype.itemsize, summary=square, held=_SQUARES * square)


def unmix(
    white: Dataset, contrast: Contrast, start: Array, tol: float, max_iter: int, label: str
) -> Unmixing:
    """Run Picard-O from the rotation `start`. Each step takes a pass, even if it is rejected."""
    point = _measure(white, contrast, start, label)
    iterations = 0
    memory: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
    step = _direction(point, memory)
    while point.largest_gradient >= tol and iterations < max_iter:
        trial = _measure(white, contrast, _rotated(point.rotation, step), label)
        iterations += 1
        rounding = _ROUNDINGS * roundoff(white.dtype) * np.abs(point.contrasts).sum()
        if point.signs @ (trial.contrasts - point.contrasts) > rounding:
            step /= 2
            continue
        change = trial.gradient - point.gradient
        if (trial.signs != point.signs).any():  # the loss is now another function
            memory.clear()
        elif np.vdot(step, change) > 0:
            memory.append((step, change))
        point = trial
        step = _direction(point, memory)
    non_gaussianity = float(np.abs(point.contrasts - _GAUSSIAN_MEANS[contrast]).sum())
    return Unmixing(point.rotation, iterations, point.largest_gradient, non_gaussianity)


def excess_kurtosis(white: Dataset, rotation: Array) -> Array:
    point = _measure(white, "cube", rotation, "kurtosis")
    return 4 * point.contrasts / (point.second_derivatives / 3) ** 2 - 3


def _direction(point: _Point, memory: deque[tuple[Array, Array]]) -> Array:
    """The next step, a skew-symmetric matrix, by the two-loop recursion of L-BFGS."""
    direction, shares = -point.gradient, []
    for step, change in reversed(memory):
        shares.append(np.vdot(step, direction) / np.vdot(step, change))
        direction -= shares[-1] * change
    direction /= point.curvature
    for (step, change), share in zip(memory, reversed(shares), strict=True):
        direction += (share - np.vdot(change, direction) / np.vdot(step, change)) * step
    # No angle exceeds the Frobenius norm, which is far quicker to find.
    if np.linalg.norm(direction) <= _LARGEST_ANGLE:
        return direction
    angle = np.sqrt(np.linalg.eigvalsh(direction.T @ direction)[-1])
    return direction / max(angle / _LARGEST_ANGLE, 1)


def _rotated(rotation: Array, step: Array) -> Array:
    """The rotation after a step, by the Cayley transform."""
    # Not `scipy.linalg.expm`: the threads of SciPy's own BLAS would compete with NumPy's.
    return np.linalg.solve(np.eye(len(step)) - step / 2, rotation + step @ rotation / 2)


def _measure(white: Dataset, contrast: Contrast, rotation: Array, label: str) -> _Point:
    rounded = rotation.astype(white.dtype)
    summarize = partial(_sums, contrast, rounded)
    sums = reduce_blocks(white, summarize, unmixing_footprint(white), label=label)
    means = sums / white.shape[0]
    return _Point(rotation, means[0], means[2:] @ rounded.T, means[1])


def _sums(contrast: Contrast, rotation: Array, block: Block) -> Array:
    """A block's sums, stacked: of G(y), of G''(y), and of G'(y) times each white column."""
    size, factor = len(rotation), np.ascontiguousarray(rotation.T)
    sums, white = np.zeros((size + 2, size)), block.dense(rotation.dtype)
    for stack in _stacks(white):
        sources, spare, slopes = block.workspace.array("sources", (3, *stack.shape), stack.dtype)
        parts = stack if size <= _FEW_SOURCES else stack.reshape(1, -1, size)
        np.matmul(parts, factor, out=sources.reshape(parts.shape))
        sums[:2] += _CONTRASTS[contrast](sources, spare, slopes)
        sums[2:] += (slopes.reshape(parts.shape).mT @ parts).sum(axis=0)
    return sums


def _stacks(rows: Array) -> Iterator[Array]:
    """The rows, as arrays of bands x rows x columns."""
    height = _BAND_CELLS // min(rows.shape[1], _FEW_SOURCES)
    whole = len(rows) - len(rows) % height
    bands = rows[:whole].reshape(-1, height, rows.shape[1])
    yield from (bands[top : top + _STACK_BANDS] for top in range(0, len(bands), _STACK_BANDS))
    if whole < len(rows):
        yield rows[None, whole:]


def _total(stack: Array, other: Array | None = None) -> Array:
    """The sum of each column, or of its products with another stack's."""
    sums = stack.sum(axis=0) if other is None else np.einsum("ijk,ijk->jk", stack, other)
    return np.ones(len(sums), FLOAT64) @ sums


# Each of these leaves G'(y) in `slopes`, and returns each source's sums of G(y) and of G''(y).
# They may overwrite y.


def _logcosh(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    np.tanh(y, out=slopes)
    # log cosh y = |y| - log(1 + |tanh y|), which cannot overflow. One logarithm serves a product.
    contrasts = _total(np.abs(y, out=y))
    np.add(np.abs(slopes, out=y), 1, out=y)
    contrasts -= _total(np.log(y.prod(axis=0, keepdims=True)))
    return contrasts, y[..., 0].size - _total(slopes, slopes)


def _exp(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    np.multiply(np.square(y, out=spare), -0.5, out=spare)
    bell = _total(np.exp(spare, out=spare))
    np.multiply(y, spare, out=slopes)
    return -bell, bell - _total(y, slopes)


def _cube(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    second_derivatives = 3 * _total(np.square(y, out=spare))
    np.multiply(y, spare, out=slopes)
    return _total(spare, spare) / 4, second_derivatives


_CONTRASTS = {"logcosh": _logcosh, "exp": _exp, "cube": _cube}
