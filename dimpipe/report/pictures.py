"""Rows that lie on a grid, drawn as small images or maps."""

import base64
import io
import math
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.grid import Grid
from dimpipe.report.figures import Gallery

_LONGEST_SIDE = 120
_SHADES = 63
_HORIZONTAL_NAMES = ("x", "lon", "longitude", "width")
BLUE_TO_RED = ((33, 88, 170), (247, 247, 247), (190, 35, 50))
_BLACK_TO_WHITE = ((0, 0, 0), (128, 128, 128), (255, 255, 255))


def has_pictures(grid: Grid | None) -> bool:
    return grid is not None and sum(size > 1 for size in grid.shape) >= 2


def gallery(title: str, grid: Grid, rows: dict[str, Array], caption: str = "") -> Gallery:
    """A picture of each row: blue to red for maps, which have coordinates, or else grey."""
    vertical, horizontal = plane_of(grid)
    colors = BLUE_TO_RED if grid.coordinates else _BLACK_TO_WHITE
    pixels, shape = _pixels(grid, vertical, horizontal)
    pictures = {label: png(_averaged(row, pixels, shape), colors) for label, row in rows.items()}
    if grid.coordinates and len(rows) > 1:
        caption += " Blue is negative and red positive."
    if others := [name for name in grid.dimensions if name not in (vertical, horizontal)]:
        caption += f" Averaged over {', '.join(others)}."
    height, width = shape
    return Gallery(title, pictures, caption.strip(), landscape=width > 1.4 * height)


def plane_of(grid: Grid) -> tuple[str, str]:
    """An image's plane, or the two longest dimensions: the vertical one, then the horizontal."""
    if {"y", "x"} <= {
        name for name, size in zip(grid.dimensions, grid.shape, strict=True) if size > 1
    }:
        return "y", "x"
    longest = np.sort(np.argsort(grid.shape, kind="stable")[-2:])
    first, second = (grid.dimensions[at] for at in longest)
    return (second, first) if first.lower() in _HORIZONTAL_NAMES else (first, second)


def _pixels(grid: Grid, vertical: str, horizontal: str) -> tuple[Array, tuple[int, int]]:
    """Each column's pixel, and the picture's shape. Coordinates rise upwards, as north does."""
    axes = [grid.dimensions.index(name) for name in (vertical, horizontal)]
    sizes = [grid.shape[axis] for axis in axes]
    stride = math.ceil(max(sizes) / _LONGEST_SIDE)
    down, right = (
        grid.flat_indices // math.prod(grid.shape[axis + 1 :]) % grid.shape[axis] // stride
        for axis in axes
    )
    height, width = (math.ceil(size / stride) for size in sizes)
    heights = grid.coordinates.get(vertical)
    if heights is not None and heights.dtype.kind in "iuf" and heights[0] < heights[-1]:
        down = height - 1 - down
    return down * width + right, (height, width)


def _averaged(row: Array, pixels: Array, shape: tuple[int, int]) -> Array:
    """The mean of the values that fall in each pixel, or NaN if none do."""
    totals = np.bincount(pixels, row, math.prod(shape))
    counts = np.bincount(pixels, minlength=math.prod(shape))
    return (totals / np.where(counts > 0, counts, np.nan)).reshape(shape)


def png(values: Array, colors: tuple[tuple[int, int, int], ...], *, scaled: bool = False) -> str:
    """A PNG data URL. Zero is the middle colour, or black in an image with nothing negative."""
    from PIL import Image

    shares = values if scaled else values / (np.nanmax(np.abs(values)) or 1)
    if colors is BLUE_TO_RED or np.nanmin(values) < 0:
        shares = (shares + 1) / 2
    shades = np.nan_to_num(np.round(shares * (_SHADES - 1)), nan=_SHADES).astype(np.uint8)
    steps = np.linspace(0, 2, _SHADES)
    palette = np.transpose([np.interp(steps, (0, 1, 2), part) for part in np.transpose(colors)])
    image = Image.fromarray(shades)
    image.putpalette(palette.astype(np.uint8).tobytes() + bytes(3))
    return data_url(image, transparency=_SHADES)


def data_url(image: Any, **options: Any) -> str:
    """A Pillow image as a PNG that a page can hold."""
    image.save(file := io.BytesIO(), "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
