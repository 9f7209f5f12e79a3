"""The kinds of figure that the template can draw, with their geometry worked out."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from dimpipe.arrays.core import Array
from dimpipe.report.axes import Axis

PALETTE = (
    *("#2563c9", "#e8710a", "#1a9667", "#d1344b", "#8657c7"),
    *("#8c5a3c", "#e063b4", "#5f6b7a", "#b0a512", "#14aec2"),
)
_LONGEST_LABEL = 44
# Past these, dots on a line run together, and so do its corners.
_MOST_DOTS, _MOST_CORNERS = 40, 500


def colour(number: int) -> str:
    """Past the palette, hues a golden angle apart."""
    if number < len(PALETTE):
        return PALETTE[number]
    return f"hsl({number * 137.5 % 360:.0f} 62% {(30, 68, 50)[number % 3]}%)"


def shortened(label: object, longest: int = _LONGEST_LABEL) -> str:
    text = str(label)
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


@dataclass(frozen=True)
class Mark:
    """An SVG path. Its kind is its class in the style sheet."""

    kind: str
    path: str
    colour: str


@dataclass
class Plot:
    title: str
    x: Axis
    y: Axis
    caption: str = ""
    wide: bool = False
    tall: bool = False
    marks: list[Mark] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    kind = "plot"
    left, top = 70, 12

    @property
    def right(self) -> int:
        return 940 if self.wide else 452

    @property
    def bottom(self) -> int:
        return 440 if self.tall else 250

    def across(self, values: ArrayLike) -> Array:
        return np.round(self.left + (self.right - self.left) * self.x.shares(values), 1)

    def up(self, values: ArrayLike) -> Array:
        return np.round(self.bottom - (self.bottom - self.top) * self.y.shares(values), 1)

    def line(self, x: ArrayLike, y: ArrayLike, colour: str = PALETTE[0]) -> None:
        points = self._points(x, y, _MOST_CORNERS)
        self._add("line", "M" + "L".join(points) if points else "", colour)
        if len(points) <= _MOST_DOTS:
            self.dots(x, y, colour, "corners")

    def band(self, x: ArrayLike, y: Array, error: Array, colour: str = PALETTE[0]) -> None:
        upper, lower = (self._points(x, y + sign * error, _MOST_CORNERS) for sign in (1, -1))
        if upper and error.any():
            self._add("band", "M" + "L".join(upper + lower[::-1]) + "Z", colour)

    def dots(self, x: ArrayLike, y: ArrayLike, colour: str, kind: str = "dots") -> None:
        """Strokes of no length, whose round ends are the dots."""
        self._add(kind, "".join(f"M{point}h0" for point in self._points(x, y)), colour)

    def point_out(self, x: float, y: float) -> None:
        self._add("guide", f"M{self.across(x)} {self.bottom}V{self.up(y)}", PALETTE[3])
        self.dots([x], [y], PALETTE[3], "chosen")

    def _points(self, x: ArrayLike, y: ArrayLike, most: int | None = None) -> list[str]:
        places = np.column_stack([self.across(x), self.up(y)])
        places = places[np.isfinite(places).all(axis=1)]
        if most and len(places) > most:
            places = places[np.linspace(0, len(places) - 1, most).round().astype(int)]
        return [f"{a:g} {b:g}" for a, b in places.tolist()]

    def _add(self, kind: str, path: str, colour: str) -> None:
        if path:
            self.marks.append(Mark(kind, path, colour))


@dataclass(frozen=True)
class Cell:
    text: str
    shade: float | None = None
    """From -1 to 1, for a colour behind the text."""
    bar: float | None = None
    """From 0 to 1, for a bar beside it."""


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[Cell]]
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


Figure = Plot | Table | Gallery
