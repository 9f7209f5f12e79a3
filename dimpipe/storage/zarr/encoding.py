"""The common ways in which Zarr stores a chunk, decoded straight into a buffer."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from dimpipe.arrays.core import Array

CHECKSUM_BYTES = 4

_COMPRESSORS = {"zstd", "blosc", "lz4", "gzip", "zlib"}
# Put at the end of the buffer before decoding. If it is still there, the chunk may be too short.
_MARKER = b"\xa5dimpipe"


@dataclass(frozen=True)
class Encoding:
    """Raw values, perhaps compressed, perhaps with a checksum at the end."""

    dtype: np.dtype[Any]
    compressor: str | None
    checksum: bool
    column_major: bool = False

    @classmethod
    def of_codecs(cls, codecs: Any, dtype: np.dtype[Any]) -> "Encoding | None":
        first, *rest = codecs
        names = [codec["name"] for codec in rest]
        checksum = names[-1:] == ["crc32c"]
        names = names[:-1] if checksum else names
        if first["name"] != "bytes" or len(names) > 1 or not _COMPRESSORS.issuperset(names):
            return None
        big = first.get("configuration", {}).get("endian") == "big"
        return cls(dtype.newbyteorder(">" if big else "<"), names[0] if names else None, checksum)

    @classmethod
    def of_version_2(cls, metadata: Any, dtype: np.dtype[Any]) -> "Encoding | None":
        compressor = metadata["compressor"]["id"] if metadata["compressor"] else None
        if metadata["filters"] or (compressor and compressor not in _COMPRESSORS):
            return None
        return cls(dtype, compressor, checksum=False, column_major=metadata["order"] == "F")

    @property
    def slow(self) -> bool:
        return self.compressor in ("gzip", "zlib")

    def decode(self, encoded: Array, out: Array) -> None:
        """Fill `out`, a C-ordered array of this type, or raise."""
        if self.checksum:
            encoded, stored = encoded[:-CHECKSUM_BYTES], encoded[-CHECKSUM_BYTES:]
            if checksum_of(encoded) != stored.tobytes():
                raise ValueError("its checksum does not match")
        # Blosc trusts the length in its header, and would read on past the end of a short chunk.
        declared = encoded[12:16].tobytes() if self.compressor == "blosc" else None
        if declared is not None and declared != encoded.size.to_bytes(4, "little"):
            raise ValueError("it is not as long as its header says")
        raw = bytes_of(out)
        if self.compressor is None:
            decoded = encoded
        elif self.slow:
            decoded = inflated(encoded.data, raw.size, gzip=self.compressor == "gzip")
        else:
            codec, end = _codec(self.compressor), raw.data[-len(_MARKER) :]
            end[:] = _MARKER[: len(end)]
            codec.decode(encoded, out=raw)
            if end != _MARKER[: len(end)]:
                return
            decoded = np.frombuffer(codec.decode(encoded), np.uint8)
        if decoded.size != raw.size:
            raise ValueError(f"it holds {decoded.size:,} bytes, not {raw.size:,}")
        raw[:] = decoded


def inflated(packed: Any, size: int, *, gzip: bool = False) -> Array:
    """The bytes of a zlib or gzip stream, by ISA-L, which is quicker than zlib itself."""
    from isal import igzip, isal_zlib

    try:
        raw = igzip.decompress(packed) if gzip else isal_zlib.decompress(packed, bufsize=size)
    except isal_zlib.error as error:  # type: ignore[misc]  # its stub is wrong
        raise ValueError(error) from None
    return np.frombuffer(raw, np.uint8)


def bytes_of(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)


def checksum_of(raw: Array) -> bytes:
    return google_crc32c.value(raw).to_bytes(CHECKSUM_BYTES, "little")


@cache
def _codec(name: str) -> Any:
    return numcodecs.get_codec({"id": name})
