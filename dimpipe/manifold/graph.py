"""The rows that an embedding is fitted on, with their neighbours, and those that are left out."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from dimpipe.arrays.core import Array, Matrix
from dimpipe.manifold.clumps import FEWEST_CLUMPS, clump_radius, thinned
from dimpipe.manifold.connectivity import near_repeats, repeats
from dimpipe.neighbors.approximate import ApproximateIndex, quickest_index
from dimpipe.neighbors.search import kneighbors
from dimpipe.stats.sampling import draw_rows


@dataclass(frozen=True, eq=False)
class Part:
    """Some of the drawn rows, and where they stand among them."""

    rows: Matrix
    positions: Array


class Graph:
    """Starts from the drawn rows, and shrinks. A row that leaves it is placed after the fit."""

    def __init__(self, rows: Matrix, linked: int) -> None:
        self.points, self.linked = rows, linked
        # Among the drawn rows: where each point stands, and which row each repeats.
        self.positions, self.originals = np.arange(rows.shape[0]), np.arange(rows.shape[0])
        self.merged: list[Part] = []
        self.remote: list[Part] = []
        self.recall: float | None

    def drop_repeats(self, fewest: int) -> int:
        """Gives the number of distinct rows, and stops early if they are too few."""
        firsts = repeats(self.points)
        while len(kept := np.unique(firsts)) >= fewest:
            self.originals = self.positions[firsts][np.searchsorted(self.positions, self.originals)]
            self._keep(kept)
            firsts = near_repeats(self.points, self.neighbours)
            if np.array_equal(firsts, np.arange(len(kept))):
                break
        return len(kept)

    def merge_clumps(self, fewest: int) -> None:
        """Keeps one row of each. A clump larger than a neighbourhood takes several rounds."""
        radius = self.clump_radius
        while radius:
            stays = thinned(self.neighbours, radius)
            if stays.all() or stays.sum() < max(fewest, FEWEST_CLUMPS):
                return
            self.merged.append(self._remove(~stays))
            radius = max(radius, self.clump_radius)

    def leave_out(self, remote: Array) -> None:
        self.remote.append(self._remove(remote))

    def sample(self, count: int, seed: int) -> Part:
        """Of the points and the remote rows."""
        parts = [Part(self.points, self.positions), *self.remote]
        positions = np.concatenate([part.positions for part in parts])
        positions = positions[draw_rows(len(positions), count, seed)]
        rows = [part.rows[np.flatnonzero(np.isin(part.positions, positions))] for part in parts]
        dense = isinstance(self.points, np.ndarray)
        return Part(np.vstack(rows) if dense else scipy.sparse.vstack(rows, "csr"), positions)

    def _remove(self, leaving: Array) -> Part:
        part = Part(self.points[np.flatnonzero(leaving)], self.positions[leaving])
        self._keep(np.flatnonzero(~leaving))
        return part

    def _keep(self, kept: Array) -> None:
        if len(kept) < len(self.positions):
            self.points, self.positions = self.points[kept], self.positions[kept]
        count = min(self.linked, len(kept) - 1)
        index = quickest_index(self.points, count)
        self.neighbours = kneighbors(index, count)
        self.recall = None
        if isinstance(index, ApproximateIndex):
            self.recall, index = index.recall, index.exact
        self.clump_radius = clump_radius(index, self.neighbours)
