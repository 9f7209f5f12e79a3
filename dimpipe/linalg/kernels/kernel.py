"""Kernels between rows and a fixed set of points, built in place, dense or CSR alike.

`Kernel("rbf", gamma).placed(points).against(points)(rows)` is a rows x points matrix.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array, DType, Matrix, Workspace, roundoff
from dimpipe.arrays.points import (
    about,
    as_dense,
    central_point,
    products,
    squared_lengths,
    transposed,
    unit_rows,
)
from dimpipe.errors import JobError

KernelName = Literal["rbf", "poly", "sigmoid", "linear", "cosine", "laplacian"]
HAVE_GAMMA = ("rbf", "laplacian", "poly", "sigmoid")

# Pairs of rows whose median distance sets the default width.
_PAIRS = 1000
# Rows count as far from zero if their centre's squared length is this many times their variance.
_FAR = 1e3
# Beyond this argument tanh is 1 to the last digit.
_SATURATED = 18
# Past this squared length, in kernel widths, distances by way of products lose too many digits.
_REMOTE = 1e5


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel, with scikit-learn's parameters.

    Values are those of the named kernel over `amplitude ** 2`. For all but rbf and laplacian, they
    may also lack terms in one argument alone, which centring in feature space removes anyway.
    """

    name: KernelName | Callable[..., Any]
    gamma: float = 1.0
    degree: int = 3
    coef0: float = 1.0
    origin: Any = None
    """Rows are taken about this point, so that a large mean costs no digits."""
    unit: float = 1.0
    """Inner products are divided by this, so that their powers stay in range."""

    @property
    def definite(self) -> bool:
        """Whether its matrices are sure to have no negative eigenvalue."""
        if self.name == "poly":
            return self.coef0 >= 0
        return isinstance(self.name, str) and self.name != "sigmoid"

    @property
    def amplitude(self) -> float:
        """The factor from scores of this scaled kernel to those of the named one."""
        with np.errstate(over="ignore"):
            return float(np.float64(self.unit) ** (self.degree / 2 if self.name == "poly" else 0.5))

    def placed(self, points: Matrix) -> Self:
        """This kernel, with the origin and unit that suit rows like these."""
        points = points.astype(FLOAT64)
        points = unit_rows(points) if self.name == "cosine" else points
        origin, unit = central_point(points), 1.0
        if self.name == "linear":
            unit = squared_lengths(about(points, origin)).max()
        elif self.name in ("poly", "sigmoid"):
            base = self.gamma * (origin @ origin) + self.coef0
            spread = self.gamma * squared_lengths(about(points, origin)).mean()
            if self.name == "poly":
                far = base > _FAR * spread
                unit = base if far else self.gamma * squared_lengths(points).max() + abs(self.coef0)
            else:
                far = spread * _FAR < 1 and abs(base) < _SATURATED
            origin = origin if far else np.zeros_like(origin)
        return replace(self, origin=origin, unit=float(unit) or 1.0)

    def against(self, points: Matrix, dtype: DType = FLOAT64) -> "KernelColumns":
        return KernelColumns(self, points, dtype)

    def coordinates(self, rows: Matrix, dtype: DType) -> Matrix:
        """The rows about the origin, in units in which the kernel has no width."""
        if self.name == "cosine":
            rows = unit_rows(rows.astype(FLOAT64, copy=False))
        rows = about(rows, self.origin, dtype)
        rows *= dtype.type(self.stretch)
        return rows

    @property
    def stretch(self) -> float:
        """The factor on the rows that absorbs `gamma` and `unit`."""
        gamma = self.gamma if self.name in HAVE_GAMMA else 1.0
        return gamma if self.name == "laplacian" else (gamma / self.unit) ** 0.5

    def rounding(self, points: Matrix, dtype: DType) -> float:
        """Roughly, the relative error of a value computed in this type."""
        if dtype != FLOAT64 and self.name not in ("rbf", "laplacian"):
            return np.inf  # the other kernels may be huge or nearly constant
        if self.name != "rbf":
            return 4 * roundoff(dtype)
        return roundoff(dtype) * (1 + squared_lengths(self.coordinates(points, FLOAT64)).max())


