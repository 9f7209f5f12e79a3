"""What a fitted step offers for export and for the report. These say what to show, not how."""

from dataclasses import dataclass

import numpy as np

from dimpipe.arrays.core import Array

Columns = dict[str, Array]


@dataclass(frozen=True, eq=False)
class ModelTable:
    """Something that a step learned, as `dimpipe export --what` writes it."""

    labels: Columns
    """The columns that say what a row is."""
    values: Columns


@dataclass(frozen=True, eq=False)
class Curve:
    """A line plot, whose `x` is whole numbers."""

    title: str
    axis_names: tuple[str, str]
    x: Array
    y: Array
    error: Array | None = None
    marked: tuple[float, float] | None = None
    caption: str = ""
    percent: bool = False
    from_zero: bool = False
    wide: bool = False
    of_components: bool = False
    """Whether `x` counts the output's columns from 1, so that their names can stand for it."""


@dataclass(frozen=True, eq=False)
class Components:
    """Components x input columns, shown as images, spectra or a table, as the columns allow."""

    values: Array
    shares: Array | None = None
    """Of the variance."""


@dataclass(frozen=True, eq=False)
class Correlations:
    """A correlation matrix, shown as a heat map."""

    matrix: Array


@dataclass(frozen=True, eq=False)
class KeptColumns:
    """The columns that a selector kept, with their scores."""

    order: Array
    """The kept columns' numbers, in the order in which to list them."""
    scores: Array
    """One for each input column."""
    caption: str = ""
    names: Array | None = None
    """Those of the input columns, if a category stands as one for all its indicators."""
    runners_up: Array | None = None
    """The numbers of the other columns that have a score, from the best down."""


StepFigure = Curve | Components | Correlations | KeptColumns


def variance_curves(ratios: Array) -> list[StepFigure]:
    """Each component's share of the variance, and their running total."""
    if len(ratios) < 2:
        return []
    counts, share = np.arange(1, len(ratios) + 1), "Share of the variance"
    lines = (
        ("Variance of each component", "Component", ratios),
        ("Cumulative variance", "Last component kept", np.cumsum(ratios)),
    )
    return [
        Curve(
            title, (across, share), counts, values, percent=True, from_zero=True, of_components=True
        )
        for title, across, values in lines
    ]
