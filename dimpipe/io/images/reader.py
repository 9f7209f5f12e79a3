"""Images of one size, a row each. The folder that holds an image is its label."""

import errno
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self, TypeGuard, cast

import numpy as np
from PIL import UnidentifiedImageError

from dimpipe.arrays.core import FLOAT32, Array, DType
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.engine.executor import capacity
from dimpipe.errors import DataError, DimpipeError, needs_extra
from dimpipe.io.columns import select_from_matrix
from dimpipe.io.images.pixels import CHANNEL, Pixels, picture
from dimpipe.io.parts import joined_source, map_parts, room_of_each, rounds, threads_fitting
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import Request
from dimpipe.io.signatures import content_of
from dimpipe.storage.flat import Coding, decoded, flat_source
from dimpipe.storage.paths import is_remote
from dimpipe.storage.ranges import REQUEST_BYTES
from dimpipe.storage.scratch import Room, Spool, Unparsed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

_TIFF_STARTS = (b"II", b"MM")
# Copies of a row while it is decoded, converted and put in a batch.
_COPIES = 16
_BATCH_BYTES, _LONGEST_BATCH = 1 * MB, 100
# So that progress moves, and a fault is found soon.
_LONGEST_RUN = 5000
_CHANNELS = ("grey", "grey with transparency", "colour", "colour with transparency")


