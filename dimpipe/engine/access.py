"""Suits a source to a pass: copied to scratch if its chunks are in the way, or kept decoded."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import zarr

from dimpipe.arrays.core import Matrix
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.graph import map_tiles
from dimpipe.engine.memory import Footprint, fits, over_budget, schedule, spare_bytes
from dimpipe.engine.session import current
from dimpipe.engine.tasks import journal_key
from dimpipe.engine.writing import ArraySpec, scratch_output
from dimpipe.errors import BudgetError
from dimpipe.storage.cache import LoadedSource, TileCache
from dimpipe.storage.dask_source import DaskSource
from dimpipe.storage.flat import narrowed
from dimpipe.storage.source import Axis, MemorySource, MetaSource, Source, Tile
from dimpipe.storage.zarr.writing import CHUNK_BYTES, write_region
from dimpipe.units import MB

# A cache leaves some of the spare budget for the steps that follow, and must be worth having.
_CACHE_SHARE, _LEAST_CACHED = 0.6, 0.5
_POOLED_SHARE, _LEAST_POOLED = 0.4, 16 * MB
_UNSTORED = MemorySource, DaskSource, TileCache, LoadedSource


@dataclass(frozen=True)
class Access:
    """How a pass would read a dataset."""

    axis: Axis
    peak: int
    scratch: int = 0
    """Bytes of scratch space, if the source must be copied first."""


def access(data: Dataset, footprint: Footprint, axis: Axis = Axis.ROWS) -> Access:
    """Plan a pass without making it. Raises `BudgetError` if even a copy would not help."""
    data = _with_copy(data, axis)
    try:
        return Access(axis, schedule(data, footprint, axis).peak)
    except BudgetError as direct:
        if data.source.density is not None:
            raise
        try:
            copying = _Copying.of(data, axis)
            after = schedule(replace(data, source=copying.meta()), footprint, axis)
        except BudgetError as copied:
            raise min(direct, copied, key=lambda error: error.needed) from None
        return Access(axis, max(after.peak, copying.peak), data.source.nbytes)


def arranged(data: Dataset, footprint: Footprint, axis: Axis) -> Dataset:
    """The same dataset, on a source that a pass along `axis` can read inside the budget."""
    if fits(data, footprint, axis):
        shared = pooled(data, axis)
        return shared if shared is data or fits(shared, footprint, axis) else data
    if access(data, footprint, axis).scratch:
        data.copies[data.source, axis] = _Copying.of(data, axis).run()
    return _with_copy(data, axis)


def pooled(data: Dataset, axis: Axis) -> Dataset:
    """If one task would have to read the whole source, all threads share it instead."""
    source, available = data.source, capacity()
    spanning = [source.chunk_shape[side] >= source.shape[side] for side in (axis, 1 - axis)]
    stored = source.density is None and not isinstance(source, _UNSTORED)
    if spanning != [True, False] or not stored or available.cluster or available.threads == 1:
        return data
    suitable = _LEAST_POOLED <= source.nbytes <= _POOLED_SHARE * spare_bytes(data)
    if not suitable or narrowed(source, data.first_view.columns) is not source:
        return data
    return replace(data, source=LoadedSource(source, axis))


def cached(data: Dataset, footprint: Footprint, axis: Axis = Axis.ROWS) -> Dataset:
    """For several passes like this one: keeps as much decoded as the budget has left beside it.

    Touching fresh memory is slow, so it pays from about the third pass.
    """
    data = arranged(data, footprint, axis)
    room = cache_bytes(data, schedule(data, footprint, axis).peak)
    return replace(data, source=TileCache(data.source, room)) if room else data


def cache_bytes(data: Dataset, peak: int) -> int:
    """What `cached` adds to a pass with this peak."""
    source = data.source
    if isinstance(source, _UNSTORED) or capacity().cluster:
        return 0
    whole = source.nbytes + 8 * source.shape[0]
    room = min(int(_CACHE_SHARE * (current().memory - peak)), whole)
    return room if room >= _LEAST_CACHED * whole else 0


def _with_copy(data: Dataset, axis: Axis) -> Dataset:
    return replace(data, source=data.copies.get((data.source, axis), data.source))


@dataclass(frozen=True)
class _Copying:
    """One read of the source, in tiles of whole chunks, each cut into slices across `axis`."""

    source: Source
    tile: tuple[int, int]
    chunks: tuple[int, int]
    threads: int
    peak: int

    @classmethod
    def of(cls, data: Dataset, axis: Axis) -> "_Copying":
        source, spare = data.source, spare_bytes(data)
        shape, other = source.shape, 1 - axis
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
        # A band of the copy should be about a block, and no chunk may straddle two tiles.
        band = max(1, min(2 * CHUNK_BYTES // (shape[other] * source.dtype.itemsize), tile[axis]))
        if tile[axis] < shape[axis]:
            band = next(length for length in range(band, 0, -1) if tile[axis] % length == 0)
        chunks = [band if side == axis else tile[side] for side in Axis]
        peak = standing + threads * cost(*tile)
        return cls(source, (tile[0], tile[1]), (chunks[0], chunks[1]), threads, peak)

    def meta(self) -> Source:
        source = self.source
        return MetaSource(source.name, source.shape, source.dtype, chunks=self.chunks)

    def run(self) -> Source:
        source, (height, width) = self.source, self.tile
        spec = ArraySpec(source.shape, source.dtype, self.chunks)
        copy = scratch_output(spec, journal_key(source, self.tile, self.chunks), source.name)
        tiles = [
            Tile(_span(top, height, source.shape[0]), _span(left, width, source.shape[1]))
            for top in range(0, source.shape[0], height)
            for left in range(0, source.shape[1], width)
        ]
        tiles = [tile for tile in tiles if not copy.holds(tile)]
        map_tiles(
            source, tiles, partial(_write_tile, copy.array), self.threads, "copying to scratch"
        )
        copy.confirm()
        return copy.source


def _span(start: int, length: int, size: int) -> slice:
    return slice(start, min(start + length, size))


def _write_tile(array: zarr.Array[Any], tile: Tile, values: Matrix) -> None:
    write_region(array, (tile.rows, tile.columns), values)
