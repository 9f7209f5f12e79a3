"""What a benchmark is made of. Every function here runs in a process of its own.

A module of cases lists them as `CASES`, and imports libraries only inside its functions, so that
no contestant pays for another's.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Outcome:
    answer: Any
    """Plain numbers, for the case to judge."""
    passes: int | None = None
    seconds: float | None = None
    """Set to time one call, through a Python API, instead of the whole process."""


@dataclass(frozen=True)
class Script:
    """A contestant that is a function of the data folder and an empty output folder."""

    name: str
    run: Callable[[Path, Path], Outcome]
    slow: bool = False
    """Run once, however many rounds there are."""


@dataclass(frozen=True)
class Command:
    """`dimpipe run`, on a job that lacks only its output."""

    name: str
    job: Callable[[Path], dict[str, Any]]
    answer: Callable[[Any], Any]
    """Takes the answer from the loaded pipeline, outside the timing."""
    slow: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    prepare: Callable[[Path, float], None]
    """Writes the input and the oracle's answer into a folder, at a share of the full size."""
    judge: Callable[[Path, Any], float]
    contestants: list[Script | Command] = field(default_factory=list)
    """dimpipe first."""
    measure: str = "Error"
    """The heading for what `judge` returns."""
    data: str = ""
    """The name of the case whose folder this one shares."""


class Stopwatch:
    """`with Stopwatch() as watch: ...`, and then `watch.seconds`."""

    def __enter__(self) -> "Stopwatch":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.perf_counter() - self._started
