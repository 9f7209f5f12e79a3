"""Moments of the same columns in several sets of rows, and of unions of those sets."""

from dataclasses import dataclass

import numpy as np

from dimpipe.arrays.core import Array

# A spread below this share of the mean is the mean's own rounding.
_ROUNDING = 64 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Stack:
    """The sets lie along the first axis."""

    counts: Array
    means: Array
    scatter: Array
    """Centred: a matrix for each set, or only its diagonal. If there are fewer than sets, each is
    the sum over a run of them, such as the classes of a fold.
    """

    @property
    def squares(self) -> Array:
        whole = self.scatter.ndim > self.means.ndim
        return np.einsum("...ii->...i", self.scatter) if whole else self.scatter

    @property
    def varies(self) -> Array:
        return self.squares > self.counts[..., None] * (_ROUNDING * self.means) ** 2

    def pooled(self, members: Array) -> "Stack":
        """The moments of unions of the sets. `members` is a mask of unions x sets."""
        unions = self.pooled_by_class(members)
        return Stack(unions.counts[:, 0], unions.means[:, 0], unions.scatter[:, 0])

    def pooled_by_class(self, members: Array) -> "Stack":
        """Unions x classes, where the sets are the classes of each part that `members` counts."""
        unions, parts = members.shape
        weights = members[:, None] * self.counts.reshape(parts, -1).T
        counts, classes = weights.sum(axis=2), weights.shape[1]
        means = self.means.reshape(parts, classes, -1).swapaxes(0, 1)
        # Measuring from one of the means keeps a constant column exactly constant.
        origins = means[np.arange(classes), weights.argmax(axis=2)]
        gaps = means - origins[:, :, None]
        offsets = (weights / np.maximum(counts, 1)[..., None])[:, :, None] @ gaps
        gaps -= offsets
        gaps *= np.sqrt(weights)[..., None]
        sums = min(parts, len(self.scatter))
        scatter = members[:, :: parts // sums].astype(float) @ self.scatter.reshape(sums, -1)
        scatter = scatter.reshape(unions, -1, *self.scatter.shape[1:])
        add_scatter(scatter, gaps.reshape(*scatter.shape[:2], -1, gaps.shape[-1]))
        return Stack(counts, origins + offsets[:, :, 0], scatter)


def add_scatter(scatter: Array, rows: Array) -> None:
    """Add each `rows.T @ rows`, or its diagonal, whichever `scatter` holds."""
    if scatter.ndim < rows.ndim:
        scatter += np.einsum("...ij,...ij->...j", rows, rows)
    elif rows.shape[-2] == 1:  # for which `@` does without BLAS
        scatter += rows.mT * rows
    else:
        scatter += rows.mT @ rows


def square_root_rows(scatter: Array) -> Array:
    """Rows, as few as its rank, whose products are this matrix: a pivoted Cholesky factor."""
    from scipy.linalg.lapack import dpstrf

    sizes = np.sqrt(np.maximum(scatter.diagonal(), 0))
    units = np.where(sizes > 0, sizes, 1)
    factor, order, rank, _ = dpstrf((scatter / units / units[:, None]).T, overwrite_a=True)
    return np.triu(factor[:rank])[:, np.argsort(order)] * sizes