@dataclass(frozen=True)
class _Layout:
    """What every row has: the first image's size and type, and all that any other image needs."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    """Without the channels, as are the `dimensions`."""
    dtype: DType
    channels: int
    gaps: bool

    @classmethod
    def of(cls, pixels: Pixels) -> Self:
        values, kept = pixels.values, slice(None if pixels.channels == 1 else -1)
        dtype, gaps = values.dtype.newbyteorder("="), pixels.gaps is not None
        return cls(pixels.dimensions[kept], values.shape[kept], dtype, pixels.channels, gaps)

    def __str__(self) -> str:
        sizes = dict(zip(self.dimensions, self.shape, strict=True))
        plane = f"{sizes.pop('x', 1)} x {sizes.pop('y', 1)}"
        others = "".join(f" x {size:,} {name}" for name, size in sizes.items())
        colours = "" if "band" in sizes else f" {_CHANNELS[self.channels - 1]}"
        return f"{plane}{others}, {self.dtype}{colours}"

    @property
    def grid(self) -> Grid:
        if self.channels == 1:
            return Grid(self.dimensions, self.shape)
        return Grid((*self.dimensions, CHANNEL), (*self.shape, self.channels))

    @property
    def row_dtype(self) -> DType:
        return np.promote_types(self.dtype, FLOAT32) if self.gaps else self.dtype

    def suits(self, other: Self) -> bool:
        """Whether they differ only in channels, in gaps, or in the order of their axes."""
        sizes = [set(zip(one.dimensions, one.shape, strict=True)) for one in (self, other)]
        return sizes[0] == sizes[1] and self.dtype == other.dtype

    def widened(self, channels: int, gaps: bool = False) -> Self:
        colours = 3 if max(self.channels, channels) > 2 else 1
        alpha = self.channels % 2 == 0 or channels % 2 == 0
        return replace(self, channels=colours + alpha, gaps=self.gaps or gaps)

    def row(self, pixels: Pixels) -> Array:
        pixels = pixels.with_channels(self.channels)
        values = pixels.values
        if pixels.gaps is not None:
            values = np.where(pixels.gaps, np.nan, values.astype(self.row_dtype))
        if pixels.dimensions[: len(self.dimensions)] == self.dimensions:
            return values
        return values.transpose([pixels.dimensions.index(name) for name in self.grid.dimensions])


class _TooNarrowError(Exception):
    """An image has colour, transparency or gaps, and those before it had not."""

    def __init__(self, layout: _Layout) -> None:
        super().__init__(layout)
        self.layout = layout


def read_images(name: str, paths: list[Path], request: Request) -> Dataset:
    # Pillow warns of odd metadata, and of large images, which are checked against the budget here.
    with warnings.catch_warnings(action="ignore"):
        # Named alone, and not by a folder or a pattern that happens to hold one file.
        alone = len(paths) == 1 and name.endswith(paths[0].name)
        stack = _read_stack(name, paths[0], request) if alone else None
        data = stack or _read_files(name, paths, request)
    return select_from_matrix(data, request, request.own_labels)


def _read_files(name: str, paths: list[Path], request: Request) -> Dataset:
    data = _rows(name, paths, _pixels, request, threaded=True)
    ids = _relative_paths(name, paths)
    folders = np.array([one.rpartition("/")[0] for one in ids], object)
    return replace(data, ids=ids, target=folders if all(folders) else None)


def _read_stack(name: str, path: Path, request: Request) -> Dataset | None:
    """A row for each page of a TIFF. None if it has one page, or a model wants it as one row."""
    with _opened(path) as (_, tiff):
        wanted = request.wanted and request.wanted.grid
        if not (tiff and tiff.frames) or (wanted and wanted.dimensions[0] == tiff.dimensions[0]):
            return None
        return _rows(name, range(tiff.frames), tiff.frame, request, threaded=False)


def _rows(
    name: str,
    items: Sequence[Any],
    decode: Callable[[Any], Pixels],
    request: Request,
    *,
    threaded: bool,
) -> Dataset:
    layout, wanted = _Layout.of(decode(items[0])), request.wanted and request.wanted.grid
    if wanted and wanted.dimensions[-1] == CHANNEL:
        layout = layout.widened(wanted.shape[-1])
    source: Source | None = None
    size = layout.grid.size * layout.row_dtype.itemsize
    if threaded and is_remote(items[0]):  # however small an image is, it takes a request
        size = max(size, REQUEST_BYTES)
    if request.skips(len(items) * size):
        source = Unparsed(name, (len(items), layout.grid.size), layout.row_dtype)
    while source is None:
        decoder = _Decoder(decode, layout, str(items[0]), request.room)
        try:
            if threaded:
                source = joined_source(_decode_files(decoder, items, request), name)
            else:
                source = flat_source(decoder.stored(items), name)
        except _TooNarrowError as error:  # at most once for each thing that it can lack
            layout = error.layout
    return Dataset(decoded(source, Coding(request.options.missing_numbers)), grid=layout.grid)


@dataclass(frozen=True)
class _Decoder:
    decode: Callable[[Any], Pixels]
    layout: _Layout
    first: str
    """The name of the image that the layout comes from."""
    room: Room
    requests: int = 1
    """How many files at a URL are fetched at once."""

    @property
    def row_bytes(self) -> int:
        return self.layout.grid.size * self.layout.row_dtype.itemsize

    @property
    def batch(self) -> int:
        """How many rows are stored at once."""
        return max(min(_BATCH_BYTES // self.row_bytes, _LONGEST_BATCH), 1)

    def stored(self, items: Sequence[Any]) -> Stored:
        spool = Spool(self.room, self.layout.row_dtype, (self.layout.grid.size,))
        ready = self.layout.grid.dimensions, self.layout.grid.shape, self.layout.dtype, True
        rows = prefetch_map(partial(self._row, ready), items, self.requests)
        while batch := list(islice(rows, self.batch)):
            spool.append(np.stack(batch))
        return spool.finish()

    def _row(self, ready: Any, item: Any) -> Array:
        pixels, layout = self.decode(item), self.layout
        values = pixels.values
        if (pixels.dimensions, values.shape, values.dtype, pixels.gaps is None) == ready:
            return values
        if (own := _Layout.of(pixels)) != layout:
            if not layout.suits(own):
                raise DataError(
                    f"{item} is {own}, but {self.first} is {layout}. Give every image the same "
                    "size and type."
                )
            if (wider := layout.widened(own.channels, own.gaps)) != layout:
                raise _TooNarrowError(wider)
        return layout.row(pixels)


def _decode_files(decoder: _Decoder, paths: Sequence[Path], request: Request) -> list[Stored]:
    """Decode runs of the files as tasks. Of several faults, the first is raised."""
    threads, available = threads_fitting(_COPIES * decoder.row_bytes * decoder.batch), capacity()
    if is_remote(paths[0]):
        requests = threads_for(_COPIES * decoder.row_bytes * threads, remote=True)
        decoder = replace(decoder, requests=requests)
    slots = threads * available.workers
    wanted = max(slots * rounds(threads), len(paths) // _LONGEST_RUN)
    if (count := min(wanted, -(-len(paths) // decoder.batch))) == 1:
        return [decoder.stored(paths)]
    if available.cluster:  # a worker may have another working directory
        paths = [path.absolute() for path in paths]
    edges = (len(paths) * number // count for number in range(count + 1))
    runs = [paths[start:stop] for start, stop in pairwise(edges)]
    room = room_of_each(request, count)
    outcomes = map_parts(
        _decode_run,
        replace(decoder, room=room),
        runs,
        room=room,
        threads=threads,
        label="decoding images",
        is_final=_is_fault,
    )
    for outcome in outcomes:
        if _is_fault(outcome):
            raise outcome
    return cast(list[Stored], outcomes)


def _decode_run(decoder: _Decoder, paths: Sequence[Path]) -> Any:
    try:
        return decoder.stored(paths)
    except (DimpipeError, _TooNarrowError) as fault:
        return fault


def _is_fault(outcome: Any) -> TypeGuard[Exception]:
    return isinstance(outcome, Exception)


def _relative_paths(name: str, paths: list[Path]) -> Array:
    """Each image's path inside the folder `name`, or inside the folder that holds them all."""
    if is_remote(paths[0]):
        urls, above = [str(path) for path in paths], f"{name.rstrip('/')}/"
        if not urls[0].startswith(above):
            above = next(
                f"{up}/" for up in paths[0].parents if all(p.is_relative_to(up) for p in paths)
            )
        return np.array([url.removeprefix(above) for url in urls], object)
    root = name if os.path.isdir(name) else os.path.commonpath([p.parent.absolute() for p in paths])
    relative = cache(lambda folder: Path(os.path.relpath(folder or ".", root)).as_posix())
    joined = (f"{relative(folder)}/{file}" for folder, file in map(os.path.split, paths))
    return np.array([path.removeprefix("./") for path in joined], object)


