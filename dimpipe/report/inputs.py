"""Figures of what was read: the balance of the classes, and the columns that were left out."""

from collections.abc import Iterator

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.errors import LeftOut
from dimpipe.report.figures import Figure, TableCell, TableFigure, shortened
from dimpipe.storage.labels import as_text
from dimpipe.storage.tally import Tally, tally

_MOST_CLASSES, _MOST_LEFT_OUT = 12, 50


def input_figures(data: Dataset, *, classifies: bool) -> Iterator[Figure]:
    if classifies and (classes := tally(data.counted_rows().target)) is not None:
        yield _class_balance(classes, weighted=data.weights is not None)
    notices = [notice for notice in data.notices if isinstance(notice, LeftOut)]
    if reasons := {column: notice.why for notice in notices for column in notice.columns}:
        yield _left_out(reasons)


def _class_balance(classes: Tally, *, weighted: bool) -> TableFigure:
    """From the commonest class down. A long list keeps both its ends."""
    counts, names = classes.counts, as_text(classes.values)
    shown, caption = np.argsort(-counts, kind="stable"), ""
    if len(shown) > _MOST_CLASSES:
        half = _MOST_CLASSES // 2
        shown = np.append(shown[:half], shown[-half:])
        caption = f"The {half} commonest and the {half} rarest of {len(counts):,} classes. "
    cells = [
        [
            TableCell(shortened(names[at])),
            TableCell(f"{counts[at]:,}"),
            TableCell(f"{100 * counts[at] / counts.sum():.3g}%", bar=counts[at] / counts.max()),
        ]
        for at in shown
    ]
    caption += "Each row counts once, whatever its weight." if weighted else ""
    return TableFigure("Class balance", ["Class", "Rows", "Share"], cells, caption, wide=False)


def _left_out(reasons: dict[str, str]) -> TableFigure:
    shown = list(reasons.items())[:_MOST_LEFT_OUT]
    cells = [[TableCell(shortened(column)), TableCell(shortened(why))] for column, why in shown]
    caption = f"The first {len(shown)} of {len(reasons):,}." if len(shown) < len(reasons) else ""
    return TableFigure("Left out on reading", ["Column", "Why"], cells, caption, wide=False)
