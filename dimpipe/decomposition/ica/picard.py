"""The rotation that makes white columns most independent, by Picard-O.

It has the fixed points of symmetric FastICA, but reaches them by L-BFGS with FastICA's own
curvature as the preconditioner, in far fewer passes, and cannot oscillate as FastICA may
(Ablin, Cardoso and Gramfort, 2018).
"""

from collections import deque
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
# Radians. Turning a pair of sources much further only swaps them.
_LONGEST_TURN = 1.0
# Roundings by which a measured loss may rise while the true one falls.
_ROUNDINGS = 4
# Besides its memory: rotations, gradients, and the workspace of a turn.
_SQUARES = 2 * _MEMORY + 20


@dataclass(frozen=True, eq=False)
class Unmixing:
    rotation: Array
    """The sources are `white @ rotation.T`."""
    iterations: int
    gradient: float
    """The largest slope of the contrast, for a turn of any pair of sources."""
    distance: float
    """From Gaussian, summed over the sources. The solver seeks a maximum of it."""


@dataclass(frozen=True, eq=False)
class _Point:
    """A rotation, and means over the rows of its sources y: of G(y), G'(y) y.T and G''(y)."""

    rotation: Array
    contrasts: Array
    products: Array
    bends: Array

    @property
    def stability(self) -> Array:
        """Positive for a source with heavier tails than a Gaussian's, if G grows slowly."""
        return self.bends - self.products.diagonal()

    @property
    def signs(self) -> Array:
        """Whether each source's contrast is to be lowered or raised."""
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
    def steepest(self) -> float:
        """Outliers can make the cube's slopes huge, so those are taken relative to curvature."""
        return float(np.max(np.abs(self.gradient) / np.maximum(self.curvature, 1)))


def unmixing_footprint(white: Dataset) -> Footprint:
    square = 8 * white.shape[1] ** 2
    return Footprint(cell=4 * white.dtype.itemsize, summary=square, held=_SQUARES * square)


def unmix(
    white: Dataset, contrast: Contrast, start: Array, tol: float, max_iter: int, label: str
) -> Unmixing:
    """A pass for the start, and one for each step, whether it is kept or has to be halved."""
    point, iterations = _measure(white, contrast, start, label), 0
    memory: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)
    step = _direction(point, memory)
    while point.steepest >= tol and iterations < max_iter:
        trial = _measure(white, contrast, _turned(point.rotation, step), label)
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
    distance = float(np.abs(point.contrasts - _GAUSSIAN_MEANS[contrast]).sum())
    return Unmixing(point.rotation, iterations, point.steepest, distance)


def excess_kurtosis(white: Dataset, rotation: Array) -> Array:
    point = _measure(white, "cube", rotation, "kurtosis")
    return 4 * point.contrasts / (point.bends / 3) ** 2 - 3


def _direction(point: _Point, memory: deque[tuple[Array, Array]]) -> Array:
    """The two loops of L-BFGS, on skew-symmetric matrices."""
    direction, shares = -point.gradient, []
    for step, change in reversed(memory):
        shares.append(np.vdot(step, direction) / np.vdot(step, change))
        direction -= shares[-1] * change
    direction /= point.curvature
    for (step, change), share in zip(memory, reversed(shares), strict=True):
        direction += (share - np.vdot(change, direction) / np.vdot(step, change)) * step
    # No angle exceeds the Frobenius norm, which is far quicker to find.
    if np.linalg.norm(direction) <= _LONGEST_TURN:
        return direction
    angle = np.sqrt(np.linalg.eigvalsh(direction.T @ direction)[-1])
    return direction / max(angle / _LONGEST_TURN, 1)


def _turned(rotation: Array, step: Array) -> Array:
    """By the Cayley transform. SciPy's `expm` would wake a second BLAS, to compete with NumPy's."""
    return np.linalg.solve(np.eye(len(step)) - step / 2, rotation + step @ rotation / 2)


def _measure(white: Dataset, contrast: Contrast, rotation: Array, label: str) -> _Point:
    rounded = rotation.astype(white.dtype)
    summarize = partial(_sums, contrast, rounded)
    sums = reduce_blocks(white, summarize, unmixing_footprint(white), label=label)
    means = sums / white.shape[0]
    return _Point(rotation, means[0], means[2:] @ rounded.T, means[1])


def _sums(contrast: Contrast, rotation: Array, block: Block) -> Array:
    # A source to a row, so that NumPy sums each one pairwise, and loses no digits.
    sources, values, slopes = block.workspace.array(
        "sources", (3, *block.shape[::-1]), rotation.dtype
    )
    white = block.dense(rotation.dtype)
    np.matmul(rotation, white.T, out=sources)
    contrasts, bends = _CONTRASTS[contrast](sources, values, slopes)
    return np.vstack([contrasts, bends, slopes @ white], dtype=FLOAT64)


# Each of these leaves G'(y) in `slopes`, and returns each source's sums of G(y) and of G''(y).


def _logcosh(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    np.tanh(y, out=slopes)
    # log cosh y = |y| - log(1 + |tanh y|), which cannot overflow.
    contrasts = np.abs(y, out=spare).sum(axis=1)
    np.add(np.abs(slopes, out=spare), 1, out=spare)
    contrasts -= np.log(spare, out=spare).sum(axis=1)
    return contrasts, y.shape[1] - np.vecdot(slopes, slopes)


def _exp(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    np.multiply(np.square(y, out=spare), -0.5, out=spare)
    bell = np.exp(spare, out=spare).sum(axis=1)
    np.multiply(y, spare, out=slopes)
    return -bell, bell - np.vecdot(y, slopes)


def _cube(y: Array, spare: Array, slopes: Array) -> tuple[Array, Array]:
    bends = 3 * np.square(y, out=spare).sum(axis=1)
    np.multiply(y, spare, out=slopes)
    return np.square(spare, out=spare).sum(axis=1) / 4, bends


_CONTRASTS = {"logcosh": _logcosh, "exp": _exp, "cube": _cube}
