"""Plans how a pass reads a dataset, and rechunks a source whose chunks lie across the pass."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import zarr

from dimpipe.arrays.core import Matrix
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.graph import map_tiles
from dimpipe.engine.memory import (
    LEAST_CACHED_BYTES,
    Footprint,
    fits,
    over_budget,
    persist_room,
    schedule,
    spare_bytes,
)
from dimpipe.engine.session import current
from dimpipe.engine.tasks import journal_key
from dimpipe.engine.writing import ArraySpec, scratch_output
from dimpipe.errors import BudgetError
from dimpipe.storage.cache import LoadedSource, TileCache
from dimpipe.storage.calls import Calls, in_place_of, narrow_form
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.flat import narrowed
from dimpipe.storage.source import Axis, MetaSource, Source, Tile
from dimpipe.storage.zarr.writing import CHUNK_BYTES, write_region

# Each source's rechunked copies, which last as long as it does.
_SCRATCH_COPIES: WeakKeyDictionary[Source, dict[Axis, Source]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Access:
    """How a pass would read a dataset."""

    axis: Axis
    peak: int
    """The projected resident size of the process."""
    scratch: int = 0
    """Bytes of scratch space, if the source must be copied first."""


def highest(ways: Iterable[Access]) -> Access:
    """Of several passes, the one with the highest peak; with the scratch space that any needs."""
    ways = list(ways)
    return replace(max(ways, key=lambda way: way.peak), scratch=max(way.scratch for way in ways))


def access(data: Dataset, footprint: Footprint, axis: Axis = Axis.ROWS) -> Access:
    """Plan a pass without making it. Raises `BudgetError` if even a copy would not help."""
    data = with_scratch_copy(data, axis)
    try:
        return Access(axis, schedule(data, footprint, axis).peak)
    except BudgetError as direct:
        if data.source.density is not None:
            raise
        try:
            rechunking = _Rechunking.of(data, axis)
            meta = in_place_of(data.source, rechunking.meta())
            after = schedule(replace(data, source=meta), footprint, axis)
        except BudgetError as copied:
            raise min(direct, copied, key=lambda error: error.needed) from None
        return Access(axis, max(after.peak, rechunking.peak), rechunking.source.nbytes)


def rechunked(data: Dataset, footprint: Footprint, axis: Axis) -> Dataset:
    """The same dataset, on a source that a pass along `axis` can read inside the budget."""
    if fits(data, footprint, axis):
        loaded = rechunked_in_memory(data, axis)
        return loaded if loaded is data or fits(loaded, footprint, axis) else data
    if access(data, footprint, axis).scratch:
        copy = in_place_of(data.source, _Rechunking.of(data, axis).run())
        _SCRATCH_COPIES.setdefault(data.source, {})[axis] = copy
    return with_scratch_copy(data, axis)


def rechunked_in_memory(data: Dataset, axis: Axis) -> Dataset:
    """If the chunks would leave one task to read the whole source, load it for all threads."""
    source = narrow_form(data.source)
    one_task = source.spans(axis) and not source.spans(axis.other)
    if not one_task or source.density is not None or capacity().threads == 1:
        return data
    if not is_worth_caching(data.source) or source.nbytes > persist_room(data):
        return data
    if narrowed(source, data.first_view.columns) is not source:  # most chunks are never read
        return data
    return replace(data, source=in_place_of(data.source, LoadedSource(source, axis)))


def is_worth_caching(source: Source) -> bool:
    """Whether it is stored, not tiny, and read by this process, which would hold the cache."""
    if isinstance(source, Calls):
        return source.direct is None and is_worth_caching(source.inner)
    stored = not (source.in_memory or isinstance(source, DaskSource | TileCache))
    return stored and source.nbytes >= LEAST_CACHED_BYTES and not capacity().cluster


def with_scratch_copy(data: Dataset, axis: Axis) -> Dataset:
    """The same dataset, on the copy that an earlier pass along `axis` made, if one did."""
    copy = _SCRATCH_COPIES.get(data.source, {}).get(axis)
    return data if copy is None else replace(data, source=copy)


@dataclass(frozen=True)
class _Rechunking:
    """A copy to scratch: one read of the source in tiles, each written as several new chunks."""

    source: Source
    tile: tuple[int, int]
    chunks: tuple[int, int]
    threads: int
    peak: int

    @classmethod
    def of(cls, data: Dataset, axis: Axis) -> "_Rechunking":
        source, spare = narrow_form(data.source), spare_bytes(data)
        shape, other = source.shape, axis.other
        tile = [min(chunk, size) for chunk, size in zip(source.chunk_shape, shape, strict=True)]

        def cost(rows: int, columns: int) -> int:
            # Zarr copies what it writes: once to cut out a chunk and once to encode it.
            return source.tile_bytes(rows, columns) + 2 * rows * columns * source.dtype.itemsize

        standing = current().memory - spare
        if cost(*tile) > spare:
            work = f"{source.name}: reading one chunk of {tile[0]:,} x {tile[1]:,}"
            raise over_budget(work, standing + 2 * cost(*tile), "store it in smaller chunks")
        threads = max(1, min(capacity().threads, spare // (2 * cost(*tile))))
        while tile[other] < shape[other] and 4 * threads * cost(*tile) <= spare:
            tile[other] *= 2
        tile = [min(length, size) for length, size in zip(tile, shape, strict=True)]
        # A band of new chunks should be about a block, and no chunk may straddle two tiles.
        line = shape[other] * data.source.dtype.itemsize
        band = max(1, min(2 * CHUNK_BYTES // line, tile[axis]))
        if tile[axis] < shape[axis]:
            band = next(length for length in range(band, 0, -1) if tile[axis] % length == 0)
        chunks = (band, tile[1]) if axis is Axis.ROWS else (tile[0], band)
        return cls(source, (tile[0], tile[1]), chunks, threads, standing + threads * cost(*tile))

    def meta(self) -> Source:
        source = self.source
        meta = MetaSource(source.name, source.shape, source.dtype, chunks=self.chunks)
        meta.reader_bytes = source.reader_bytes
        return meta

    def run(self) -> Source:
        source = self.source
        spec = ArraySpec(source.shape, source.dtype, self.chunks)
        copy = scratch_output(spec, journal_key(source, self.tile, self.chunks), source.name)
        tiles = [Tile(*spans) for spans in product(*map(_spans, source.shape, self.tile))]
        unwritten = [tile for tile in tiles if not copy.holds(tile)]
        write = partial(_write_tile, copy.array)
        map_tiles(source, unwritten, write, self.threads, "copying to scratch")
        copy.confirm()
        copy.source.reader_bytes = source.reader_bytes
        return copy.source


def _spans(size: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, size)) for start in range(0, size, length)]


def _write_tile(array: zarr.Array[Any], tile: Tile, values: Matrix) -> None:
    write_region(array, (tile.rows, tile.columns), values)
