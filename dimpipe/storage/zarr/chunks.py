"""The chunks of a Zarr array: where each lies, and decoding one straight into a buffer.

Zarr's own reader allocates several times a chunk's size, cannot tell an absent chunk from a full
one, and does not say which chunk is damaged. Common codecs are therefore called directly; any
other array is read through Zarr, a chunk at a time.
"""

import asyncio
import math
import os
from collections.abc import Iterable, Sequence
from operator import floordiv, mod
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, WrapperStore

from dimpipe.arrays.core import Array, Workspace
from dimpipe.errors import DataError
from dimpipe.storage.paths import without_secrets
from dimpipe.storage.ranges import Span, coalesced
from dimpipe.storage.source import DECODING_COPIES
from dimpipe.storage.zarr.encoding import CHECKSUM_BYTES, Encoding
from dimpipe.storage.zarr.staged import StagedStore
from dimpipe.storage.zarr.stores import check_sizes

Position = tuple[int, ...]
Indexes = dict[str, Array | None]
"""The indexes of the shards that one read has opened so far, by their keys."""

ABSENT = 2**64 - 1
"""What a shard's index holds in place of the offset of a chunk that was not written."""

COMPLETE = "dimpipe_every_chunk_written"
"""The attribute that marks our own arrays, in which no chunk may be absent."""

# Copies of a chunk in memory while Zarr's own reader decodes it.
_ZARR_COPIES = 6
# The indexes of a remote array are kept between reads, up to this many chunks in all.
_MOST_INDEXED = 2**19

Part = tuple[str, int, int | None]
"""A file's key, a start that is negative if it counts from the end, and a size or None for all."""


