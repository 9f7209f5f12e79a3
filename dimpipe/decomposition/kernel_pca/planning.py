"""What kernel PCA decides before it reads anything, and the memory of its passes."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from dimpipe.arrays.core import FLOAT32, FLOAT64, DType
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.memory import Footprint, over_budget
from dimpipe.errors import BudgetError
from dimpipe.stats.landmarks import (
    Placement,
    landmark_footprint,
    point_bytes,
    row_bytes,
    suits_sparse_points,
)
from dimpipe.units import counted


@dataclass(frozen=True)
class Arithmetic:
    """How the pass over the kernel between rows and landmarks computes its scatter matrix."""

    precision: DType
    whitens_blocks: bool = False


IN_FLOAT32 = Arithmetic(FLOAT32)
IN_FLOAT64 = Arithmetic(FLOAT64)
WHITENING_BLOCKS = Arithmetic(FLOAT64, whitens_blocks=True)


@dataclass(frozen=True)
class KernelPCAChoices:
    n_landmarks: int
    sparse: bool
    """Whether the landmarks are CSR."""
    landmark_bytes: int
    footprints: dict[Arithmetic, Footprint]
    """One for each arithmetic, since only the landmarks' values can tell which is needed."""


def plan_kernel_pca(
    data: Dataset, kernel: Any, count: int, placement: Placement
) -> tuple[KernelPCAChoices, Access]:
    """The choices for `count` landmarks and their access; or a refusal that says how many fit."""

    def refused(fewer: int) -> bool:
        try:
            _plan(data, kernel, fewer, placement)
        except BudgetError:
            return True
        return False

    try:
        return _plan(data, kernel, count, placement)
    except BudgetError as refusal:
        most = bisect_left(range(1, count), True, key=refused)
        remedy = f'"n_landmarks: {most}", the most that fit' if most else ""
        work = f"{data.name}: kernel_pca with {counted(count, 'landmark')}"
        raise over_budget(work, refusal.needed, remedy) from None


def _plan(
    data: Dataset, kernel: Any, count: int, placement: Placement
) -> tuple[KernelPCAChoices, Access]:
    sparse = suits_sparse_points(data) and not callable(kernel)
    landmarks, square = point_bytes(data, count, placement, sparse), 8 * count**2
    # For each row: its kernel values, which a sparse product forms beside the block, and its
    # shifted and extended copies. A function returns a matrix of its own, and may make others.
    numbers = (4 * count if sparse else count) + 2 * (row_bytes(data, sparse) // 8)
    if callable(kernel):
        numbers *= 3
    footprints = {}
    for arithmetic in (IN_FLOAT32, IN_FLOAT64, WHITENING_BLOCKS):
        itemsize = arithmetic.precision.itemsize
        footprints[arithmetic] = Footprint(
            cell=itemsize,
            line=itemsize * (numbers + count if arithmetic.whitens_blocks else numbers),
            summary=square,
            held=2 * square + 5 * landmarks,
            finish=6 * square + 3 * landmarks,
            densifies=not sparse,
            numba=kernel == "laplacian",
        )
    passes = landmark_footprint(data, count, placement, sparse), footprints[WHITENING_BLOCKS]
    return KernelPCAChoices(count, sparse, landmarks, footprints), _costliest(data, passes)


def _costliest(data: Dataset, passes: tuple[Footprint, ...]) -> Access:
    """The access that covers all these passes; or the refusal that asks for the most."""
    accesses, refusals = [], []
    for footprint in passes:
        try:
            accesses.append(access(data, footprint))
        except BudgetError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.needed)
    highest = max(accesses, key=lambda one: one.peak)
    return replace(highest, scratch=max(one.scratch for one in accesses))
