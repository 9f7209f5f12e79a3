"""The density of all the reduced rows, as a picture inside a plot."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.engine.bands import sum_spans
from dimpipe.engine.executor import capacity
from dimpipe.report.embedding import Coloring, RowSample, coloring_of, empty_plot
from dimpipe.report.figures import Plot, PlotAxis
from dimpipe.report.pictures import data_url
from dimpipe.storage.labels import is_long
from dimpipe.storage.paths import AnyPath
from dimpipe.storage.source import Source
from dimpipe.storage.zarr.source import rows_source
from dimpipe.storage.zarr.stores import open_zarr

# A cell is 3 pixels wide, and 1 narrower from each of these numbers of rows.
_FINER_FROM = (10_000, 150_000)
# The opacity of a cell with one row; and the share of the occupied cells that are not opaque.
_FAINTEST, _TRANSLUCENT = 0.4, 0.95
_BAND = 2**16
# Each task holds a chunk and a picture, so the budget has room for only a few.
_TASKS_PER_WORKER = 2


def density_plot(
    path: AnyPath, columns: Array, names: list[str], labels: Array | None, sample: RowSample
) -> Plot:
    """Reads the written rows twice: for their range, and to count them. `sample` sets the legend.

    A cell has the mean colour of its rows, and its opacity grows as the logarithm of their count.
    """
    source = rows_source(open_zarr(path), str(path))
    rows = source.shape[0]
    ends = np.vstack(_summed(partial(_extremes, source, columns), source))
    x, y = map(PlotAxis.around, names, ends.T)
    plot = empty_plot(x, y, f"All {rows:,} rows. Stronger colour means more of them.")
    side = 1 + sum(rows < limit for limit in _FINER_FROM)
    shape = (plot.bottom - plot.top) // side, (plot.right - plot.left) // side
    coloring = coloring_of(sample.labels)
    found = _summed(partial(_cell_sums, source, columns, labels, coloring, (x, y), shape), source)
    sums, used = np.split(found, [-len(coloring.shades)])
    return replace(plot, picture=_png(sums.reshape(4, *shape)), legend=coloring.legend(used > 0))


def _summed(function: Callable[[slice], Any], source: Source) -> Any:
    """The sum of `function` over spans of whole chunks. The workers read long results."""
    rows, height = source.shape[0], source.chunk_shape[0]
    if not is_long(rows):
        return function(slice(0, rows))
    tasks = capacity().workers * min(capacity().threads, _TASKS_PER_WORKER)
    edges = np.unique(np.linspace(0, -(-rows // height), tasks + 1).astype(int)) * height
    spans = [slice(start, min(stop, rows)) for start, stop in pairwise(edges.tolist())]
    return sum_spans(function, spans, label="drawing the rows", small=False)


def _extremes(source: Source, columns: Array, rows: slice) -> list[Array]:
    bands = _bands(source, columns, rows)
    ends = np.vstack([[band.min(axis=0), band.max(axis=0)] for _, band in bands])
    return [ends.min(axis=0), ends.max(axis=0)]


def _cell_sums(
    source: Source,
    columns: Array,
    labels: Array | None,
    coloring: Coloring,
    axes: tuple[PlotAxis, PlotAxis],
    shape: tuple[int, int],
    rows: slice,
) -> Array:
    """The cells' sums of red, of green and of blue; their counts; and 1 for each shade in use."""
    (x, y), (height, width) = axes, shape
    palette = np.array([[*_rgb(shade), 1] for shade in coloring.shades], float)
    found = np.zeros(4 * height * width + len(palette))
    sums, used = found[: -len(palette)].reshape(4, -1), found[-len(palette) :]
    for span, band in _bands(source, columns, rows):
        across, down = x.shares(band[:, 0]) * width, (1 - y.shares(band[:, 1])) * height
        cells = down.astype(np.intp) * width + across.astype(np.intp)
        codes = np.zeros(len(cells), np.intp) if labels is None else coloring.codes(labels[span])
        used[codes] = 1
        for total, channel in zip(sums, palette.T, strict=True):
            total += np.bincount(cells, channel[codes], len(total))
    return found


def _bands(source: Source, columns: Array, rows: slice) -> Iterator[tuple[slice, Array]]:
    height, workspace = source.chunk_shape[0], Workspace()
    for top in range(rows.start, rows.stop, height):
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
    return data_url(Image.fromarray(pixels.round().astype(np.uint8)))
