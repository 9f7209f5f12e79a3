"""Opens a Zarr store in a folder, in a zip file or at a URL, and refuses absurd metadata."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.sync import collect_aiterator
from zarr.storage import ZipStore

from dimpipe.errors import DataError, DimpipeError
from dimpipe.storage.paths import (
    ZARR_METADATA,
    AnyPath,
    is_http,
    is_remote,
    without_secrets,
    zarr_store,
)
from dimpipe.storage.ranges import seek_member
from dimpipe.units import MB

# Each is far beyond any real store, and is checked before memory is taken on its account.
_DEEPEST, _MOST_AXES = 32, 32
_MOST_CHUNKS = 10**8
_LARGEST_CHUNK, _LONGEST_METADATA = 64_000 * MB, 256 * MB
_UNKNOWN_TYPE = "No Zarr data type found"


def open_zarr(path: AnyPath) -> zarr.Array[Any] | zarr.Group:
    with _reading_metadata(path):
        if not is_remote(path) and path.is_file():
            inside = _root_in_zip(path) or ""
            return _checked(_opened(_Zipped(path.absolute()), inside))
        for name in () if is_remote(path) else ZARR_METADATA:
            if (file := path / name).is_file():
                _check_length(str(file), file.stat().st_size)
        return _checked(_opened(zarr_store(path, read_only=True)))


def _opened(store: Any, inside: str = "") -> Any:
    try:
        return zarr.open(store, mode="r", path=inside)
    except ValueError as error:
        if _UNKNOWN_TYPE not in str(error):
            raise
    # One array of a newer type spoils consolidated metadata, though it may never be needed.
    return zarr.open(store, mode="r", path=inside, use_consolidated=False)


def _checked(node: Any) -> Any:
    if not isinstance(node.metadata.attributes, dict):
        raise TypeError("its attributes are not a mapping")
    return node


def nodes_under(path: AnyPath, root: zarr.Group) -> dict[str, Any]:
    """Every array and group in a store, by its key."""
    with _reading_metadata(path):
        nodes = dict(_walk(path, root, ""))
    if not nodes and is_http(path):
        raise DataError(
            f"{path} is a group whose server does not list its arrays. Give the URL of one array, "
            "or have the store's metadata consolidated, as zarr.consolidate_metadata does."
        )
    return nodes


def _walk(path: AnyPath, group: zarr.Group, prefix: str) -> Iterator[tuple[str, Any]]:
    if prefix.count("/") > _DEEPEST:
        raise DataError(
            f"{path}: its groups are nested over {_DEEPEST} deep. Remove any link that loops."
        )
    in_uns = prefix.startswith("uns/") and group.metadata.consolidated_metadata is None
    for name, node in _known_members(group) if in_uns else group.members():
        yield prefix + name, _checked(node)
        if isinstance(node, zarr.Group):
            yield from _walk(path, node, f"{prefix}{name}/")


def _known_members(group: zarr.Group) -> Iterator[tuple[str, Any]]:
    """Passes over types that this Zarr lacks, such as the records of Scanpy's rank_genes_groups."""
    for name in set(collect_aiterator(group.store.list_dir(group.path))) - set(ZARR_METADATA):
        try:
            node = group.get(name)
        except ValueError as error:
            if _UNKNOWN_TYPE not in str(error):
                raise
            continue
        if node is not None:
            yield name, node


