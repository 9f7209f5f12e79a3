"""TIFF images, by tifffile: any type of number, any count of bands, and any count of pages."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.images.pixels import CHANNEL, Pixels, picture
from dimpipe.io.request import check_memory

# tifffile's letters. Its others are plain pages.
_AXES = {"Y": "y", "X": "x", "S": "band", "C": "band", "Z": "z", "T": "time"}
_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_GDAL_NODATA, _ORIENTATION = 42113, 274
# The stored bytes, the decoded values, and their copies with gaps and in a batch.
_COPIES = 6

# It logs odd tags, which do not matter here. What does matter is checked and raised.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Tiff:
    """The full-size pages of a file, as one array. Overviews and thumbnails are not data."""

    def __init__(self, path: Path, opened: Any) -> None:
        """`opened` is the binary file, which the caller closes."""
        self.path = path
        self.file = file = TiffFile(opened)
        _check_last_page(file)
        if file.is_ome and _spans_files(file.ome_metadata or ""):
            file.is_ome = False  # take this file's pages, and not its neighbours'
        # Finding series is slow, and a lone page with no description needs none.
        plain = len(file.pages) == 1 and not (file.pages.first.description or file.is_stk)
        found: Any = [file.pages.first] if plain else file.series
        full = [one for one in found if not one.keyframe.is_reduced]
        self.masks = [one for one in full if one.keyframe.is_mask]
        self.parts = [one for one in full if not one.keyframe.is_mask]
        first = self.parts[0]
        if any((one.shape, one.dtype) != (first.shape, first.dtype) for one in self.parts):
            raise DataError(f"{path} has pages of several sizes or types. Save each kind apart.")
        self.page: Any = first.keyframe
        axes = [("I", len(self.parts)), *zip(first.axes, first.shape, strict=True)]
        axes = [(letter, size) for letter, size in axes if size > 1 or letter in "YX"]
        self.shape = tuple(size for _, size in axes)
        self.dimensions = self._named([letter for letter, _ in axes])
        self.for_display = self._is_for_display()

    def _named(self, letters: list[str]) -> tuple[str, ...]:
        names: list[str] = []
        for letter in letters:
            name = CHANNEL if letter == "S" and self._has_channels else _AXES.get(letter, "page")
            names.append(f"{name}_{len(names)}" if name in names else name)
        return tuple(names)

    @property
    def _has_channels(self) -> bool:
        """Whether the samples are colours and opacity, and not the bands of an instrument."""
        extras = self.page.extrasamples
        colour = self.page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        plain = self.page.samplesperpixel - len(extras) == (3 if colour else 1)
        return plain and len(extras) < 2 and all(one in _ALPHA for one in extras)

    @property
    def frames(self) -> int:
        """The length of the first axis, if that is one of pages, slices or times; or else 0."""
        paged = self.dimensions[0] in ("page", "z", "time") and self.shape != self.page.shape
        return self.shape[0] if paged else 0

    def whole(self) -> Pixels:
        if self.for_display:
            with self.path.open("rb") as file:
                return picture(self.path, file)
        self._check_memory(math.prod(self.shape))
        parts = [one.asarray(maxworkers=1) for one in self.parts]
        return self._pixels(parts[0] if len(parts) == 1 else np.stack(parts), whole=True)

    def frame(self, at: int) -> Pixels:
        """One place along the first axis, decoded without the others."""
        series, cells = self.parts[0], math.prod(self.shape[1:])
        self._check_memory(cells)
        if len(self.parts) > 1:
            values = self.parts[at].asarray(maxworkers=1)
        elif series.dataoffset is not None:  # ImageJ lists only the first page of a long stack
            kind = self.file.byteorder + series.dtype.char
            start = series.dataoffset + at * cells * series.dtype.itemsize
            values = self.file.filehandle.read_array(kind, cells, start)
        else:
            count = len(series) // self.frames
            pages = slice(at * count, (at + 1) * count)
            values = self.file.asarray(pages, series=series, maxworkers=1)
        return self._pixels(values, whole=False)

    def _check_memory(self, cells: int) -> None:
        check_memory(f"{self.path}: decoding it", _COPIES * cells * self.page.dtype.itemsize)

    @property
    def _needs_rendering(self) -> bool:
        """Whether the stored values only encode a picture, as a palette's or CMYK's do.

        In a map or a micrograph they are the measurements, which a palette merely colours.
        """
        page, file = self.page, self.file
        direct = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        if page.bitspersample > 8 or (direct and page.bitspersample == 8):
            return False
        return not (file.is_imagej or file.is_geotiff or _GDAL_NODATA in page.tags)

    def _is_for_display(self) -> bool:
        """Whether it is a single page that needs rendering, which Pillow does."""
        if not self._needs_rendering:
            return False
        single = math.prod(self.shape) == self.page.size
        if not single and self.page.photometric == PHOTOMETRIC.PALETTE:
            raise DataError(f"{self.path} has several pages with palettes. Save it as grey or RGB.")
        return single

    def _brightness(self, values: Array) -> Array:
        """Grey levels from 0 for black to 255 for white, as Pillow gives those of a lone page."""
        top = 2**self.page.bitspersample - 1
        levels = (np.arange(top + 1) * 255 // top).astype(np.uint8)
        if self.page.photometric == PHOTOMETRIC.MINISWHITE:
            levels = 255 - levels
        return levels[values.view(np.uint8)]

    def _pixels(self, values: Array, *, whole: bool) -> Pixels:
        kept = slice(0 if whole else 1, None)
        values, names = values.reshape(self.shape[kept]), self.dimensions[kept]
        if values.dtype.kind == "c":
            raise DataError(f"{self.path} holds complex numbers. Save their sizes, or each part.")
        if self._needs_rendering and self.page.samplesperpixel == 1 and values.dtype.kind in "bu":
            values = self._brightness(values)
        elif values.dtype.kind == "b":
            values = values * np.uint8(255)
        pixels = Pixels(values, names, self._gaps(values, names))
        if CHANNEL in names:
            pixels = _channel_last(pixels).without_unused_alpha()
        return pixels.upright(self.page.tags.valueof(_ORIENTATION, 1))

    def _gaps(self, values: Array, names: tuple[str, ...]) -> Array | None:
        """GDAL marks the cells that have no value by a code, or by a page that is a mask."""
        code = self.page.tags.valueof(_GDAL_NODATA)
        if code is None and not self.masks:
            return None
        gaps = values == float((code or "nan").replace(",", "."))
        for mask in self.masks[:1]:
            others = [at for at, name in enumerate(names) if name not in ("y", "x")]
            gaps |= np.expand_dims(mask.keyframe.asarray() == 0, others)
        return gaps


def _check_last_page(file: TiffFile) -> None:
    """tifffile stops without an error at a page that lies beyond the end of a cut file."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if any(file.filehandle.read(file.tiff.offsetsize)):
        raise ValueError(f"page {len(file.pages) + 1:,} is lost")


def _spans_files(ome: str) -> bool:
    return "BinaryOnly" in ome or len(set(re.findall('FileName="([^"]*)"', ome))) > 1


def _channel_last(pixels: Pixels) -> Pixels:
    at, names = pixels.dimensions.index(CHANNEL), pixels.dimensions
    gaps = None if pixels.gaps is None else np.moveaxis(pixels.gaps, at, -1)
    values = np.moveaxis(pixels.values, at, -1)
    return Pixels(values, (*names[:at], *names[at + 1 :], CHANNEL), gaps)
