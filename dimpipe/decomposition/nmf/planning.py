"""What NMF decides before it reads anything, and the memory of its passes."""

from dataclasses import dataclass, replace

import numpy as np

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.nmf.sampling import scaled_rows
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import NUMBA_BYTES, Footprint
from dimpipe.engine.persist import cache_bytes, plan_persist
from dimpipe.engine.rows import stays_sparse
from dimpipe.engine.session import holding, reserving
from dimpipe.linalg.spectrum.planning import SolverPlan, plan_solvers
from dimpipe.linalg.spectrum.problem import Eigenproblem

# A sample needs enough rows to settle which local minimum the components fall into. With too few
# for its columns, they would fit its noise.
_FEWEST_ROWS, _ROWS_PER_COMPONENT, _ROWS_PER_COLUMN = 4096, 256, 5
# A sample saves little unless the data is this many times larger.
_WORTHWHILE = 4
# Arrays of the size of a block's weights: products, their scaled copy, the solution, and two more
# in the working precision.
_WEIGHT_COPIES = 5
# Arrays of the size of the components: the current, previous, trial and best ones with their
# products; and the temporaries of an update.
_HELD_COPIES, _UPDATE_COPIES = 7, 7
# And during a proposal: the whole's iterate, the sample's first, and the tilt.
_PROPOSAL_COPIES = 5


@dataclass(frozen=True)
class NMFChoices:
    n_components: int
    sample_size: int
    """The rows on which each start is fitted first; zero if the data is too small to need that."""
    dtype: DType
    """The narrowest float that holds the data exactly."""
    sampling: Footprint
    svd_solvers: list[SolverPlan]
    """For the SVD from which NNDSVD starts: of the sample, if there is one."""
    iterations: Access
    """How each iteration reads all the rows."""


def plan_nmf(data: Dataset, count: int) -> tuple[NMFChoices, Access, str]:
    """The choices, the access of the whole fit, and where the sample will be kept, if any is."""
    size = max(_FEWEST_ROWS, _ROWS_PER_COMPONENT * count, _ROWS_PER_COLUMN * data.shape[1])
    if data.shape[0] < _WORTHWHILE * size:
        size = 0
    dtype = FLOAT32 if np.can_cast(data.dtype, FLOAT32) else FLOAT64
    sampling = Footprint(cell=16, line=64, summary=64 * size, densifies=not stays_sparse(data))
    with reserving(proposal_bytes(count, data.shape[1]) if size else 0, numba=True):
        peaks = [access(data, sampling).peak]
        first_rows, where = data, ""
        if size:
            sample = plan_persist(scaled_rows(data, np.arange(size), np.ones(size), dtype))
            first_rows, where = sample.rows, sample.where
            peaks.append(sample.peak)
        with holding(data, first_rows):
            solvers = plan_solvers(Eigenproblem(first_rows, False, count, seed=0))
            peaks += [solver.access.peak for solver in solvers]
            peaks.append(access(first_rows, iteration_footprint(first_rows, count)).peak)
            iterations = access(data, iteration_footprint(data, count))
    peaks.append(iterations.peak + cache_bytes(data, iterations.peak))
    choices = NMFChoices(count, size, dtype, sampling, solvers, iterations)
    return choices, replace(iterations, peak=max(peaks)), where


def iteration_footprint(data: Dataset, count: int, precision: DType = FLOAT64) -> Footprint:
    size = 8 * count * (data.shape[1] + count)
    return Footprint(
        cell=precision.itemsize,
        line=8 * _WEIGHT_COPIES * count,
        summary=size,
        held=_HELD_COPIES * size,
        finish=_UPDATE_COPIES * size,
        densifies=data.view.shift is not None,
    )


def proposal_bytes(count: int, width: int) -> int:
    return 8 * _PROPOSAL_COPIES * count * (width + count)


def transform_bytes(data: Dataset, count: int) -> tuple[int, int]:
    """The `row_bytes` and `held_bytes` of the row map that solves for weights."""
    row_bytes = 8 * _WEIGHT_COPIES * count
    if data.sparse and not stays_sparse(data):
        row_bytes += 16 * data.shape[1]
    # The engine counts Numba already for a sparse source.
    numba = NUMBA_BYTES if data.source.density is None else 0
    return row_bytes, 8 * count * data.shape[1] + numba
