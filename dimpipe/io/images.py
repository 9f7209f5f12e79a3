"""Images of one size, a row each. The folder that holds an image is its label."""

import os
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from dimpipe.arrays.core import Array
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.engine.session import current
from dimpipe.errors import DataError, DimpipeError
from dimpipe.io.columns import select_from_matrix
from dimpipe.io.prefetch import prefetch_map, threads_for
from dimpipe.io.request import Request, check_memory
from dimpipe.storage.flat import Coding, decoded, flat_source
from dimpipe.storage.scratch import Spool, Unparsed
from dimpipe.storage.source import Source
from dimpipe.storage.stored import Stored
from dimpipe.units import MB

_FORMATS = ["PNG", "JPEG", "PPM", "BMP", "TIFF", "GIF", "WEBP"]
# Decoded pixels, their conversion and their array.
_BYTES_PER_PIXEL = 16
_BATCH_BYTES, _LONGEST_BATCH = 1 * MB, 100


def read_images(name: str, paths: list[Path], request: Request) -> Dataset:
    # Pillow warns of odd metadata, and of large images, which are checked against the budget here.
    with warnings.catch_warnings(action="ignore"):
        first = _pixels(paths[0])
        if request.skips(first.nbytes * len(paths)):
            source: Source = Unparsed(name, (len(paths), first.size), first.dtype)
        else:
            source = flat_source(_decode_all(paths, first, request), name)
    ids = _relative_paths(name, paths)
    folders = np.array([one.rpartition("/")[0] for one in ids], object)
    data = Dataset(
        decoded(source, Coding(request.options.missing_numbers)),
        ids=ids,
        target=folders if all(folders) else None,
        grid=Grid(("y", "x", "channel")[: first.ndim], first.shape),
    )
    return select_from_matrix(data, request, request.own_labels)


def _relative_paths(name: str, paths: list[Path]) -> Array:
    """Each image's path inside the folder `name`, or inside the folder that holds them all."""
    root = name if os.path.isdir(name) else os.path.commonpath([p.parent.absolute() for p in paths])
    relative = cache(lambda folder: Path(os.path.relpath(folder or ".", root)).as_posix())
    joined = (f"{relative(folder)}/{file}" for folder, file in map(os.path.split, paths))
    return np.array([path.removeprefix("./") for path in joined], object)


def _decode_all(paths: list[Path], first: Array, request: Request) -> Stored:
    def decode(batch: list[Path]) -> Array:
        return np.stack([_pixels_like(first, paths[0], path) for path in batch])

    count = max(min(_BATCH_BYTES // first.nbytes, _LONGEST_BATCH), 1)
    batches = [paths[start : start + count] for start in range(0, len(paths), count)]
    threads = threads_for(_BYTES_PER_PIXEL * first.size * count)
    spool = Spool(request.room, first.dtype, (first.size,))
    with current().progress.track("decoding images", len(batches)) as advance:
        for images in prefetch_map(decode, batches, threads):
            spool.append(images)
            advance()
    return spool.finish()


def _pixels_like(first: Array, first_path: Path, path: Path) -> Array:
    """An image's pixels, which must have the shape and type of the first image's."""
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
        with Image.open(path, formats=_FORMATS) as image:
            check_memory(f"{path}: decoding it", _BYTES_PER_PIXEL * image.width * image.height)
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise DataError(f"{path} holds several frames. Save each as an image of its own.")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode in ("L", "I", "F") or image.mode.startswith("I;"):
                return np.asarray(image)
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            grey_palette = len(palette) > 0 and not np.ptp(palette, axis=1).any()
            grey = image.mode in ("1", "LA") or grey_palette
            return np.asarray(image.convert("L" if grey else "RGB"))
    except DimpipeError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} is not a whole image ({error}). Copy it again.") from None
