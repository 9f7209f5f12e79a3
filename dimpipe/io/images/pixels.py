"""An image's pixels, with every bit that the file has. `tiff` decodes TIFF."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.request import check_memory

CHANNEL = "channel"
"""The last axis, if there are several of grey, red, green, blue and opacity."""

_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "TIFF", "GIF", "WEBP"]
# Decoded pixels, their conversion and their array.
_BYTES_PER_PIXEL = 16


@dataclass(frozen=True, eq=False)
class Pixels:
    values: Array
    dimensions: tuple[str, ...]
    gaps: Array | None = None
    """A mask of the cells with no value, if the file has a way of marking them."""

    @classmethod
    def of(cls, values: Array) -> Self:
        """A grey or colour picture."""
        return cls(values, ("y", "x", CHANNEL)[: values.ndim])

    @property
    def channels(self) -> int:
        return self.values.shape[-1] if self.dimensions[-1] == CHANNEL else 1

    def with_channels(self, count: int) -> Self:
        """With grey repeated as colour, and full opacity added or taken off, to have `count`."""
        if count == self.channels:
            return self
        values = _channels(self.values, self.channels, count, _opaque(self.values))
        gaps = None if self.gaps is None else _channels(self.gaps, self.channels, count, False)
        plane = tuple(name for name in self.dimensions if name != CHANNEL)
        return type(self)(values, plane if count == 1 else (*plane, CHANNEL), gaps)

    def without_unused_alpha(self) -> Self:
        """Without the channel of opacity, if nothing is transparent."""
        if self.channels % 2 or (self.values[..., -1] != _opaque(self.values)).any():
            return self
        return self.with_channels(self.channels - 1)

    def upright(self, orientation: int) -> Self:
        """Turned as an orientation tag of TIFF or EXIF says."""
        if orientation not in range(2, 9):
            return self
        y, x = self.dimensions.index("y"), self.dimensions.index("x")
        flipped = ((), (x,), (y, x), (y,))[(orientation - 1) % 4]

        def turn(cells: Array) -> Array:
            return np.flip(cells.swapaxes(y, x) if orientation > 4 else cells, flipped)

        gaps = None if self.gaps is None else turn(self.gaps)
        return replace(self, values=turn(self.values), gaps=gaps)


def _opaque(values: Array) -> int:
    return np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1


def _channels(cells: Array, present: int, wanted: int, opacity: Any) -> Array:
    """Even counts end with opacity: 2 is grey with it, and 4 is colour with it."""
    cells = cells[..., None] if present == 1 else cells
    out = np.full((*cells.shape[:-1], wanted), opacity, cells.dtype)
    out[..., : 3 if wanted > 2 else 1] = cells[..., : 3 if present > 2 else 1]
    if present % 2 == wanted % 2 == 0:
        out[..., -1] = cells[..., -1]
    return out[..., 0] if wanted == 1 else out


def picture(path: Path, file: Any) -> Pixels:
    """Decode by Pillow, except where it would keep only 8 bits of 16."""
    with Image.open(file, formats=_FORMATS) as image:
        check_memory(f"{path}: decoding it", _BYTES_PER_PIXEL * image.width * image.height)
        # A camera's later frames are previews, and `tiff` has counted a TIFF's pages.
        if image.format not in ("MPO", "TIFF") and getattr(image, "n_frames", 1) > 1:
            raise DataError(f"{path} is an animation. Save its frames as the pages of a TIFF.")
        if (deep := _deep_values(path, image)) is not None:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            return Pixels.of(deep).without_unused_alpha().upright(orientation)
        image.load()
        if image.info:  # where any orientation is
            ImageOps.exif_transpose(image, in_place=True)
        return Pixels.of(_values(image))


def _deep_values(path: Path, image: Any) -> Array | None:
    """The values of a PNG or PPM image that has several channels of more than 8 bits."""
    if image.format not in ("PNG", "PPM"):
        return None
    decoder, _, offset, arguments = image.tile[0]
    if image.format == "PNG":
        if ";16" not in arguments or (image.mode == "I;16" and not image.has_transparency_data):
            return None
        from imagecodecs import png_decode

        return png_decode(path.read_bytes())
    if image.mode != "RGB" or decoder == "raw" or arguments[-1] < 256:
        return None
    raw = path.read_bytes()[offset:]
    values = np.frombuffer(raw, ">u2") if decoder == "ppm" else np.array(raw.split())
    return values.astype(np.uint16).reshape(image.height, image.width, 3)


def _values(image: Any) -> Array:
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        return np.asarray(image)
    grey = image.mode in ("1", "L", "LA")
    if image.mode in ("P", "PA"):
        grey = not np.ptp(np.reshape(image.getpalette() or [], (-1, 3)), axis=1).any()
    mode = "L" if grey else "RGB"
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] < 255:
            mode += "A"
    return np.asarray(image if image.mode == mode else image.convert(mode))
