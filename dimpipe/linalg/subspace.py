"""A growing orthonormal basis, and a symmetric operator's projection onto it (Rayleigh-Ritz)."""

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.linalg.eigen import Eigenpairs, graded_eigenpairs, leading_eigenpairs, thin_svd

# Below this share of the largest, a symmetric eigensolver keeps too few digits of a value.
_WIDE_SPECTRUM = 1e-8
# If this little of a unit vector lies outside the basis, it is only rounding error.
_NOTHING_LEFT = 1e-8


class Subspace:
    """`blocks` side by side are the basis Q, and `projected` is `Q.T @ operator @ Q`."""

    def __init__(self, size: int, random: np.random.Generator) -> None:
        self.size, self.random = size, random
        self.blocks: list[Array] = []
        self.projected = np.empty((0, 0))

    @property
    def dimension(self) -> int:
        return len(self.projected)

    def new_block(self, width: int, directions: Array | None = None) -> Array:
        """Orthonormal vectors outside the basis: the main `directions`, then random ones."""
        block = np.empty((self.size, 0)) if directions is None else thin_svd(directions)[0]
        if block.shape[1] < width:
            block = np.hstack([block, self._random_vectors(width - block.shape[1])])
        block = block[:, :width]
        while True:
            self._remove_span(block)
            block, lengths, _ = thin_svd(block)
            if lengths[-1] > 0.5:  # little cancelled, so orthogonality is at rounding level
                return block
            lost = lengths < _NOTHING_LEFT
            block[:, lost] = self._random_vectors(int(lost.sum()))

    def extend(self, block: Array, product: Array) -> Array:
        """Add a block, given the operator times it. Returns the part of that outside the basis."""
        self.blocks.append(block)
        column = self._remove_span(product)
        column += self._remove_span(product)
        old, corner = column[: self.dimension], column[self.dimension :]
        self.projected = np.block([[self.projected, old], [old.T, (corner + corner.T) / 2]])
        return product

    def ritz_pairs(self, count: int) -> Eigenpairs:
        """The best eigenpairs inside the basis, with vectors as coefficients of it."""
        pairs = leading_eigenpairs(self.projected, count)
        if pairs.values[-1] < _WIDE_SPECTRUM * pairs.values[0]:
            return graded_eigenpairs(self.projected).leading(count)
        return pairs

    def combine(self, coefficients: Array) -> Array:
        """`Q @ coefficients`"""
        vectors, row = np.zeros((self.size, coefficients.shape[1])), 0
        for block in self.blocks:
            vectors += block @ coefficients[row : row + block.shape[1]]
            row += block.shape[1]
        return vectors

    def restart(self, pairs: Eigenpairs | None = None) -> None:
        """Shrink the basis to these Ritz pairs, or to nothing."""
        self.blocks = [] if pairs is None else [pairs.vectors]
        self.projected = np.diag([] if pairs is None else pairs.values)

    def _remove_span(self, vectors: Array) -> Array:
        """Subtract in place each vector's part in the basis, and return its coefficients."""
        coefficients = [np.empty((0, vectors.shape[1]))]
        for block in self.blocks:
            coefficients.append(block.T @ vectors)
            vectors -= block @ coefficients[-1]
        return np.vstack(coefficients)

    def _random_vectors(self, count: int) -> Array:
        return self.random.standard_normal((self.size, count)) / np.sqrt(self.size)
