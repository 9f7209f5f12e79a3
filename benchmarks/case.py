"""What a benchmark is made of: an input, the contestants that work on it, and a quality measure."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

STAGES = ("fit", "transform", "run", "apply")
"""What is timed: two calls in Python, and two whole processes."""


@dataclass(frozen=True)
class Input:
    name: str
    """Its folder is `NAME-SCALE`."""
    title: str
    write: Callable[[Path, float], None]
    """Writes the data and any oracle's answer into a folder, at a share of the full size."""


@dataclass(frozen=True)
class Outcome:
    """What one run of a contestant gave."""

    answer: Any = None
    """For the measure: the fitted model, or plain numbers. None is not judged."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By stage. If there are none, the whole process is timed as `run`."""
    passes: int | None = None
    rows: Any = None
    """The transformed rows, for the measure."""
    peak: int | None = None
    """Resident bytes. By default, the peak of the process when the contestant returns."""


@dataclass(frozen=True)
class Measure:
    name: str
    judge: Callable[[Outcome, Path], float]
    """A function of an outcome and the input's folder."""


@dataclass(frozen=True)
class Contestant:
    """Runs in a fresh process. `contestants.py` has the kinds."""

    name: str
    """Starts with "dimpipe" unless this is a peer, which runs in the peers' Python."""

    def run(self, folder: Path, output: Path) -> Outcome:
        """Works on the input in `folder`. `output` is an empty folder."""
        raise NotImplementedError


def is_peer(name: str) -> bool:
    return not name.startswith("dimpipe")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    input: Input
    measure: Measure | None
    contestants: list[Contestant]
    """dimpipe first."""
    job: dict[str, Any] | None = None
    """In the survey, dimpipe's job without input and output. Tests look here for every step."""
