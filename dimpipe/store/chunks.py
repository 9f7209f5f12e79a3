"""The chunks of a Zarr array: where each lies, and decoding one straight into a buffer.

Zarr's own reader allocates several times a chunk's size, cannot tell an absent chunk from a full
one, and does not say which chunk is damaged. Common codecs are therefore called directly; any
other array is read through Zarr, a chunk at a time.
"""

import math
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore

from dimpipe.errors import DataError
from dimpipe.numerics.arrays import Array, Workspace

Position = tuple[int, ...]

ABSENT = 2**64 - 1
"""What a shard's index holds in place of the offset of a chunk that was not written."""

COMPLETE = "dimpipe_every_chunk_written"
"""The attribute that marks our own arrays, in which no chunk may be absent."""

_COMPRESSORS = {"zstd", "blosc", "lz4", "gzip", "zlib"}
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class _Encoding:
    """Raw values, perhaps compressed, perhaps with a checksum at the end."""

    dtype: np.dtype[Any]
    compressor: str | None
    checksum: bool
    column_major: bool = False

    @classmethod
    def of_codecs(cls, codecs: Any, dtype: np.dtype[Any]) -> "_Encoding | None":
        first, *rest = codecs
        names = [codec["name"] for codec in rest]
        checksum = names[-1:] == ["crc32c"]
        names = names[:-1] if checksum else names
        if first["name"] != "bytes" or len(names) > 1 or not _COMPRESSORS.issuperset(names):
            return None
        big = first.get("configuration", {}).get("endian") == "big"
        return cls(dtype.newbyteorder(">" if big else "<"), names[0] if names else None, checksum)

    @classmethod
    def of_version_2(cls, metadata: Any, dtype: np.dtype[Any]) -> "_Encoding | None":
        compressor = metadata["compressor"] and metadata["compressor"]["id"]
        if metadata["filters"] or (compressor and compressor not in _COMPRESSORS):
            return None
        return cls(dtype, compressor, checksum=False, column_major=metadata["order"] == "F")

    def decode(self, encoded: Array, out: Array) -> None:
        """Fill `out`, a C-ordered array of this type, or raise."""
        if self.checksum:
            encoded, stored = encoded[:-_CHECKSUM_BYTES], encoded[-_CHECKSUM_BYTES:]
            if google_crc32c.value(encoded) != int.from_bytes(stored.tobytes(), "little"):
                raise ValueError("its checksum does not match")
        # Blosc trusts the length in its header, and would read on past the end of a short chunk.
        if self.compressor == "blosc" and encoded[12:16].tobytes() != encoded.size.to_bytes(
            4, "little"
        ):
            raise ValueError("it is not as long as its header says")
        raw = out.reshape(-1).view(np.uint8)
        if self.compressor is None:
            decoded = encoded
        else:
            # A codec leaves the end of a buffer as it was if the chunk decodes short.
            marker = np.frombuffer(b"\xa5dimpipe", np.uint8)[: raw.size]
            raw[-marker.size :] = marker
            codec = numcodecs.get_codec({"id": self.compressor})
            codec.decode(encoded, out=raw)
            if (raw[-marker.size :] != marker).any():
                return
            decoded = np.frombuffer(codec.decode(encoded), np.uint8)
        if decoded.size != raw.size:
            raise ValueError(f"it holds {decoded.size:,} bytes, not {raw.size:,}")
        raw[:] = decoded


