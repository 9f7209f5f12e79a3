"""Keeps values at hand for the passes to come, so that they are computed or decoded only once.

One rule says where. Values go in memory if they fit in `memory.persist_room`. If they do not,
those that are costly to make again go to scratch, and the others are read again.

- `persist` keeps a dataset's rows, with all its edits applied. That takes a pass.
- `persist_source` keeps only the stored values, as the first pass reads them. The edits stay
  pending, so datasets that differ in them can share it.
- `persist_decompressed` is for a reader, which does not know yet what memory the steps will need.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, is_worth_caching, with_scratch_copy
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import LEAST_CACHED_BYTES, persist_room
from dimpipe.engine.rows import (
    collect,
    output_bytes,
    output_dtype,
    plan_writing,
    spill,
    stays_sparse,
)
from dimpipe.engine.session import current, reserving
from dimpipe.errors import BudgetError
from dimpipe.storage.cache import LoadedSource, ScratchCache, TileCache
from dimpipe.storage.calls import Calls, in_place_of, narrow_form
from dimpipe.storage.source import MemorySource, MetaSource, Source
from dimpipe.storage.stored import INFLATING_RATE, Stored
from dimpipe.storage.zarr.writing import CHUNK_BYTES
from dimpipe.units import format_size


def persist(data: Dataset, *, label: str) -> Dataset:
    """The same rows, computed once: in memory if they fit, or else in scratch."""
    if size := persisted_bytes(data):
        with reserving(size):
            values = collect(data, label=label)
    elif _is_stored_csr(data):
        return data
    else:
        values = spill(data, label)
    return replace(data.with_values(values, data.columns), moments=data.moments)


def _is_stored_csr(data: Dataset) -> bool:
    """Whether the rows are a sparse source's own, which a copy in scratch would give no sooner."""
    return stays_sparse(data) and not data.stages and data.view.columns is None


def is_worth_persisting(data: Dataset) -> bool:
    """Whether many passes gain by `persist`: the rows are computed, or are stored and few."""
    if data.stages:
        return True
    if isinstance(data.source, Calls):  # they would be kept as floats
        return False
    return not data.source.in_memory and output_bytes(data) <= persist_room(data)


def persisted_bytes(data: Dataset) -> int:
    """The memory in which `persist` would keep these rows, or 0 if it would not."""
    if capacity().cluster:  # workers read scratch faster than they can be sent rows
        return 0
    size = output_bytes(data)
    if size > persist_room(data):
        return 0
    with suppress(BudgetError), reserving(size):
        plan_writing(data)  # a pass must still fit beside them
        return size
    return 0


@dataclass(frozen=True)
class PersistPlan:
    """What `persist` would do."""

    rows: Dataset
    """The meta of the persisted rows, for planning passes over them."""
    peak: int
    """The projected size of the process while they are computed."""
    where: str


def plan_persist(data: Dataset) -> PersistPlan:
    size, dtype, width = persisted_bytes(data), output_dtype(data), data.shape[1]
    with reserving(size):
        peak = plan_writing(data).peak
    density = data.density if stays_sparse(data) else None
    if size:
        source, where = MetaSource(data.name, data.shape, dtype, density), "in memory"
        source.resident_bytes, source.read_rate = size, MemorySource.read_rate
        source.in_memory = True
    elif _is_stored_csr(data):
        return PersistPlan(data, peak, "read from the input")
    elif density is not None:
        source, where = MetaSource(data.name, data.shape, dtype, density), "on scratch disk"
    else:
        chunks = max(CHUNK_BYTES // (width * dtype.itemsize), 1), width
        source, where = MetaSource(data.name, data.shape, dtype, chunks=chunks), "on scratch disk"
    return PersistPlan(data.with_values(source), peak, f"{format_size(source.nbytes)} {where}")


def persist_source(data: Dataset, passes: Access) -> Dataset:
    """The same dataset, on a source that stays decoded, as far as it fits beside these passes.

    Fresh memory is slow to touch, so this pays from about the third pass.
    """
    data = with_scratch_copy(data, passes.axis)
    source, size = narrow_form(data.source), cache_bytes(data, passes.peak)
    if passes.scratch or not size:
        return data
    if source.density is None and size >= source.nbytes:
        return replace(data, source=in_place_of(data.source, LoadedSource(source, passes.axis)))
    return replace(data, source=in_place_of(data.source, TileCache(source, size)))


def uncached(data: Dataset, given: Source, peak: int | None = None) -> Dataset:
    """A step's output, without any cache that its fit put on the source that it was `given`.

    The cache stays if it fits beside passes that were planned with this `peak`.
    """
    if data.source is given or not isinstance(narrow_form(data.source), LoadedSource | TileCache):
        return data
    size = data.source.resident_bytes - given.resident_bytes
    fits = peak is not None and peak + size <= current().memory
    return data if fits or data.source.shape != given.shape else replace(data, source=given)


def cache_bytes(data: Dataset, peak: int) -> int:
    """What `persist_source` adds to passes with this peak: the whole source, half or more, or 0."""
    if not is_worth_caching(data.source):
        return 0
    whole = narrow_form(data.source).nbytes + 8 * data.source.shape[0]  # and CSR's row pointers
    size = min(persist_room(data, peak), whole)
    return size if 2 * size >= whole else 0


def persist_decompressed(values: Stored, files: int = 1) -> Stored:
    """The same array, kept in scratch as it is read if it is slow to decompress.

    That pays only while the system's file cache can hold it, and all `files` like it.
    """
    slow = values.read_rate <= INFLATING_RATE
    if slow and LEAST_CACHED_BYTES <= values.nbytes * files <= current().memory:
        with suppress(OSError):  # there is no scratch space
            return ScratchCache(values, current().scratch)
    return values
