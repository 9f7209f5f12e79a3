"""The density of all the reduced rows, as a picture inside a plot."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.report.embedding import RowSample, coloring_of, empty_plot
from dimpipe.report.figures import Plot, PlotAxis
from dimpipe.storage.paths import AnyPath
from dimpipe.storage.source import Source
from dimpipe.storage.zarr.source import rows_source
from dimpipe.storage.zarr.stores import open_zarr

# A cell is as many pixels wide as there are limits here above the number of rows, plus one.
_FINER_FROM = (10_000, 150_000)
# The opacity of a cell with one row; and the share of the occupied cells that are not opaque.
_FAINTEST, _TRANSLUCENT = 0.4, 0.95
_BAND = 2**16


def density_plot(
    path: AnyPath, columns: Array, names: list[str], labels: Array | None, sample: RowSample
) -> Plot:
    """Reads the written rows twice: for their range, and to count them. `sample` sets the legend.

    A cell has the mean colour of its rows, and its opacity grows as the logarithm of their count.
    """
    source = rows_source(open_zarr(path), str(path))
    rows = source.shape[0]
    ends = np.vstack([[band.min(axis=0), band.max(axis=0)] for _, band in _bands(source, columns)])
    x, y = map(PlotAxis.around, names, ends.T)
    plot = empty_plot(x, y, f"All {rows:,} rows. Stronger colour means more of them.")
    side = 1 + sum(rows < limit for limit in _FINER_FROM)
    height, width = (plot.bottom - plot.top) // side, (plot.right - plot.left) // side
    coloring = coloring_of(sample.labels)
    # Each cell's sums of red, green and blue, and its count.
    palette = np.array([[*_rgb(shade), 1] for shade in coloring.shades], float)
    sums, used = np.zeros((4, height * width)), np.zeros(len(palette), bool)
    for span, band in _bands(source, columns):
        across, down = x.shares(band[:, 0]) * width, (1 - y.shares(band[:, 1])) * height
        cells = down.astype(np.intp) * width + across.astype(np.intp)
        codes = np.zeros(len(cells), np.intp) if labels is None else coloring.codes(labels[span])
        used[codes] = True
        for total, channel in zip(sums, palette.T, strict=True):
            total += np.bincount(cells, channel[codes], len(total))
    return replace(plot, picture=_png(sums.reshape(4, height, width)), legend=coloring.legend(used))


def _bands(source: Source, columns: Array) -> Iterator[tuple[slice, Array]]:
    height, workspace = source.chunk_shape[0], Workspace()
    for top in range(0, source.shape[0], height):
        values = source.read_rows(slice(top, top + height), workspace)
        for first in range(0, values.shape[0], _BAND):
            band = as_dense(values[first : first + _BAND][:, columns])
            yield slice(top + first, top + first + len(band)), np.asfortranarray(band)


def _rgb(shade: str) -> tuple[int, ...]:
    from PIL import ImageColor

    return ImageColor.getrgb(shade.replace(" ", ","))


def _png(sums: Array) -> str:
    from PIL import Image

    counts = sums[3]
    logs = np.log(np.maximum(counts, 1))
    densest = max(np.quantile(logs[counts > 0], _TRANSLUCENT), np.log(2))
    opacity = (counts > 0) * (_FAINTEST + (1 - _FAINTEST) * np.minimum(logs / densest, 1))
    pixels = np.dstack([*sums[:3] / np.maximum(counts, 1), 255 * opacity])
    Image.fromarray(pixels.round().astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
