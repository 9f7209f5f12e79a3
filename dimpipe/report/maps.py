"""Components that lie on a map, each beside its scores over time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.report.figures import Plot, PlotAxis, shortened
from dimpipe.report.pictures import BLUE_TO_RED, has_pictures, plane_of, png
from dimpipe.storage.labels import as_text, is_long
from dimpipe.storage.paths import AnyPath
from dimpipe.storage.zarr.source import rows_source
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.units import MB

MOST_MAPS = 10
# To read more stored scores than this again would slow the job.
_MOST_READ = 256 * MB
# A longer series is drawn as the means and the ranges of this many stretches.
_MOST_POINTS = 240
_MOST_TICKS = 5
# The lengths of a date's text down to its year, month, day, minute and second.
_DATE_LENGTHS = (4, 7, 10, 16, 19)


def is_map(grid: Grid) -> bool:
    return has_pictures(grid) and bool(grid.coordinates or grid.find("latitude"))


@dataclass(frozen=True, eq=False)
class TimeSeries:
    """The leading scores, with a row for each stretch of time."""

    axis: PlotAxis
    times: Array
    means: Array
    lows: Array
    highs: Array
    caption: str

    @classmethod
    def of(cls, path: AnyPath, rows: Dataset) -> Self | None:
        """Of the rows that `write_rows` left at `path`, if they have a time."""
        count, width = rows.shape
        if is_long(count) or 8 * count * width > _MOST_READ or not (found := _time_of(rows)):
            return None
        name, time = found
        order = np.argsort(places := np.ma.getdata(time.values[:]), kind="stable")
        size = -(-count // _MOST_POINTS) if count > 2 * _MOST_POINTS else 1
        stretches = np.argsort(order) // size
        shape = stretches.max() + 1, min(width, MOST_MAPS)
        sums, lows, highs = np.zeros(shape), np.full(shape, np.inf), np.full(shape, -np.inf)
        source, workspace = rows_source(open_zarr(path), str(path)), Workspace()
        for start in range(0, count, height := source.chunk_shape[0]):
            band = slice(start, min(start + height, count))
            scores = as_dense(source.read_rows(band, workspace))[:, :MOST_MAPS]
            for combine, found_so_far in ((np.add, sums), (np.minimum, lows), (np.maximum, highs)):
                combine.at(found_so_far, stretches[band], scores.astype(float))
        places, sizes = places.astype(float), np.bincount(stretches)
        axis = PlotAxis.around(shortened(name), places)
        if time.kind == "date":
            axis = replace(axis, labels=_date_ticks(time, places, order))
        caption = f"The mean and the range of every {size:,} rows." if size > 1 else ""
        times = np.bincount(stretches, places) / sizes
        return cls(axis, times, sums / sizes[:, None], lows, highs, caption)

    def plot(self, at: int, name: str) -> Plot:
        low, high = self.lows[:, at], self.highs[:, at]
        plot = Plot(f"{name} over time", self.axis, PlotAxis.around("Score", [low, high]))
        plot.caption = self.caption
        plot.band(self.times, (high + low) / 2, (high - low) / 2)
        plot.line(self.times, self.means[:, at], kind="thin")
        return plot


def _time_of(rows: Dataset) -> tuple[str, Annotation] | None:
    stated = rows.obs.opened(name for name in (*rows.own_obs, *rows.carried) if name in rows.obs)
    for name, one in stated.items():
        marked = one.kind == "number" and one.attributes.get("axis") == "T"
        if (one.kind == "date" or marked) and not one.gaps().any():
            return name, one
    return None


def _date_ticks(time: Annotation, places: Array, order: Array) -> dict[float, str]:
    """Ticks at the first rows of years, or of months or days if there are too few of those."""
    sample = order[:: max(len(order) // 2000, 1)]
    texts = time.select(sample).texts()
    for length in _DATE_LENGTHS:
        labels, firsts = np.unique([text[:length] for text in texts], return_index=True)
        if len(labels) > 3:
            break
    shown = slice(None, None, -(-len(labels) // (_MOST_TICKS if length <= 10 else 3)))
    return dict(zip(places[sample[firsts[shown]]].tolist(), labels[shown].tolist(), strict=True))


def map_figures(
    grid: Grid, components: Array, names: Array, shares: Array | None, series: TimeSeries | None
) -> Iterator[Plot]:
    """A map of each of the leading components, and after each its time series."""
    vertical, horizontal = plane_of(grid)
    others = [name for name in grid.dimensions if name not in (vertical, horizontal)]
    shown = np.ones(components.shape[1], bool)
    for name in others:
        shown &= grid.along(name) == grid.along(name)[0]
    layer = ", ".join(f"{name} {shortened(as_text(grid.along(name)[:1])[0])}" for name in others)
    across, columns, right = _raster(grid, horizontal, shown, 382)
    up, rows, down = _raster(grid, vertical, shown, 238)
    for at, component in enumerate(components[:MOST_MAPS]):
        cells = np.full([grid.shape[grid.dimensions.index(one)] for one in plane_of(grid)], np.nan)
        cells[rows, columns] = component[shown]
        largest = float(np.abs(component[shown]).max()) or 1.0
        share = "" if shares is None else f": {shares[at]:.1%} of the variance"
        plot = Plot(f"{names[at]}{share}", across, up, f"At {layer}." if layer else "")
        plot.picture = png(cells[np.ix_(down[::-1], right)] / largest, BLUE_TO_RED, scaled=True)
        plot.color_bar = f"{-largest:.2g}", f"{largest:.2g}"
        if at + 1 == MOST_MAPS < len(components):
            plot.caption += f" The first {MOST_MAPS} of {len(components):,} components."
        yield plot
        if series is not None:
            yield series.plot(at, names[at])


def _raster(grid: Grid, name: str, shown: Array, pixels: int) -> tuple[PlotAxis, Array, Array]:
    """An axis over the shown cells, their indices along it, and the index nearest each pixel."""
    dimension = grid.dimensions.index(name)
    indices = np.unravel_index(grid.flat_indices[shown], grid.shape)[dimension]
    places = grid.coordinates.get(name)
    if places is None or places.dtype.kind not in "iuf" or not np.isfinite(places).all():
        places = np.arange(grid.shape[dimension])
    places = places.astype(float)
    if grid.find("longitude") == name and len(used := np.unique(places[indices])) > 1:
        # A region that crosses the end of the file's longitudes is drawn in one piece.
        widest = np.diff(used).argmax()
        if used[widest + 1] - used[widest] > 2 * (used[0] + 360 - used[-1]) > 0:
            places = np.where(places > used[widest], places - 360, places)
    margin = float(np.median(np.diff(np.sort(places)))) / 2 or 0.5
    low, high = places[indices].min() - margin, places[indices].max() + margin
    centers = low + (np.arange(pixels) + 0.5) * (high - low) / pixels
    order = np.argsort(places)
    nearest = order[np.searchsorted((places[order][1:] + places[order][:-1]) / 2, centers)]
    units = grid.attributes.get(name, {}).get("units", "").replace("_", " ")
    title = shortened(f"{name} ({units})" if units else name)
    return PlotAxis(title, "plain", float(low), float(high)), indices, nearest
