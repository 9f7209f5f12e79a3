"""Zarr arrays that passes write. A resumed run keeps the chunks that the same work has written."""

import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import zarr

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.engine.executor import capacity
from dimpipe.engine.journal import Journal
from dimpipe.engine.session import current
from dimpipe.engine.tasks import Tasks, run_tasks
from dimpipe.errors import DataError
from dimpipe.storage.paths import AnyPath, is_remote, remove, zarr_store
from dimpipe.storage.scratch import scratch_folder
from dimpipe.storage.source import Source, Tile
from dimpipe.storage.zarr.chunks import Chunks
from dimpipe.storage.zarr.missing_chunks import check_chunks, present_chunks
from dimpipe.storage.zarr.source import ZarrSource
from dimpipe.storage.zarr.staged import WRITTEN_BY
from dimpipe.storage.zarr.writing import create_array

KEPT_SCRATCH = "kept-"
"""The prefix of the scratch folders that a resumed run can use."""

_CHUNKS_PER_CHECK = 64


@dataclass(frozen=True)
class ArraySpec:
    """The arguments for creating an array."""

    shape: tuple[int, ...]
    dtype: DType
    chunks: tuple[int, ...]
    dimensions: tuple[str, ...] = ("row", "column")
    compress: bool = False


@dataclass(frozen=True)
class OutputArray:
    """An array that a pass is to fill."""

    chunks: Chunks
    written: Array
    """For each chunk, whether it is there already."""

    @property
    def array(self) -> zarr.Array[Any]:
        return self.chunks.array

    @cached_property
    def source(self) -> ZarrSource:
        return ZarrSource(self.array, self.chunks.name)

    def holds(self, tile: Tile) -> bool:
        """Whether every chunk under this tile is written."""
        spans = zip((tile.rows, tile.columns), self.array.chunks, strict=True)
        under = tuple(slice(part.start // size, -(-part.stop // size)) for part, size in spans)
        return bool(self.written[under].all())

    def confirm(self) -> None:
        """Check that every chunk is there. It is not, if a worker wrote to a disk of its own."""
        check_chunks(self.chunks)


def open_output(
    group: zarr.Group, name: str, spec: ArraySpec, key: str | None, title: str
) -> OutputArray:
    """A new array, or the one that an earlier run began for the work with this journal key."""
    earlier = group.get(name) if key else None
    if isinstance(earlier, zarr.Array) and earlier.attrs.get(WRITTEN_BY) == key:
        chunks = Chunks(earlier.with_config({"write_empty_chunks": True}), title)
        return OutputArray(chunks, _sound_chunks(chunks))
    array = create_array(
        group,
        name,
        spec.shape,
        spec.dtype,
        spec.chunks,
        spec.dimensions,
        compress=spec.compress,
        attributes={WRITTEN_BY: key} if key else {},
    )
    chunks = Chunks(array, title)
    return OutputArray(chunks, np.zeros(chunks.grid, bool))


def scratch_output(spec: ArraySpec, key: str | None, title: str) -> OutputArray:
    """A temporary array, removed when nothing refers to its source any more."""
    group, folder = scratch_group(key)
    output = open_output(group, "X", spec, key, title)
    discard_with(output.source, folder)
    return output


def scratch_group(key: str | None) -> tuple[zarr.Group, AnyPath]:
    """A group in scratch and its folder, which a resumed run finds again by the journal key."""
    session = current()
    parent = session.remote_scratch or session.scratch
    folder = parent / f"{KEPT_SCRATCH}{key}" if key and parent else scratch_folder(parent)
    return zarr.open_group(zarr_store(folder), mode="a"), folder


def discard_with(source: Source, folder: AnyPath) -> None:
    """Remove a scratch folder when nothing refers to this source any more."""
    weakref.finalize(source, _discard, folder, current().journal)


def _discard(folder: AnyPath, journal: Journal | None) -> None:
    # The garbage collector calls this, so it must not wait on a network. Remote scratch is
    # removed when the job ends.
    if not (journal and journal.stopping) and not is_remote(folder):
        with suppress(OSError):
            remove(folder)


def _sound_chunks(chunks: Chunks) -> Array:
    """A mask of the chunks that exist and pass their checksums, which after a crash some do not."""
    sound = present_chunks(chunks)
    positions = np.argwhere(sound)
    if len(positions) and (journal := current().journal):
        journal.reused += 1
    batches = np.array_split(positions, range(_CHUNKS_PER_CHECK, len(positions), _CHUNKS_PER_CHECK))
    tasks = Tasks(_check, chunks, lambda at: [batches[at]], len(batches), capacity().threads)
    verdicts = run_tasks(tasks, "checking written chunks", reads=False)
    sound[sound] = [verdict for batch in verdicts for verdict in batch]
    return sound


def _check(chunks: Chunks, positions: Array) -> list[bool]:
    workspace, verdicts = Workspace(), []
    for position in positions.tolist():
        try:
            verdicts.append(chunks.read(tuple(position), workspace, None) is not None)
        except DataError:
            verdicts.append(False)
    return verdicts