@contextmanager
def _reading_metadata(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except DimpipeError:
        raise
    except RecursionError:
        raise DataError(
            f"{path}: its Zarr metadata is nested absurdly deep. Write the store again."
        ) from None
    except Exception as error:  # Zarr checks little, and raises whatever bad metadata leads to
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        cause = without_secrets(error)[:300]
        if _UNKNOWN_TYPE in cause:
            raise DataError(
                f"{path} has an array of a type that zarr {zarr.__version__} lacks ({cause}). "
                "Upgrade zarr, or write the store without that array."
            ) from None
        if "codec" in cause.lower() and ("unknown" in cause.lower() or "available" in cause):
            raise DataError(
                f"{path} uses a codec that is not installed ({cause}). Install the package that "
                "provides it, or write the store with zstd."
            ) from None
        raise DataError(
            f"{path}: its Zarr metadata is missing or cannot be read ({cause}). Restore it or "
            "write the store again."
        ) from None


def check_sizes(array: zarr.Array[Any], name: str) -> None:
    """Refuse an array whose shape or chunks no real one has."""
    shape, chunk = array.shape, array.chunks
    if len(shape) > _MOST_AXES:
        fault = f"it has {len(shape):,} axes"
    elif 0 in shape:
        return
    elif min((*chunk, *(array.shards or ())), default=1) < 1:
        fault = "its chunks have no size"
    elif (count := _count(shape, chunk, array.shards)) > _MOST_CHUNKS:
        fault = f"it has {count:,} chunks"
    elif (size := math.prod(chunk) * array.dtype.itemsize) > _LARGEST_CHUNK:
        fault = f"one chunk has {size:,} bytes"
    else:
        return
    raise DataError(
        f"{name}: by its metadata {fault}, which cannot be read. Correct its shape and chunks, or "
        "write it again in chunks of a few megabytes."
    )


def _count(shape: tuple[int, ...], chunk: tuple[int, ...], shard: tuple[int, ...] | None) -> int:
    """How many chunks cover the array, or one shard if that is larger."""
    spans = map(max, shape, shard or shape)
    return math.prod(-(-size // part) for size, part in zip(spans, chunk, strict=True))


def _check_length(name: str, size: int) -> None:
    if size > _LONGEST_METADATA:
        raise DataError(f"{name} has {size:,} bytes, too many for metadata. Write the store again.")


def holds_store(file: Path) -> bool:
    if file.suffix.lower() not in (".zip", ".ozx") or not file.is_file():
        return False
    with _reading_metadata(file), file.open("rb") as opened:
        return zipfile.is_zipfile(opened) and _root_in_zip(file) is not None


def _root_in_zip(path: Path) -> str | None:
    """The folder of the one store in a zip file, or None if it does not hold just one."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        names = [name.rpartition("/") for name in archive.namelist()]
    folders = {folder for folder, _, name in names if name in ZARR_METADATA}
    top = min(folders, key=len, default=None)
    alone = not top or all(f"{folder}/".startswith(f"{top}/") for folder in folders)
    return top if alone else None


class _Zipped(ZipStore):
    """Names a damaged member, and reads part of a shard without all that comes before it."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        await self._ensure_open()  # it may have come from another process
        if (member := self._zf.NameToInfo.get(key)) is None:
            return None
        if key.endswith(ZARR_METADATA):
            _check_length(f"{self.path}/{key}", member.file_size)
        ranged = isinstance(byte_range, RangeByteRequest | SuffixByteRequest)
        try:
            if ranged and member.compress_type == zipfile.ZIP_STORED:
                return prototype.buffer.from_bytes(self._part(member, byte_range))
            return await super().get(key, prototype, byte_range)
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError) as error:
            raise DataError(f"{self.path}: {key} is damaged ({error}). Copy it again.") from None
        except RuntimeError as error:  # it is encrypted, or packed in a way that Python lacks
            raise DataError(f"{self.path}: {key} is not plain ({error}). Unpack it.") from None

    def _part(self, member: zipfile.ZipInfo, span: RangeByteRequest | SuffixByteRequest) -> bytes:
        wanted = (
            slice(span.start, span.end)
            if isinstance(span, RangeByteRequest)
            else slice(-span.suffix, None)
        )
        start, stop, _ = wanted.indices(member.file_size)
        with self.path.open("rb") as file:
            file.seek(seek_member(file, member.header_offset) + start)
            return file.read(stop - start)
