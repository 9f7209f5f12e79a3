"""From data to the best of several descents, each rehearsed on a sample if the data is large."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, Array, DType
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.nmf.descent import Descent, descend, nndsvd, random_start
from dimpipe.decomposition.nmf.objective import Objective, Penalty, footprint
from dimpipe.decomposition.nmf.sampling import sample_size, scaled_rows, survey, survey_footprint
from dimpipe.engine.access import Access, access
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.persist import cache_bytes, persist, persist_source, plan_persist
from dimpipe.engine.session import Session, reserving
from dimpipe.linalg.spectrum.planning import attempts
from dimpipe.linalg.spectrum.problem import Problem
from dimpipe.linalg.spectrum.solve import leading_spectrum

# The error is a difference from the data's sum of squares. float32 products resolve changes of
# about 1e-9 of that sum, given enough of them for their roundings to cancel.
_FLOAT32_RESOLUTION, _FLOAT32_PRODUCTS = 1e-7, 1e8


@dataclass(frozen=True, eq=False)
class Factorizing:
    data: Dataset
    count: int
    on_weights: Penalty
    on_components: Penalty
    starts: int
    tol: float
    max_iter: int
    seed: int

    def plan(self) -> tuple[Access, str]:
        """How the data would be read, and where a sample would be."""
        data, size = self.data, sample_size(self.data, self.count)
        rows, peaks, where = data, [], ""
        with _reserving_numba(data):
            peaks.append(access(data, survey_footprint(data, size)).peak)
            if size:
                drawn = scaled_rows(data, np.arange(size), np.ones(size), self._sample_dtype())
                keeping = plan_persist(drawn)
                rows, where = keeping.rows, f"{size:,} rows ({keeping.where})"
                peaks.append(keeping.peak)
            with reserving(data.held_bytes if size else 0):
                peaks += [way.access.peak for way in attempts(self._svd(rows), "auto")]
                peaks.append(access(rows, footprint(rows, self.count)).peak)
            with reserving(rows.held_bytes if size else 0):
                reading = access(data, footprint(data, self.count))
        peak = max(reading.peak + cache_bytes(data, reading.peak), *peaks)
        return replace(reading, peak=peak), where

    def solve(self) -> tuple[Descent, float]:
        """The best descent, and the data's sum of squares."""
        with _reserving_numba(self.data):
            whole, sample = self._objectives()
            first = sample or whole
            with reserving(self.data.held_bytes if sample else 0):
                spectrum = leading_spectrum(self._svd(first.data), "auto")
                start = nndsvd(first.data, spectrum)
            precision = self._precision(first.squares, np.sum(spectrum.singular_values**2))
            del spectrum
            sample = sample and replace(sample, precision=precision)
            with reserving(sample.data.held_bytes if sample else 0):
                reading = access(self.data, footprint(self.data, self.count))
                rows = persist_source(self.data, reading)
            whole = replace(whole, data=rows, precision=precision)

            best = self._descend(whole, sample, start)
            for number in range(1, self.starts):
                start = random_start(start.shape, whole.squares, [self.seed, number])
                best = min(best, self._descend(whole, sample, start), key=_final_objective)
        return best, whole.squares

    def _objectives(self) -> tuple[Objective, Objective | None]:
        """On all the rows, and on a sample of them."""
        size = sample_size(self.data, self.count)
        found = survey(self.data, size, self.seed)
        whole = Objective(self.data, found.squares, self.on_weights, self.on_components)
        if not size:
            return whole, None
        in_range = squares_suit_float32(np.array([found.squares]))
        drawn, squares = found.sample(self.data, self._sample_dtype() if in_range else FLOAT64)
        # Scaling a row up scales its error as the square, but its L1 penalty only in proportion.
        l1 = self.on_weights.l1 * np.sqrt(self.data.shape[0] / size)
        return whole, Objective(
            persist(drawn, label="drawing a sample"),
            squares,
            replace(self.on_weights, l1=l1),
            self.on_components,
            label="factorizing a sample",
        )

    # Woken for the small algebra between passes, BLAS's threads would spin through the next pass.
    @blas_threads(1)
    def _descend(self, whole: Objective, sample: Objective | None, start: Array) -> Descent:
        if sample:
            with reserving(whole.data.held_bytes):
                start = descend(sample, start, self.tol, self.max_iter).fit.components
        with reserving(sample.data.held_bytes if sample else 0):
            return descend(whole, start, self.tol, self.max_iter)

    def _svd(self, rows: Dataset) -> Problem:
        return Problem(rows, False, self.count, self.seed)

    def _sample_dtype(self) -> DType:
        return FLOAT32 if np.can_cast(self.data.dtype, FLOAT32) else FLOAT64

    def _precision(self, squares: float, explained_by_svd: float) -> DType:
        """float32 where even the SVD's error, which is lower, would be measured finely enough."""
        rows, columns = self.data.shape
        resolved = self.tol * (squares - explained_by_svd) > _FLOAT32_RESOLUTION * squares
        worthwhile = rows * columns * self.count >= _FLOAT32_PRODUCTS
        in_range = squares_suit_float32(np.array([squares]))
        return self._sample_dtype() if resolved and worthwhile and in_range else FLOAT64


def numba_bytes(data: Dataset) -> int:
    """What the solver's compiled loops add; the budget has counted it already for sparse data."""
    return 0 if data.source.density is not None else NUMBA_BYTES


def _reserving_numba(data: Dataset) -> AbstractContextManager[Session]:
    return reserving(numba_bytes(data))


def _final_objective(descent: Descent) -> float:
    return descent.fit.objective
