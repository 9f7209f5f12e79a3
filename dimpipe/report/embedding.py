"""The reduced rows as points, coloured by their labels."""

from collections import Counter
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.report.axes import Axis, told_apart
from dimpipe.report.figures import Plot, colour
from dimpipe.report.sample import Sample
from dimpipe.storage.labels import as_text

_MOST_CLASSES = 40
_GREY = "#b8bec8"
_RAMP = ("#46307e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0d239", "#e9c716")
# Classes are drawn in turns, so that the last does not hide the others.
_TURNS = 8


def embedding(sample: Sample, names: list[str]) -> Plot:
    if sample.points.shape[1] == 1:
        x, y = sample.positions, sample.points[:, 0]
        axes = Axis.around("Row", x, "whole"), Axis.around(names[0], y)
    else:
        x, y = sample.points.T
        axes = Axis.around(names[0], x), Axis.around(names[1], y)
    plot = Plot("The reduced rows", *axes, caption=sample.how, wide=True, tall=True)
    colours = np.full(len(x), colour(0), object)
    if sample.labels is not None:
        colours, plot.legend = _coloured(sample.labels)
    for turn in np.array_split(np.arange(len(x)), _TURNS):
        for shade in dict.fromkeys(colours[turn]):
            alike = turn[colours[turn] == shade]
            plot.dots(x[alike], y[alike], shade)
    return plot


def _coloured(labels: Array) -> tuple[Array, dict[str, str]]:
    """Each point's colour, and the legend."""
    numeric = labels.dtype.kind in "iuf"
    if numeric and len(distinct := np.unique(labels[np.isfinite(labels)])) > _MOST_CLASSES:
        return _ramp(labels)
    words = [str(word) for word in as_text(labels)]
    common = [word for word, _ in Counter(words).most_common(_MOST_CLASSES) if word]
    ordered = as_text(distinct).tolist() if numeric else sorted(common)
    legend = {word: colour(number) for number, word in enumerate(ordered)}
    colours = np.array([legend.get(word, _GREY) for word in words], object)
    return colours, legend | ({"(other or none)": _GREY} if (colours == _GREY).any() else {})


def _ramp(values: Array) -> tuple[Array, dict[str, str]]:
    """As many rows in each shade."""
    known = np.isfinite(values)
    edges = np.unique(np.quantile(values[known], np.linspace(0, 1, len(_RAMP) + 1)))
    shades = np.array(_RAMP, object)[np.searchsorted(edges[1:-1], values, "right")]
    spans = (f"{low} to {high}" for low, high in pairwise(told_apart(edges.tolist(), 4)))
    return np.where(known, shades, _GREY), dict(zip(spans, _RAMP, strict=False))
