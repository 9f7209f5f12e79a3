"""Which chunks of a Zarr array exist, since Zarr reads an absent one as the fill value."""

import asyncio
import math
import os
import re
from collections.abc import Iterator
from itertools import compress, islice, product

import numpy as np
from zarr.core.sync import collect_aiterator, sync

from dimpipe.arrays.core import Array, Workspace
from dimpipe.errors import DataError
from dimpipe.storage.paths import Served
from dimpipe.storage.zarr.absence import unexplained_absence
from dimpipe.storage.zarr.chunks import ABSENT, Chunks, Position

_MOST_LISTED_IN_A_PLAN, _MOST_ASKED_IN_A_PLAN = 50_000, 500
_ASKED_AT_ONCE = 32
# The indexes that are read side by side, and the most chunks in them all.
_SHARDS_AT_ONCE, _INDEXED_AT_ONCE = 64, 2**20
# Asking on after so many absent chunks could take days, if the metadata is wrong.
_LONGEST_GAP = 10_000
_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")


def check_chunks(
    chunks: Chunks, *, accept_absent: bool = False, planning: bool = False, labels: bool = False
) -> list[str]:
    """Refuse absences that look like damage, and return notices about the others.

    Whole rows of the fill value are suspect in data, but usual in an array of `labels`.
    """
    served = isinstance(chunks.array.store, Served)
    most = _MOST_ASKED_IN_A_PLAN if served else _MOST_LISTED_IN_A_PLAN
    if planning and math.prod(chunks.grid) > most:
        return []
    present, fill = present_chunks(chunks), chunks.fill_value
    if planning and not present.any():
        return [f"{chunks.name} holds no chunks yet; this plan is from its metadata."]
    if present.all():
        chunks.complete = True
        return []
    if chunks.complete:
        first = np.unravel_index(np.argmin(present), present.shape)
        raise chunks.missing(tuple(map(int, first)))
    # A fill value of NaN (unequal to itself) invents no data: it is handled as a missing value.
    if not accept_absent and fill == fill:
        _refuse_losses(chunks, present, labels)
    return [
        f"{chunks.name}: {present.size - present.sum():,} of {present.size:,} chunks are absent "
        f"and read as the fill value ({fill})."
    ]


def lost_chunks(chunks: Chunks, evidence: str) -> DataError:
    fill = chunks.fill_value if chunks.array.dtype.kind in "biufc" else f'"{chunks.fill_value}"'
    return DataError(
        f"{chunks.name}: {evidence}, as after an interrupted copy. Copy the store again; or, if "
        f'what is absent really holds only the fill value ({fill}), set "accept_absent_rows: true" '
        'under "input", or give it to dimpipe.read.'
    )


def _refuse_losses(chunks: Chunks, present: Array, labels: bool) -> None:
    empty_bands = np.count_nonzero(present.reshape(len(present), -1), axis=1) == 0
    if empty_bands.all() and labels and chunks.array.size == 1:
        return
    if empty_bands.all() or (empty_bands.any() and not labels):
        raise lost_chunks(chunks, f"no chunk is stored for {_describe_rows(chunks, empty_bands)}")
    if (position := unexplained_absence(chunks, present)) is not None:
        raise lost_chunks(
            chunks,
            f"chunk {chunks.key(position)} is absent, though the fill value is rare in the "
            "chunks that exist",
        )


def present_chunks(chunks: Chunks) -> Array:
    """A mask over the grid of chunks, from listing the store."""
    present = np.zeros(chunks.grid, bool)
    workspace, files = Workspace(), _chunk_files(chunks)
    at_once = min(max(_INDEXED_AT_ONCE // math.prod(chunks.per_file), 1), _SHARDS_AT_ONCE)
    while batch := dict(islice(files, at_once)):
        for key, index in chunks.shard_indexes(batch, workspace).items():
            corner = zip(batch[key], chunks.per_file, strict=True)
            held = present[tuple(slice(at, at + count) for at, count in corner)]
            inside = tuple(map(slice, held.shape))
            held[...] = True if index is None else index[..., 0][inside] != ABSENT
    return present


def _chunk_files(chunks: Chunks) -> Iterator[tuple[str, Position]]:
    """The key of each file that holds chunks, and the position of its first."""
    for key in _keys(chunks):
        match = _CHUNK_KEY.fullmatch(key)
        file = [int(part) for part in re.split(r"[./]", match[1])] if match else []
        if len(file) == len(chunks.grid):
            first = tuple(at * count for at, count in zip(file, chunks.per_file, strict=True))
            if chunks.key(first) == key:
                yield key, first


def _keys(chunks: Chunks) -> Iterator[str]:
    if isinstance(chunks.array.store, Served):
        yield from _served_keys(chunks)
        return
    if chunks.folder is None:
        prefix = f"{chunks.array.path}/".lstrip("/")
        for key in collect_aiterator(chunks.array.store.list_prefix(prefix)):
            yield key.removeprefix(prefix)
        return
    for folder, _, files in os.walk(chunks.folder, followlinks=True):
        inside = os.path.relpath(folder, chunks.folder).replace(os.sep, "/")
        for file in files:
            yield file if inside == "." else f"{inside}/{file}"


def _served_keys(chunks: Chunks) -> Iterator[str]:
    """Ask for each file, since a web server need not list them."""

    async def found(keys: list[str]) -> list[bool]:
        return await asyncio.gather(*((chunks.array.store_path / key).exists() for key in keys))

    sizes = zip(chunks.grid, chunks.per_file, strict=True)
    axes = (range(0, count, step) for count, step in sizes)
    keys, lacking = map(chunks.key, product(*axes)), 0
    while batch := list(islice(keys, _ASKED_AT_ONCE)):
        present = list(compress(batch, sync(found(batch))))
        lacking = 0 if present else lacking + len(batch)
        if lacking > _LONGEST_GAP:
            raise DataError(
                f"{chunks.name}: the server lacks {lacking:,} chunks in a row, up to {batch[-1]}. "
                "Check the store, or copy it to a disk or an object store, which can be listed."
            )
        yield from present


def _describe_rows(chunks: Chunks, empty_bands: Array) -> str:
    height, rows = chunks.shape[0], chunks.array.shape[0]
    edges = np.flatnonzero(np.diff(empty_bands, prepend=False, append=False)) * height
    spans = [f"{start:,} to {min(stop, rows) - 1:,}" for start, stop in edges.reshape(-1, 2)]
    rest = f" and {len(spans) - 3:,} more bands" if len(spans) > 3 else ""
    return f"rows {', '.join(spans[:3])}{rest}"
