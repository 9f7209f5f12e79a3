"""A region of a chunked array: the chunks under it, and a buffer that they fill quickly."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from dimpipe.arrays.core import Array, DType, Workspace

Region = tuple[slice, ...]

# Copying a chunk into rows goes at a crawl if each row gets fewer bytes than this.
_SHORTEST_RUN = 64


def extent(region: Region) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in region)


def few_long_columns(shape: tuple[int, ...], chunk: tuple[int, ...], dtype: DType) -> bool:
    return chunk[1] < min(shape[1], chunk[0], _SHORTEST_RUN // dtype.itemsize)


def buffer_for(
    region: Region, chunk: tuple[int, ...], dtype: DType, workspace: Workspace, turned: bool = False
) -> Array:
    """Column-major for a matrix whose chunks are `turned` so, or are a few long columns."""
    shape = extent(region)
    if len(shape) == 2 and (turned or few_long_columns(shape, chunk, dtype)):
        return workspace.array("tile", shape[::-1], dtype).T
    return workspace.array("tile", shape, dtype)


def chunks_under(region: Region, chunk: tuple[int, ...]) -> Iterator[Any]:
    """Each chunk's position, and the overlap's place in the chunk and in the region."""
    spans = [_overlaps(part, size) for part, size in zip(region, chunk, strict=True)]
    return (zip(*overlap, strict=True) for overlap in product(*spans))


def _overlaps(part: slice, size: int) -> list[tuple[int, slice, slice]]:
    found = []
    for number in range(part.start // size, -(-part.stop // size)):
        edge = number * size
        start, stop = max(part.start, edge), min(part.stop, edge + size)
        in_part = slice(start - part.start, stop - part.start)
        found.append((number, slice(start - edge, stop - edge), in_part))
    return found