class KernelColumns:
    """A kernel with its second argument fixed. Rows must be dense or CSR as the points are."""

    def __init__(self, kernel: Kernel, points: Matrix, dtype: DType) -> None:
        self.kernel, self.dtype, self.count = kernel, dtype, points.shape[0]
        self.sparse = not isinstance(points, np.ndarray)
        if callable(kernel.name):
            self.points = points.astype(dtype)
            return
        self.points = kernel.coordinates(points, dtype)
        self.lengths = squared_lengths(self.points)
        if kernel.name == "rbf" and not self.sparse:
            # With two more columns, one product gives the whole exponent.
            self.columns = np.empty((self.count, points.shape[1] + 2), dtype).T
            np.multiply(self.points.T, 2, out=self.columns[:-2])
            self.columns[-2], self.columns[-1] = -1, -self.lengths
        else:
            self.columns = transposed(self.points)

    def __call__(self, rows: Matrix, workspace: Workspace | None = None) -> Array:
        """The kernel matrix, in a buffer of the workspace."""
        workspace, name = workspace or Workspace(), self.kernel.name
        out = workspace.array("kernel", (rows.shape[0], self.count), self.dtype)
        if callable(name):
            out[...] = _called(name, rows.astype(self.dtype), self.points)
            return out
        with np.errstate(over="ignore", invalid="ignore"):
            if name == "rbf" and not self.sparse:
                return np.exp(self._gaussian(rows, out, workspace), out=out)
            rows = self.kernel.coordinates(rows, self.dtype)
            if name in ("rbf", "laplacian"):
                exponent = self._sparse_gaussian if name == "rbf" else self._manhattan
                return np.exp(exponent(rows, out), out=out)
            products(rows, self.columns, out)
            return self._of_products(rows, out) if name in ("poly", "sigmoid") else out

    def _gaussian(self, rows: Array, out: Array, workspace: Workspace) -> Array:
        """The exponent of rbf: minus the squared distances."""
        extended = workspace.array("extended", (len(rows), len(self.columns)), self.dtype)
        for band in _bands(extended):
            coordinates = self.kernel.coordinates(rows[band], self.dtype)
            extended[band, :-2], extended[band, -2] = coordinates, squared_lengths(coordinates)
        extended[:, -1] = 1
        np.matmul(extended, self.columns, out=out)
        if (remote := self.lengths > _REMOTE).any():
            from scipy.spatial.distance import cdist

            out[:, remote] = -cdist(extended[:, :-2], self.points[remote], "sqeuclidean")
        return out

    def _sparse_gaussian(self, rows: Matrix, out: Array) -> Array:
        products(2 * rows, self.columns, out)
        out -= squared_lengths(rows)[:, None]
        out -= self.lengths
        return np.minimum(out, 0, out=out)

    def _manhattan(self, rows: Matrix, out: Array) -> Array:
        if self.sparse:
            from dimpipe.arrays.sparse import sparse_manhattan

            sparse_manhattan(rows, self.columns, out)
        else:
            from dimpipe.linalg.kernels.manhattan import manhattan_distances

            manhattan_distances(rows, self.points, out)
        return np.negative(out, out=out)

    def _of_products(self, rows: Matrix, out: Array) -> Array:
        """Turn the inner products in `out` into the poly or sigmoid kernel."""
        kernel = self.kernel
        origin = kernel.origin * kernel.stretch
        base = origin @ origin + kernel.coef0 / kernel.unit
        if not origin.any():
            out += base
            return _power(out, kernel.degree) if kernel.name == "poly" else np.tanh(out, out=out)
        of_rows, of_points = rows @ origin, self.points @ origin
        for band in _bands(out):
            if kernel.name == "poly":
                out[band] = power_difference(of_rows[band], of_points, out[band], kernel.degree)
            else:
                out[band] = tanh_difference(base, of_rows[band], of_points, out[band])
        return out


