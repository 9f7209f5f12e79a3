"""Plans for rows that `rows.persist` will keep in memory or spill to scratch."""

from dataclasses import dataclass

from dimpipe.data.dataset import Dataset
from dimpipe.engine.rows import kept_bytes, output_dtype, plan_writing, stays_sparse
from dimpipe.engine.session import reserving
from dimpipe.storage.source import MemorySource, MetaSource
from dimpipe.storage.zarr.writing import CHUNK_BYTES
from dimpipe.units import format_size


@dataclass(frozen=True)
class PersistPlan:
    rows: Dataset
    """A stand-in for the rows, for planning passes over them. It cannot be read."""
    peak: int
    """The projected size of the process while they are computed."""
    where: str


def plan_persist(data: Dataset) -> PersistPlan:
    kept = kept_bytes(data)
    with reserving(kept or 0):
        peak = plan_writing(data).peak
    if kept is None and stays_sparse(data):
        return PersistPlan(data, peak, "read from the input")
    source = _planned(data, kept)
    place = "on scratch disk" if kept is None else "in memory"
    return PersistPlan(data.with_values(source), peak, f"{format_size(source.nbytes)} {place}")


def _planned(data: Dataset, kept: int | None) -> MetaSource:
    dtype, width = output_dtype(data), data.shape[1]
    if kept is None:
        chunks = max(CHUNK_BYTES // (width * dtype.itemsize), 1), width
        return MetaSource(data.name, data.shape, dtype, chunks=chunks)
    source = MetaSource(data.name, data.shape, dtype, data.density if stays_sparse(data) else None)
    source.resident_bytes, source.read_rate = kept, MemorySource.read_rate
    return source
