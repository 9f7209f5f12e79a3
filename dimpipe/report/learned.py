"""Draws the figures that a step offers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Components, Correlations, Curve, KeptColumns
from dimpipe.base.step import Step
from dimpipe.report.figures import Figure, Plot, PlotAxis, TableCell, TableFigure, color, shortened
from dimpipe.report.maps import TimeSeries, is_map, map_figures
from dimpipe.report.pictures import gallery, has_pictures

_MOST_PICTURES, _MOST_SPECTRA, _MOST_COLUMNS, _MOST_ROWS = 16, 4, 8, 24
# The letters that fit along an axis.
_TICK_LETTERS = 48
_MOST_KEPT, _MOST_RUNNERS_UP = 50, 10


def step_figures(
    step: Step, series: Callable[[], TimeSeries | None] = lambda: None
) -> Iterator[Figure]:
    """`series` reads the step's scores, which are drawn beside maps."""
    figures, maps = step.figures(), step.grid is not None and is_map(step.grid)
    # A map and its time series must share a line, so a lone curve before them is widened.
    widen = maps and sum(isinstance(one, Curve) and not one.wide for one in figures) == 1
    for offered in figures:
        match offered:
            case Curve():
                yield _curve(step, replace(offered, wide=offered.wide or widen))
            case Components(values, shares) if (grid := step.grid) and is_map(grid):
                yield from map_figures(grid, values, step.get_feature_names_out(), shares, series())
            case Components(values):
                yield from _components(step, values)
            case Correlations(matrix):
                yield _correlations(step, matrix)
            case KeptColumns():
                yield from _kept_columns(step, offered)


def _curve(step: Step, curve: Curve) -> Plot:
    ends = [curve.y] if curve.error is None else [curve.y - curve.error, curve.y + curve.error]
    extent = np.concatenate([*ends, [0] if curve.from_zero else []])
    across = PlotAxis.around(curve.axis_names[0], curve.x, "whole")
    if curve.of_components:
        names = step.get_feature_names_out()
        ticks = _TICK_LETTERS // (len(names[-1]) + 2)
        shown = range(0, len(names), -(-len(names) // ticks))
        across = replace(across, labels={at + 1: shortened(names[at]) for at in shown})
    up = PlotAxis.around(curve.axis_names[1], extent, "percent" if curve.percent else "plain")
    plot = Plot(curve.title, across, up, curve.caption, curve.wide)
    if curve.error is not None:
        plot.band(curve.x, curve.y, curve.error)
    plot.line(curve.x, curve.y)
    if curve.marked is not None:
        plot.highlight(*curve.marked)
    return plot


def _components(step: Step, components: Array) -> Iterator[Figure]:
    """Components as pictures on a grid; or else as a table, and as spectra along a coordinate."""
    names, grid = step.get_feature_names_out(), step.grid
    if grid is not None and has_pictures(grid):
        shown = dict(zip(names[:_MOST_PICTURES], components, strict=False))
        caption = _shown_caption(len(shown), len(names), "components")
        yield gallery("Components", grid, shown, caption)
        return
    along = next(iter(grid.coordinates), None) if grid is not None else None
    if grid is not None and along and (places := grid.along(along)).dtype.kind in "iuf":
        leading, order = components[:_MOST_SPECTRA], np.argsort(places)
        plot = Plot(
            "Components", PlotAxis.around(along, places), PlotAxis.around("Loading", leading)
        )
        plot.wide, plot.caption = True, _shown_caption(len(leading), len(names), "components")
        for number, component in enumerate(leading):
            plot.legend[names[number]] = color(number)
            plot.line(places[order], component[order], color(number))
        yield plot
    yield _loadings(step, components[:_MOST_COLUMNS], names)


def _loadings(step: Step, leading: Array, names: Array) -> TableFigure:
    """The strongest columns of each component, grouped by the one that they load on most."""
    sizes, width = np.abs(leading), leading.shape[1]
    rows = np.arange(width)
    if width > _MOST_ROWS:
        each = _MOST_ROWS // len(leading)
        rows = np.unique([np.argpartition(size, -each)[-each:] for size in sizes])
    strongest = sizes[:, rows].argmax(axis=0)
    rows = rows[np.lexsort((-sizes[:, rows].max(axis=0), strongest))]
    largest = sizes.max() or 1
    number_format = ".2f" if 0.05 < largest < 100 else ".2g"
    cells = [
        [TableCell(_name(step, at))]
        + [
            TableCell(f"{value:z{number_format}}", shade=value / largest)
            for value in leading[:, at]
        ]
        for at in rows
    ]
    caption = _shown_caption(len(leading), len(names), "components")
    if len(rows) < width:
        caption = f"Each component's strongest columns: {len(rows)} of {width:,}. {caption}"
    return TableFigure("Loadings", ["Column", *names[: len(leading)]], cells, caption)


def _correlations(step: Step, matrix: Array) -> TableFigure:
    # A row at a time, since the budget has no room for a copy of the matrix.
    partners = [at + 1 + np.abs(row[at + 1 :]).argmax() for at, row in enumerate(matrix[:-1])]
    values = matrix[np.arange(len(partners)), partners]
    cells = [
        [
            TableCell(f"{_name(step, at)} and {_name(step, partners[at])}"),
            TableCell(f"{values[at]:z.3f}", bar=abs(values[at])),
        ]
        for at in np.argsort(-np.abs(values), kind="stable")[: _MOST_ROWS // 2]
    ]
    caption = "Each column is paired with the later one that it follows most closely."
    return TableFigure("Strong correlations", ["Columns", "Correlation"], cells, caption)


def _kept_columns(step: Step, kept: KeptColumns) -> Iterator[Figure]:
    scores, shown = kept.scores, kept.order[:_MOST_KEPT]
    if step.grid is not None and has_pictures(step.grid):
        support = np.isin(np.arange(len(scores)), kept.order)
        mark = "Red" if step.grid.coordinates else "White"
        pictures = {"kept": support.astype(float)}
        yield gallery("Where the kept columns lie", step.grid, pictures, f"{mark} is kept.")
    others = shown[:0] if kept.runners_up is None else kept.runners_up[:_MOST_RUNNERS_UP]
    # The two tables share one scale, so that their bars can be compared.
    n_kept, shown = len(shown), np.append(shown, others)
    names = [_name(step, at) if kept.names is None else shortened(kept.names[at]) for at in shown]
    sizes = np.nan_to_num(np.abs(scores[shown]), nan=0, posinf=0)
    bars = np.where(np.isinf(scores[shown]), 1, sizes / (sizes.max() or 1))
    cells = [
        [TableCell(name), TableCell(f"{scores[at]:.4g}", bar=bar)]
        for at, name, bar in zip(shown, names, bars, strict=True)
    ]
    caption = kept.caption + _shown_caption(n_kept, len(kept.order), "kept columns")
    headings = ["Column", "Score"]
    yield TableFigure("Kept columns", headings, cells[:n_kept], caption, wide=False)
    if len(others):
        yield TableFigure("The best that were not kept", headings, cells[n_kept:], wide=False)


def _name(step: Step, column: Any) -> str:
    names, grid = step.features.names, step.grid
    if names is not None:
        return shortened(names[column])
    return f"x{column if grid is None else grid.flat_indices[column]}"


def _shown_caption(shown: int, total: int, plural: str) -> str:
    """A caption, if only some are shown."""
    return f"The first {shown} of {total:,} {plural}." if shown < total else ""
