"""Plans for rows that `rows.materialized` will keep in memory or spill to scratch."""

from dataclasses import dataclass

from dimpipe.core.dataset import Dataset
from dimpipe.core.rows import kept_bytes, output_dtype, plan_writing, stays_sparse
from dimpipe.core.session import reserving
from dimpipe.store.memory import MemorySource
from dimpipe.store.source import StandIn
from dimpipe.store.writing import CHUNK_BYTES
from dimpipe.units import format_size

# A stored chunk, its checked copy, and the tile that is cut from them.
_COPIES_IN_A_READ = 3


@dataclass(frozen=True)
class Keeping:
    rows: Dataset
    """A stand-in for the rows, for planning passes over them. It cannot be read."""
    peak: int
    """The projected size of the process while they are computed."""
    where: str


def plan_materialized(data: Dataset) -> Keeping:
    kept = kept_bytes(data)
    with reserving(kept or 0):
        peak = plan_writing(data).peak
    if kept is None and stays_sparse(data):
        return Keeping(data, peak, "read from the input")
    source = _Planned(data, kept)
    place = "on scratch disk" if kept is None else "in memory"
    return Keeping(data.with_values(source), peak, f"{format_size(source.nbytes)} {place}")


class _Planned(StandIn):
    def __init__(self, data: Dataset, kept: int | None) -> None:
        density = data.density if stays_sparse(data) else None
        super().__init__(data.name, data.shape, output_dtype(data), density)
        if kept is None:
            height = CHUNK_BYTES // (self.shape[1] * self.dtype.itemsize)
            self.grain = max(height, 1), self.shape[1]
        else:
            self.resident_bytes, self.read_rate = kept, MemorySource.read_rate

    def tile_bytes(self, rows: int, columns: int) -> int:
        return 0 if self.resident_bytes else _COPIES_IN_A_READ * super().tile_bytes(rows, columns)
