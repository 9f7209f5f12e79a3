"""What the survey is made of. Every function here runs in a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# A scaled-down input keeps this many rows, so that every method has enough.
FEWEST_ROWS = 240


@dataclass(frozen=True)
class Input:
    name: str
    """Of its folder."""
    title: str
    """For the table: its shape, and what is special about it."""
    rows: int
    write: Callable[[Path, int], None]
    """Writes that many rows into a folder."""
    section: Callable[[Path], dict[str, Any]]
    """A job's `input` section for that folder."""
    load: Callable[[Path], tuple[Any, Any]]
    """The rows and the target (or None) in memory, by the quickest way that a peer has."""

    def rows_at(self, scale: float) -> int:
        return max(round(self.rows * scale), min(self.rows, FEWEST_ROWS))


@dataclass(frozen=True)
class Peer:
    name: str
    build: Callable[[], Any]
    """Returns something with `fit(x, y)` and, if it can place new rows, `transform(x)`."""
    rows_from_fit: bool = False
    """Its fit finds the rows anyway, so `fit_transform` is timed as the fit."""


@dataclass(frozen=True)
class Fitted:
    """What a judge sees of one contestant."""

    x: Any
    y: Any
    rows: Any
    """From `fit_transform` or `transform`; None if it gives none."""
    model: Any
    """dimpipe's last step, the folder of its result if the trial has `sections`, or the peer."""


@dataclass(frozen=True)
class Measure:
    name: str
    judge: Callable[[Fitted], float]


@dataclass(frozen=True)
class Trial:
    name: str
    title: str
    input: Input
    steps: list[Any]
    """As in a job."""
    peer: Peer | None
    measure: Measure
    from_file: bool = False
    """In Python, time the reading too. Otherwise both sides are handed arrays in memory."""
    commands: bool = True
    """Also time `dimpipe run` and `dimpipe apply`."""
    sections: dict[str, Any] = field(default_factory=dict)
    """More of a job, such as `sweep`. The fit in Python is then a whole `dimpipe.run`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """More of a job for `dimpipe run` alone, such as `evaluate: false`."""

    def job(self, folder: Path) -> dict[str, Any]:
        return {"input": self.input.section(folder), "steps": self.steps, **self.sections}