class Chunks:
    """Reads single chunks; in a sharded array, the small ones inside the shards."""

    def __init__(self, array: zarr.Array[Any], name: str) -> None:
        self.array, self.name = array, name
        self.shape: Position = array.chunks
        self.complete = bool(array.attrs.get(COMPLETE))
        """Whether every chunk is known to have been there, so that an absent one is a fault."""
        self.grid = _cover(array.shape, self.shape)
        self.per_file = _cover(array.shards or self.shape, self.shape)
        store = array.store
        self.folder = store.root / array.path if isinstance(store, LocalStore) else None
        self._index: _Encoding | None = None
        metadata: Any = array.metadata.to_dict()
        if metadata["zarr_format"] == 2:
            self._encoding = _Encoding.of_version_2(metadata, array.dtype)
        elif array.shards is None:
            self._encoding = _Encoding.of_codecs(metadata["codecs"], array.dtype)
        else:
            sharding = metadata["codecs"][0]["configuration"]
            self._index = _Encoding.of_codecs(sharding["index_codecs"], np.dtype(np.uint64))
            self._index_first = sharding.get("index_location") == "start"
            self._encoding = self._index and _Encoding.of_codecs(sharding["codecs"], array.dtype)
        if self._encoding and array.dtype.kind not in "biuf":
            self._encoding = None

    @property
    def decoding_bytes(self) -> int:
        """Memory that decoding takes: the stored bytes and a decoded chunk, or Zarr's copies."""
        return math.prod(self.shape) * self.array.dtype.itemsize * (2 if self._encoding else 6)

    def key(self, position: Position) -> str:
        """The name of the file that holds a chunk."""
        file = tuple(at // count for at, count in zip(position, self.per_file, strict=True))
        return self.array.metadata.encode_chunk_key(file)

    def shard_index(self, key: str, workspace: Workspace) -> Array | None:
        """Each inner chunk's offset and length; None if the file is absent or is no shard."""
        if self._index is None:
            return None
        index = np.empty((*self.per_file, 2), self._index.dtype)
        size = index.nbytes + _CHECKSUM_BYTES * self._index.checksum
        encoded = self._fetch(key, 0 if self._index_first else -size, size, workspace)
        if encoded is None:
            return None
        try:
            self._index.decode(encoded, index)
        except ValueError as error:
            raise self._damaged(key, error) from None
        return index

    def read(self, position: Position, workspace: Workspace, out: Array | None) -> Array | None:
        """A chunk's values, in `out` if that is given and suits; None if it was never written."""
        key, encoding = self.key(position), self._encoding
        if encoding is None:
            return self._read_through_zarr(key, position)
        encoded = self._encoded(key, position, workspace)
        if encoded is None:
            return None
        shape = self.shape[::-1] if encoding.column_major else self.shape
        suits = out is not None and out.flags.c_contiguous and out.dtype == encoding.dtype
        if out is None or not suits or out.shape != shape or encoding.column_major:
            out = workspace.array("chunk", shape, encoding.dtype)
        try:
            encoding.decode(encoded, out)
        except Exception as error:  # each codec has errors of its own
            raise self._damaged(key, error) from None
        return out.T if encoding.column_major else out

    def _encoded(self, key: str, position: Position, workspace: Workspace) -> Array | None:
        if self._index is None:
            return self._fetch(key, 0, None, workspace)
        index = self.shard_index(key, workspace)
        if index is None:
            return None
        inner = tuple(at % count for at, count in zip(position, self.per_file, strict=True))
        start, length = index[inner].tolist()
        return None if start == ABSENT else self._fetch(key, start, length, workspace)

    def _fetch(self, key: str, start: int, size: int | None, workspace: Workspace) -> Array | None:
        """`size` bytes of a file, or all of it. A negative start counts from the end."""
        if self.folder is None:
            part: Any = None if size is None else RangeByteRequest(start, start + size)
            part = SuffixByteRequest(-start) if start < 0 else part
            found = sync((self.array.store_path / key).get(default_buffer_prototype(), part))
            return None if found is None else np.frombuffer(found.to_bytes(), np.uint8)
        try:
            with open(f"{self.folder}/{key}", "rb") as file:
                end = file.seek(0, 2)
                start = file.seek(min(start, end) if start >= 0 else max(end + start, 0))
                size = end - start if size is None else min(size, end - start)
                # Compressed sizes vary a little; headroom keeps the buffer from growing often.
                buffer = workspace.array("encoded", (1 << size.bit_length(),), np.uint8)[:size]
                return buffer[: file.readinto(buffer.data)]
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

    def _damaged(self, key: str, cause: Exception) -> DataError:
        return DataError(
            f"{self.name}: chunk {key} is damaged ({cause}). Restore it or write the store again."
        )


def _cover(shape: Position, piece: Position) -> Position:
    """How many pieces cover each axis."""
    return tuple(-(-size // part) for size, part in zip(shape, piece, strict=True))
