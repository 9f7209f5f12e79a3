"""Opens a Parquet file, here or at a URL. A process parses its footer once, for all threads."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dimpipe.errors import DataError
from dimpipe.io.files import not_whole
from dimpipe.storage.paths import AnyPath, is_remote
from dimpipe.storage.ranges import Span
from dimpipe.units import MB

KEPT_FOOTER_BYTES = 16 * MB
"""The memory for parsed footers, besides the latest."""
# Measured: what PyArrow holds for each column of each row group.
_COLUMN_CHUNK_BYTES = 1100
_OPTIONS = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}


def footer_bytes(footer: Any) -> int:
    return int(_COLUMN_CHUNK_BYTES * footer.num_columns * (footer.num_row_groups + 1))


def version_of(path: AnyPath) -> tuple[Any, ...]:
    status = path.stat()
    if is_remote(path):
        return path, status
    return path.absolute(), status.st_size, status.st_mtime_ns


class _Footers:
    """The footers that were parsed last."""

    def __init__(self) -> None:
        self._kept: dict[Any, Any] = {}
        self._bytes, self._lock = 0, Lock()
        # Threads that want the same footer wait for one of them to parse it.
        self._parsing = [Lock() for _ in range(256)]

    def of(self, path: AnyPath, opened: Any, fresh: bool) -> Any:
        key = version_of(path)
        with self._parsing[hash(key) % len(self._parsing)]:
            if not fresh and (footer := self._kept.get(key)) is not None:
                return footer
            with self._lock:
                self._drop(key)
                while self._bytes > KEPT_FOOTER_BYTES:
                    self._drop(next(iter(self._kept)))
            footer = pq.read_metadata(opened)
            with self._lock:
                self._kept[key] = footer
                self._bytes += footer_bytes(footer)
        return footer

    def _drop(self, key: Any) -> None:
        if key in self._kept:
            self._bytes -= footer_bytes(self._kept.pop(key))


_FOOTERS = _Footers()


class RemoteParquetFile(pq.ParquetFile):
    """Fetches the wanted columns of a row group together, and not a buffer at a time."""

    def __init__(self, raw: Any, **options: Any) -> None:
        super().__init__(raw, **options)
        self._raw = raw

    def preload(self, groups: Iterable[int], columns: Sequence[str]) -> None:
        self._raw.preload([span for unit in self._spans(groups, columns) for span in unit])

    def iter_batches(self, height: int, groups: Any, columns: Any, use_threads: bool) -> Any:
        every = range(self.num_row_groups)
        self._raw.expect(partial(self._spans, every if groups is None else groups, columns))
        return super().iter_batches(height, groups, columns, use_threads=False)

    def _spans(self, groups: Iterable[int], columns: Sequence[str]) -> list[list[Span]]:
        """Where these columns lie, in each row group."""
        leaves = sorted({at for one in columns for at in self._nested_paths_by_prefix.get(one, ())})
        rows = map(self.metadata.row_group, groups)
        return [[chunk_span(group.column(at)) for at in leaves] for group in rows]


def chunk_span(chunk: Any) -> Span:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


@contextmanager
def open_parquet(
    path: AnyPath, name: str, *, fresh: bool = False, whole: bool = False
) -> Iterator[Any]:
    """A `fresh` footer is parsed anew. If the `whole` file will be read, one request fetches it."""
    try:
        with ExitStack() as stack:
            opened = stack.enter_context(path.open("rb")) if is_remote(path) else path
            if whole and is_remote(path):
                opened.preload([(0, opened.size)])
            kind = RemoteParquetFile if is_remote(path) else pq.ParquetFile
            footer = _FOOTERS.of(path, opened, fresh)
            yield stack.enter_context(kind(opened, metadata=footer, **_OPTIONS))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, pa.ArrowNotImplementedError) or "crypt" in cause.lower():
            remedy = "Write it again unencrypted, with Snappy or zstd."
            raise DataError(f"{name} uses what PyArrow cannot read ({cause}). {remedy}") from None
        if getattr(error, "errno", None):
            raise
        raise not_whole(Path(name), "Parquet file", cause) from None
