"""Images of one size, a row each. The folder that holds an image is its label."""

import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dimpipe.core.dataset import Dataset
from dimpipe.core.grid import Grid
from dimpipe.core.session import current
from dimpipe.errors import DataError, DimpipeError
from dimpipe.numerics.arrays import Array
from dimpipe.readers.request import Request, admit
from dimpipe.readers.selection import select_from_matrix
from dimpipe.store.flat import Coding, decoded, flat_source
from dimpipe.store.source import Source
from dimpipe.store.spool import Spool, Unparsed

_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "TIFF", "GIF", "WEBP"]
# Decoded pixels, their conversion and their array.
_BYTES_PER_PIXEL = 16


def read_images(name: str, paths: list[Path], request: Request) -> Dataset:
    first = _pixels(paths[0])
    if request.skips(first.nbytes * len(paths)):
        source: Source = Unparsed(name, (len(paths), first.size), first.dtype)
    else:
        spool = Spool(request.room, first.dtype, (first.size,))
        with current().progress.track("decoding images", len(paths)) as advance:
            for path in paths:
                spool.append(_like(first, paths[0], path).reshape(1, -1))
                advance()
        source = flat_source(spool.finish(), name)
    root = name if os.path.isdir(name) else os.path.commonpath([p.parent.absolute() for p in paths])
    ids = np.array([Path(os.path.relpath(path, root)).as_posix() for path in paths], object)
    folders = np.array([one.rpartition("/")[0] for one in ids], object)
    data = Dataset(
        decoded(source, Coding(request.options.missing_numbers)),
        ids=ids,
        target=folders if all(folders) else None,
        grid=Grid(("y", "x", "channel")[: first.ndim], first.shape),
    )
    return select_from_matrix(data, request, request.own_labels)


def _like(first: Array, first_path: Path, path: Path) -> Array:
    pixels = _pixels(path)
    if first.ndim == 3 and pixels.ndim == 2:  # a grey image among colour ones
        pixels = np.repeat(pixels[..., None], 3, axis=2)
    if (pixels.shape, pixels.dtype) != (first.shape, first.dtype):
        raise DataError(
            f"{path} is {_describe(pixels)}, but {first_path} is {_describe(first)}. Give every "
            "image the same size and colours."
        )
    return pixels


def _describe(pixels: Array) -> str:
    colours = "colour" if pixels.ndim == 3 else "grey"
    return f"{pixels.shape[1]} x {pixels.shape[0]}, {8 * pixels.itemsize}-bit {colours}"


def _pixels(path: Path) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as file:
            admit(f"{path}: decoding it", _BYTES_PER_PIXEL * file.width * file.height)
            if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
                raise DataError(f"{path} holds several frames. Save each as an image of its own.")
            image = ImageOps.exif_transpose(file)
            if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
                return np.asarray(image)
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            grey = image.mode in ("1", "LA") or (len(palette) and not np.ptp(palette, axis=1).any())
            return np.asarray(image.convert("L" if grey else "RGB"))
    except DimpipeError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is not a whole image ({error}). Copy it again.") from None