def default_gamma(name: KernelName, rows: Matrix, seed: int) -> float:
    """A gamma from the scale of these rows. For rbf on standardized data it is near 1 / width."""
    left, right = np.random.default_rng(seed).integers(rows.shape[0], size=(2, _PAIRS))
    chosen = rows[left].astype(FLOAT64)
    if name == "rbf":
        sizes = squared_lengths(chosen - rows[right]) / 2
    elif name == "laplacian":
        sizes = abs(chosen - rows[right]).sum(axis=1)
    else:
        sizes = squared_lengths(chosen)
    return float(1 / np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _bands(values: Array) -> list[slice]:
    """Slices of the rows, short enough for their temporaries to stay in the processor's cache."""
    height = max(2**16 // values.shape[1], 1)
    return [slice(top, top + height) for top in range(0, len(values), height)]


def _power(values: Array, degree: int) -> Array:
    """`values ** degree`, in place, by repeated squaring: `np.power` is many times slower."""
    for band in _bands(values):
        part, base = values[band], values[band].copy()
        for bit in f"{degree:b}"[1:]:
            part *= part
            if bit == "1":
                part *= base
    return values


def _called(function: Callable[..., Any], rows: Array, points: Array) -> Array:
    """The matrix of a user's kernel, which takes two matrices or, as in scikit-learn, two rows."""
    # No two of these lengths are equal, so a function of single rows cannot pass by accident.
    left, right = [length for length in (2, 3, 4) if length != rows.shape[1]][:2]
    try:
        trial = function(points[[0] * left], points[[0] * right])
    except (ValueError, TypeError):
        trial = None
    if np.shape(trial) == (left, right):
        return as_dense(function(rows, points))
    if np.size(function(points[0], points[0])) != 1:
        raise JobError(
            "kernel: the function should take two matrices and return one with a value for each "
            "pair of their rows, or take two rows and return a number."
        )
    return np.array([[function(row, point) for point in points] for row in rows]).reshape(
        len(rows), len(points)
    )


# Kernels of an inner product, for rows far from zero. About an origin o, the kernel's argument is
# s + a + b + e: s belongs to o alone, a to the row, b to the point and e to both. Centring in
# feature space removes whatever depends on only one of the two, so the second difference
# f(s + a + b + e) - f(s + a) - f(s + b) + f(s) serves in place of f. The functions below give it
# to full relative precision, however small it is beside f(s).


def power_difference(a: Array, b: Array, e: Array, degree: int) -> Array:
    """The second difference of f(x) = x ** degree, for s = 1."""
    separable = np.outer(1 + a, 1 + b)
    rest = e - np.outer(a, b)
    of_rows, of_points = _growth(1, a, degree), _growth(1, b, degree)
    return _growth(separable, rest, degree) + np.outer(of_rows, of_points)


def _growth(base: Array | float, step: Array, degree: int) -> Array:
    """`(base + step) ** degree - base ** degree`."""
    total, term, moved = step.copy(), step.copy(), base + step
    for _ in range(degree - 1):
        term *= base
        total *= moved
        total += term
    return total


def tanh_difference(s: float, a: Array, b: Array, e: Array) -> Array:
    """The second difference of tanh, by its addition formula."""
    separable = s + a[:, None] + b
    joint = np.tanh(e) * (1 - np.tanh(separable + e) * np.tanh(separable))
    t, p, q = np.tanh(s), np.tanh(a)[:, None], np.tanh(b)
    above = p * q * ((p + q) * (1 + t**2) + 2 * t * (1 + p * q))
    below = (1 + p * q + t * (p + q)) * (1 + t * p) * (1 + t * q)
    return joint - above / (below * np.cosh(s) ** 2)