class Chunks:
    """Reads single chunks; in a sharded array, the small ones inside the shards."""

    def __init__(self, array: zarr.Array[Any], name: str) -> None:
        check_sizes(array, name)
        self.array, self.name = array, name
        self.shape: Position = array.chunks
        self.complete = bool(array.attrs.get(COMPLETE))
        """Whether every chunk is known to have been there, so that an absent one is a fault."""
        self.grid = _cover(array.shape, self.shape)
        self.per_file = _cover(array.shards or self.shape, self.shape)
        self._sharded, store = array.shards is not None, array.store
        self.folder = store.root / array.path if isinstance(store, LocalStore) else None
        self.remote = isinstance(store, WrapperStore | StagedStore)
        self._index: Encoding | None = None
        self._kept_indexes: Indexes = {}
        metadata: Any = array.metadata.to_dict()
        if metadata["zarr_format"] == 2:
            self.encoding = Encoding.of_version_2(metadata, array.dtype)
        elif array.shards is None:
            self.encoding = Encoding.of_codecs(metadata["codecs"], array.dtype)
        else:
            sharding = metadata["codecs"][0]["configuration"]
            self._index = Encoding.of_codecs(sharding["index_codecs"], np.dtype(np.uint64))
            self._index_first = sharding.get("index_location") == "start"
            inner = Encoding.of_codecs(sharding["codecs"], array.dtype)
            self.encoding = None if self._index is None else inner
        if self.encoding and array.dtype.kind not in "biuf":
            self.encoding = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept_indexes": {}}

    @property
    def decoding_bytes(self) -> int:
        """Memory that decoding takes: the stored bytes and a decoded chunk, or Zarr's copies."""
        copies = DECODING_COPIES if self.encoding else _ZARR_COPIES
        return copies * math.prod(self.shape) * self.array.dtype.itemsize

    @property
    def fill_value(self) -> Any:
        """What an absent chunk reads as. An array of Zarr version 2 may not say."""
        named = self.array.fill_value
        if named is not None:
            return named
        return 0 if self.array.dtype.kind in "biufc" else ""

    def key(self, position: Position) -> str:
        """The name of the file that holds a chunk."""
        if self._sharded:
            position = tuple(map(floordiv, position, self.per_file))
        return self.array.metadata.encode_chunk_key(position)

    def shard_indexes(self, keys: Iterable[str], workspace: Workspace) -> Indexes:
        """Each inner chunk's offset and length; None if the file is absent or is no shard."""
        if self._index is None:
            return dict.fromkeys(keys)
        count, kept = math.prod(self.per_file), self._kept_indexes
        size = 16 * count + (CHECKSUM_BYTES if self._index.checksum else 0)
        found = {key: kept.get(key) for key in keys}
        start = 0 if self._index_first else -size
        parts: list[Part] = [(key, start, size) for key in found if found[key] is None]
        for (key, _, _), encoded in zip(parts, self._fetch_all(parts, workspace), strict=True):
            if encoded is None:
                continue
            found[key] = index = np.empty((*self.per_file, 2), self._index.dtype)
            try:
                self._index.decode(encoded, index)
            except ValueError as error:
                raise self._damaged(key, error) from None
            if self.remote and len(kept) * count < _MOST_INDEXED:
                kept[key] = index
        return found

    def fetch(self, positions: Sequence[Position]) -> dict[Position, Array | None]:
        """The stored bytes of remote chunks, all at once. Neighbours in a shard share a request."""
        keys, workspace = [self.key(position) for position in positions], Workspace()
        if self._index is None:
            return dict(
                zip(positions, self._requested([(key, 0, None) for key in keys]), strict=True)
            )
        indexes = self.shard_indexes(keys, workspace)
        spans: dict[str, dict[Position, Span]] = {}
        for key, position in zip(keys, positions, strict=True):
            if span := self._span(indexes[key], position):
                spans.setdefault(key, {})[position] = span
        merged = [(key, *span) for key, own in spans.items() for span in coalesced([*own.values()])]
        answers = self._requested([(key, first, last - first) for key, first, last in merged])
        found: dict[Position, Array | None] = dict.fromkeys(positions)
        for (key, first, last), raw in zip(merged, answers, strict=True):
            for position, (start, stop) in spans[key].items():
                if raw is not None and first <= start < last:
                    found[position] = raw[start - first : stop - first]
        return found

    def _span(self, index: Array | None, position: Position) -> Span | None:
        if index is None:
            return None
        start, length = index[tuple(map(mod, position, self.per_file))].tolist()
        return None if start == ABSENT else (start, start + length)

    def read(
        self,
        position: Position,
        workspace: Workspace,
        out: Array | None,
        indexes: Indexes | None = None,
    ) -> Array | None:
        """A chunk's values, in `out` if that is given and suits; None if it was never written."""
        key = self.key(position)
        if self.encoding is None:
            return self._read_through_zarr(key, position)
        encoded = self._encoded(key, position, workspace, {} if indexes is None else indexes)
        return self.decode(position, encoded, workspace, out)

    def decode(
        self, position: Position, encoded: Array | None, workspace: Workspace, out: Array | None
    ) -> Array | None:
        """As `read`, from the stored bytes."""
        encoding = self.encoding
        assert encoding is not None
        if encoded is None:
            return None
        shape = self.shape[::-1] if encoding.column_major else self.shape
        into = out.T if out is not None and encoding.column_major else out
        suits = into is not None and into.flags.c_contiguous and into.dtype == encoding.dtype
        if into is None or not suits or into.shape != shape:
            into, out = workspace.array("chunk", shape, encoding.dtype), None
        try:
            encoding.decode(encoded, into)
        except Exception as error:  # each codec has errors of its own
            raise self._damaged(self.key(position), error) from None
        if out is not None:
            return out
        return into.T if encoding.column_major else into

    def _encoded(
        self, key: str, position: Position, workspace: Workspace, indexes: Indexes
    ) -> Array | None:
        if self._index is None:
            return self._fetch(key, 0, None, workspace)
        if key not in indexes:
            indexes |= self.shard_indexes([key], workspace)
        span = self._span(indexes[key], position)
        return None if span is None else self._fetch(key, span[0], span[1] - span[0], workspace)

    def _fetch_all(self, parts: list[Part], workspace: Workspace) -> Iterable[Array | None]:
        """Each is valid until the next is taken."""
        if self.folder is None:
            return self._requested(parts)
        return (self._fetch(*part, workspace) for part in parts)

    def _requested(self, parts: list[Part]) -> list[Array | None]:
        async def request(key: str, start: int, size: int | None) -> Array | None:
            part: Any = None if size is None else RangeByteRequest(start, start + size)
            part = SuffixByteRequest(-start) if start < 0 else part
            found = await (self.array.store_path / key).get(default_buffer_prototype(), part)
            if found is None:
                return None
            raw = found.as_numpy_array().view(np.uint8)
            # A plain web server sends the whole file, whatever part is asked for.
            return raw if size is None or len(raw) <= size else raw[start:][:size].copy()

        async def together() -> list[Array | None]:
            return await asyncio.gather(*(request(*part) for part in parts))

        return sync(together()) if parts else []

    def _fetch(self, key: str, start: int, size: int | None, workspace: Workspace) -> Array | None:
        if self.folder is None:
            return self._requested([(key, start, size)])[0]
        try:
            with open(f"{self.folder}/{key}", "rb", buffering=0) as file:
                end = os.fstat(file.fileno()).st_size
                start = min(start, end) if start >= 0 else max(end + start, 0)
                size = end - start if size is None else min(size, end - start)
                # Compressed sizes vary a little; headroom keeps the buffer from growing often.
                buffer = workspace.array("encoded", (1 << size.bit_length(),), np.uint8)[:size]
                if start:
                    file.seek(start)
                filled = 0
                while filled < size and (count := file.readinto(buffer.data[filled:])):
                    filled += count
                return buffer[:filled]
        except FileNotFoundError:
            if self.folder.is_dir():
                return None
            raise DataError(
                f"{self.name} has gone, or a worker cannot see it. Restore it."
            ) from None

    def _read_through_zarr(self, key: str, position: Position) -> Array:
        region = tuple(
            slice(at * size, (at + 1) * size) for at, size in zip(position, self.shape, strict=True)
        )
        try:
            return np.asarray(self.array[region])
        except Exception as error:  # each codec has errors of its own
            raise self._damaged(key, error) from None

    def missing(self, position: Position) -> DataError:
        return DataError(
            f"{self.name}: chunk {self.key(position)} is missing, though this store had it. "
            "Restore it, write the store again, or check that every worker can see it."
        )

    def _damaged(self, key: str, cause: Exception) -> DataError:
        return DataError(
            f"{self.name}: chunk {key} is damaged ({without_secrets(cause)}). Restore it or write "
            "the store again."
        )


def _cover(shape: Position, chunk: Position) -> Position:
    """How many chunks cover each axis."""
    return tuple(-(-size // part) for size, part in zip(shape, chunk, strict=True))
