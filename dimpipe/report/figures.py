"""The kinds of figure that the template draws: plots with their axes, tables and galleries."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from dimpipe.arrays.core import Array

AxisStyle = Literal["plain", "whole", "percent", "log"]

_MOST_INTERVALS = 6
_MARGIN = 0.04
PALETTE = (
    *("#2563c9", "#e8710a", "#1a9667", "#d1344b", "#8657c7"),
    *("#8c5a3c", "#e063b4", "#5f6b7a", "#b0a512", "#14aec2"),
)
_LONGEST_LABEL = 44
# A line shows its points as dots up to the first number, and is thinned to the second.
_MOST_DOTS, _MOST_VERTICES = 40, 500


@dataclass(frozen=True)
class PlotAxis:
    title: str
    style: AxisStyle
    low: float
    high: float
    """In the "log" style, both limits are base-10 logarithms."""
    labels: dict[float, str] | None = None
    """The ticks, if they are not round numbers."""

    @classmethod
    def around(cls, title: str, values: ArrayLike, style: AxisStyle = "plain") -> Self:
        """An axis that covers these values, with a margin."""
        spread = np.asarray(values, float).ravel()
        spread = np.log10(spread) if style == "log" else spread
        spread = spread[np.isfinite(spread)]
        low, high = (spread.min(), spread.max()) if len(spread) else (0.0, 1.0)
        margin = _MARGIN * (high - low)
        if margin <= max(1e-9 * abs(high), 1e-300):
            margin = 1 if style == "whole" else 0.05 * abs(high) + 1e-3
        return cls(title, style, float(low - margin), float(high + margin))

    def shares(self, values: ArrayLike) -> Array:
        """How far along the axis each value lies, from 0 to 1."""
        places = np.asarray(values, float)
        places = np.log10(places) if self.style == "log" else places
        return (places - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[float, str]]:
        """Round values along the axis, with their labels."""
        if self.labels is not None:
            return list(self.labels.items())
        least = (self.high - self.low) / _MOST_INTERVALS
        least = max(least, 1) if self.style in ("whole", "log") else least
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        values = [10 ** (at * step) if self.style == "log" else at * step for at in counts]
        if self.style == "percent":
            labels = [
                f"{label}%" for label in distinct_labels([100 * value for value in values], 6)
            ]
        elif self.style == "whole":
            labels = [f"{value:,.0f}" for value in values]
        else:
            labels = distinct_labels(values, 6)
        return list(zip(values, labels, strict=True))


def distinct_labels(values: Sequence[float], digits: int) -> list[str]:
    """The values to this many digits, or to more if two would look the same."""
    labels = [f"{value:,.{digits}g}" for value in values]
    return labels if len(set(labels)) == len(set(values)) else distinct_labels(values, digits + 1)


def color(number: int) -> str:
    """The colour of a series. Past the palette, hues are a golden angle apart."""
    if number < len(PALETTE):
        return PALETTE[number]
    return f"hsl({number * 137.5 % 360:.0f} 62% {(30, 68, 50)[number % 3]}%)"


def shortened(label: object, longest: int = _LONGEST_LABEL) -> str:
    text = str(label)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


@dataclass(frozen=True)
class SvgPath:
    """An SVG path. Its kind is its class in the style sheet."""

    kind: str
    path: str
    color: str


@dataclass
class Plot:
    """An SVG plot. Its methods take data values, and add paths in pixels."""

    title: str
    x: PlotAxis
    y: PlotAxis
    caption: str = ""
    wide: bool = False
    tall: bool = False
    marks: list[SvgPath] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    picture: str = ""
    """The data URL of an image that fills the axes."""
    color_bar: tuple[str, str] | None = None
    """The values of the picture's bluest and reddest."""
    kind = "plot"
    left, top = 70, 12

    @property
    def right(self) -> int:
        return 940 if self.wide else 452

    @property
    def bottom(self) -> int:
        return 440 if self.tall else 250

    def x_pixels(self, values: ArrayLike) -> Array:
        return np.round(self.left + (self.right - self.left) * self.x.shares(values), 1)

    def y_pixels(self, values: ArrayLike) -> Array:
        return np.round(self.bottom - (self.bottom - self.top) * self.y.shares(values), 1)

    def line(self, x: ArrayLike, y: ArrayLike, color: str = PALETTE[0], kind: str = "line") -> None:
        points = self._points(x, y, _MOST_VERTICES)
        self._add(kind, "M" + "L".join(points) if points else "", color)
        if len(points) <= _MOST_DOTS:
            self.dots(x, y, color, "corners")

    def band(self, x: ArrayLike, y: Array, error: Array, color: str = PALETTE[0]) -> None:
        """Shade from `y - error` to `y + error`."""
        upper, lower = (self._points(x, y + sign * error, _MOST_VERTICES) for sign in (1, -1))
        if upper and error.any():
            self._add("band", "M" + "L".join(upper + lower[::-1]) + "Z", color)

    def dots(self, x: ArrayLike, y: ArrayLike, color: str, kind: str = "dots") -> None:
        """Add dots, as SVG strokes of zero length with round ends."""
        self._add(kind, "".join(f"M{point}h0" for point in self._points(x, y)), color)

    def level(self, y: float) -> None:
        """A dashed line across the plot."""
        self._add("guide", f"M{self.left} {self.y_pixels(y)}H{self.right}", PALETTE[7])

    def highlight(self, x: float, y: float) -> None:
        self._add("guide", f"M{self.x_pixels(x)} {self.bottom}V{self.y_pixels(y)}", PALETTE[3])
        self.dots([x], [y], PALETTE[3], "chosen")

    def _points(self, x: ArrayLike, y: ArrayLike, most: int | None = None) -> list[str]:
        places = np.column_stack([self.x_pixels(x), self.y_pixels(y)])
        places = places[np.isfinite(places).all(axis=1)]
        if most and len(places) > most:
            places = places[np.linspace(0, len(places) - 1, most).round().astype(int)]
        return [f"{a:g} {b:g}" for a, b in places.tolist()]

    def _add(self, kind: str, path: str, color: str) -> None:
        if path:
            self.marks.append(SvgPath(kind, path, color))


@dataclass(frozen=True)
class TableCell:
    text: str
    shade: float | None = None
    """From -1 to 1, for a colour behind the text."""
    bar: float | None = None
    """From 0 to 1, for a bar beside it."""


@dataclass(frozen=True)
class TableFigure:
    title: str
    headings: list[str]
    rows: list[list[TableCell]]
    caption: str = ""
    chosen: int | None = None
    wide: bool = True
    kind = "table"


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: dict[str, str]
    """Data URLs, by label."""
    caption: str = ""
    landscape: bool = False
    wide = True
    kind = "gallery"


Figure = Plot | TableFigure | Gallery