def _pixels(path: Path) -> Pixels:
    with _opened(path) as (file, tiff):
        return picture(path, file) if tiff is None else tiff.whole()


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The open file, and its pages if it is a TIFF, whatever its name."""
    with path.open("rb") as file:
        try:
            if file.peek(2).startswith(_TIFF_STARTS):
                from dimpipe.io.images.tiff import Tiff

                yield file, Tiff(path, file)
            else:
                yield file, None
        except (DimpipeError, MemoryError):
            raise
        except Exception as error:  # each codec has errors of its own
            if getattr(error, "errno", None) not in (None, errno.EINVAL):  # a seek by a bad offset
                raise
            raise _undecodable(path, error) from None


def _undecodable(path: Path, error: Exception) -> DataError:
    if "imagecodecs" in str(error) and find_spec("imagecodecs") is None:
        return DataError(needs_extra(f"{path}, by the way it is encoded,", "codecs"))
    content = content_of(path)
    if content and content.remedy:
        return DataError(f"{path} is {content.name}, whatever its name says. {content.remedy}.")
    cause = "it is of no known kind" if isinstance(error, UnidentifiedImageError) else error
    return DataError(
        f"{path} cannot be decoded as an image ({cause}). If other programs open it, save it as a "
        "plain PNG or TIFF; if not, copy it again."
    )
