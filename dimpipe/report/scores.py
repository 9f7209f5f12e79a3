"""Figures of an evaluation: the curve of a sweep, and the table of what was compared."""

from typing import Any

import numpy as np

from dimpipe.evaluation.results import MEASURES, CandidateResult, Evaluation
from dimpipe.evaluation.stability import Stability
from dimpipe.report.figures import (
    PALETTE,
    AxisStyle,
    Figure,
    Plot,
    PlotAxis,
    TableCell,
    TableFigure,
    shortened,
)

_MOST_ROWS = 24
# The baseline is drawn unless that would squeeze the curves into less than this share of the axis.
_LEAST_SHARE = 0.2
# Values that span more than this ratio, in steps that grow, get a logarithmic axis.
_WIDE_RATIO = 50


def score_figures(evaluation: Evaluation) -> list[Figure]:
    """A table of scores, and a curve along the swept number that takes most values."""
    numbers = {address: _numbers(evaluation, address) for address in evaluation.swept}
    along = max(numbers, key=lambda address: len(numbers[address]), default="")
    if len(numbers.get(along, ())) < 2:
        return [_table(evaluation)]
    curve = _curve(evaluation, along, numbers[along])
    shows_all = len(numbers[along]) == len(evaluation.results)
    return [curve] if shows_all and evaluation.learner else [curve, _table(evaluation)]


def _numbers(evaluation: Evaluation, address: str) -> list[float]:
    values: Any = (one.candidate.values.get(address) for one in evaluation.results)
    return sorted({value for value in values if type(value) in (int, float)})


def _curve(evaluation: Evaluation, along: str, values: list[float]) -> Plot:
    """Score against one parameter, with a line for each of the best settings of the others."""
    chosen = evaluation.chosen
    lines: dict[str, list[CandidateResult]] = {}
    for one in sorted(evaluation.ranked, key=lambda one: one is not chosen):
        if type(one.candidate.values.get(along)) in (int, float):
            lines.setdefault(one.candidate.describe(without=along), []).append(one)
    # The accuracy of one test set is shown as a count of rows.
    counts = evaluation.scoring == "accuracy" and len(chosen.splits) == 1
    unit = chosen.splits[0].total if counts else 1
    series = {name: _series(lines[name], along, unit) for name in list(lines)[: len(PALETTE)]}
    extent = np.concatenate([(y - error, y + error) for _, y, error in series.values()], axis=1)
    base = np.nan if chosen.baseline is None else unit * chosen.baseline
    if draws_base := np.ptp(extent) >= _LEAST_SHARE * np.ptp(np.append(extent, base)):
        extent = np.append(extent, base)
    x_axis = PlotAxis.around(along, values, _style(values))
    if counts:
        y_axis = PlotAxis.around(f"Recognised, of {unit:,}", extent, "whole")
    else:
        y_axis = PlotAxis.around(evaluation.scoring, extent)
    title = f"{'Rows recognised' if counts else 'Score'} against {along}"
    plot = Plot(title, x_axis, y_axis, wide=True)
    for color, (name, (x, y, error)) in zip(PALETTE, series.items(), strict=False):
        plot.band(x, y, error, color)
        plot.line(x, y, color)
        if len(series) > 1:
            plot.legend[name] = color
    if chosen.standard_error is not None:
        plot.caption += "Shading is one standard error. "
    if len(series) < len(lines):
        plot.caption += f"The best {len(series)} of {len(lines):,} lines. "
    if chosen.candidate.values.get(along) in values:
        plot.highlight(chosen.candidate.values[along], unit * chosen.score)
        plot.caption += "The chosen setting is marked. "
    if chosen.baseline is not None:
        plot.caption += f"The baseline, of using no column, is {base:,.4g}"
        plot.caption += " (dashed)." if draws_base else "."
    if draws_base:
        plot.level(base)
    return plot


def _series(line: list[CandidateResult], along: str, unit: int) -> tuple[Any, Any, Any]:
    points = [(one.candidate.values[along], one.score, one.standard_error or 0) for one in line]
    x, y, error = np.array(sorted(points)).T
    return x, unit * y, unit * error


def _style(values: list[float]) -> AxisStyle:
    gaps = np.diff(values)
    if values[0] > 0 and values[-1] > _WIDE_RATIO * values[0] and gaps[-1] > 5 * gaps[0]:
        return "log"
    return "whole" if all(isinstance(value, int) for value in values) else "plain"


def _table(evaluation: Evaluation) -> TableFigure:
    """The settings, best first. A long list keeps the chosen one and each candidate's best."""
    ranked, chosen = evaluation.ranked, evaluation.chosen
    wanted = set(list(dict.fromkeys([chosen, *evaluation.leaders, *ranked]))[:_MOST_ROWS])
    shown = [one for one in ranked if one in wanted]
    measures = [key for key in MEASURES if key != evaluation.scoring and not evaluation.learner]
    shown += [evaluation.nested] if evaluation.nested else []
    scores = [one.score for one in shown]
    lowest = min(1.1 * min(scores), 0)
    cells = [
        [
            TableCell(shortened(one.candidate.describe() or one.candidate.name, 72)),
            TableCell(f"{one.score:#.4g}", bar=(one.score - lowest) / (max(scores) - lowest or 1)),
            TableCell(_formatted(one.standard_error, "#.2g")),
            TableCell(_formatted(one.baseline, "#.4g")),
            *(TableCell(_formatted(one.measure(key), ".4g")) for key in measures),
            TableCell(one.width_text),
            TableCell(f"{one.seconds:,.2f}"),
            TableCell(f"{one.passes:,}"),
        ]
        for one in shown
    ]
    score, *others = (key.replace("_", " ").capitalize() for key in (evaluation.scoring, *measures))
    headings = ["", score, "Standard error", "Baseline", *others]
    headings += ["Columns", "Seconds to fit", "Passes"]
    caption = "Seconds and passes add up all folds, and include any work shared with other rows."
    if len(wanted) < len(ranked):
        caption += f" {len(wanted)} of {len(ranked):,} settings; evaluation.csv has them all."
    marked = shown.index(chosen) if evaluation.choosing else None
    return TableFigure("Scores on held-out rows", headings, cells, caption, marked)


def stability_table(stability: Stability) -> TableFigure:
    """The columns that the fits kept most often."""
    frequencies, ever = stability.frequencies, np.count_nonzero(stability.counts)
    shown = np.argsort(-frequencies, kind="stable")[: min(ever, _MOST_ROWS)]
    prefix = "x" if stability.names.dtype.kind in "iu" else ""
    cells = [
        [
            TableCell(shortened(f"{prefix}{stability.names[at]}")),
            TableCell(f"{stability.counts[at]:,} of {stability.n_fits:,}", bar=frequencies[at]),
        ]
        for at in shown
    ]
    caption = (
        "The index is 1 if all fits agree, and 0 for random subsets. Fits that share training rows "
        "agree in part even on noise."
    )
    if len(shown) < ever:
        caption += f" The first {len(shown)} of {ever:,} columns."
    return TableFigure("How often each column was kept", ["Column", "Fits"], cells, caption)


def _formatted(value: float | None, number_format: str) -> str:
    return "" if value is None else format(value, number_format)
