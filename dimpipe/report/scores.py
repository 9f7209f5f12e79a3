"""Figures of an evaluation: the curve of a sweep, and the table of what was compared."""

from typing import Any

import numpy as np

from dimpipe.evaluation.results import MEASURES, Evaluation, Setting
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
# Values that span more than this ratio, in steps that grow, get a logarithmic axis.
_WIDE_RATIO = 50


def score_figures(evaluation: Evaluation) -> list[Figure]:
    """A curve goes along the swept number that takes most values."""
    numbers = {address: _numbers(evaluation, address) for address in evaluation.swept}
    along = max(numbers, key=lambda address: len(numbers[address]), default="")
    if len(numbers.get(along, ())) < 2:
        return [_table(evaluation)]
    curve = _curve(evaluation, along, numbers[along])
    shows_all = len(numbers[along]) == len(evaluation.settings)
    return [curve] if shows_all and evaluation.learner else [curve, _table(evaluation)]


def _numbers(evaluation: Evaluation, address: str) -> list[float]:
    values: Any = (one.candidate.values.get(address) for one in evaluation.settings)
    return sorted({value for value in values if type(value) in (int, float)})


def _curve(evaluation: Evaluation, along: str, values: list[float]) -> Plot:
    """With a line for each of the best choices of everything else."""
    chosen = evaluation.chosen
    lines: dict[str, list[Setting]] = {}
    for one in sorted(evaluation.ranked, key=lambda one: one is not chosen):
        if type(one.candidate.values.get(along)) in (int, float):
            lines.setdefault(one.candidate.describe(without=along), []).append(one)
    counts = evaluation.scoring == "accuracy" and len(chosen.outcomes) == 1
    unit = chosen.outcomes[0].total if counts else 1
    series = {name: _series(lines[name], along, unit) for name in list(lines)[: len(PALETTE)]}
    reach = np.concatenate(
        [y + sign * error for _, y, error in series.values() for sign in (-1, 1)]
    )
    title = f"Recognised, of {unit:,}" if counts else evaluation.scoring
    axes = (
        PlotAxis.around(along, values, _style(values)),
        PlotAxis.around(title, reach, "whole" if counts else "plain"),
    )
    plot = Plot(f"{'Rows recognised' if counts else 'Score'} against {along}", *axes, wide=True)
    for colour, (name, (x, y, error)) in zip(PALETTE, series.items(), strict=False):
        plot.band(x, y, error, colour)
        plot.line(x, y, colour)
        plot.legend |= {name: colour} if len(series) > 1 else {}
    plot.caption = "Shading is one standard error. " * (chosen.standard_error is not None)
    plot.caption += f"The best {len(series)} of {len(lines):,} lines. " * (len(series) < len(lines))
    if chosen.candidate.values.get(along) in values:
        plot.point_out(chosen.candidate.values[along], unit * chosen.score)
        plot.caption += "The chosen setting is marked. "
    if chosen.baseline is not None:
        plot.caption += f"The baseline, of using no column, is {unit * chosen.baseline:,.4g}."
    return plot


def _series(line: list[Setting], along: str, unit: int) -> tuple[Any, Any, Any]:
    points = [(one.candidate.values[along], one.score, one.standard_error or 0) for one in line]
    x, y, error = np.array(sorted(points)).T
    return x, unit * y, unit * error


def _style(values: list[float]) -> AxisStyle:
    gaps = np.diff(values)
    if values[0] > 0 and values[-1] > _WIDE_RATIO * values[0] and gaps[-1] > 5 * gaps[0]:
        return "log"
    return "whole" if all(isinstance(value, int) for value in values) else "plain"


def _table(evaluation: Evaluation) -> TableFigure:
    """Best first. Of many settings, the chosen one and each candidate's best are surely shown."""
    ranked, chosen = evaluation.ranked, evaluation.chosen
    wanted = set(list(dict.fromkeys([chosen, *evaluation.leaders, *ranked]))[:_MOST_ROWS])
    shown = [one for one in ranked if one in wanted]
    measures = [key for key in MEASURES if key != evaluation.scoring and not evaluation.learner]
    lowest = min(1.1 * shown[-1].score, 0)
    cells = [
        [
            TableCell(shortened(one.candidate.describe() or one.candidate.name, 72)),
            TableCell(
                f"{one.score:#.4g}", bar=(one.score - lowest) / (shown[0].score - lowest or 1)
            ),
            TableCell(_spelled(one.standard_error, "#.2g")),
            TableCell(_spelled(one.baseline, "#.4g")),
            *(TableCell(_spelled(one.measure(key), ".4g")) for key in measures),
            TableCell(one.width),
            TableCell(f"{row['seconds']:,.2f}"),
            TableCell(f"{row['passes']:,}"),
        ]
        for one, row in ((one, one.row()) for one in shown)
    ]
    titles = [key.replace("_", " ").capitalize() for key in (evaluation.scoring, *measures)]
    headings = [
        "",
        titles[0],
        "Standard error",
        "Baseline",
        *titles[1:],
        "Columns",
        "Seconds to fit",
        "Passes",
    ]
    caption = "Seconds and passes add up all folds, and include any work shared with other rows."
    if len(shown) < len(ranked):
        caption += f" {len(shown)} of {len(ranked):,} settings; evaluation.csv has them all."
    marked = shown.index(chosen) if evaluation.choosing else None
    return TableFigure("Scores on held-out rows", headings, cells, caption, marked)


def _spelled(value: float | None, spelling: str) -> str:
    return "" if value is None else format(value, spelling)
