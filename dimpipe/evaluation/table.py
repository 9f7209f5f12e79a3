"""An evaluation's results: a row for each setting, in `evaluation.csv` and in the summary."""

import csv
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dimpipe.core.session import current
from dimpipe.evaluation.divisions import Outcome

EVALUATION = "evaluation.csv"
STEPS = "steps"
ALL_FEATURES = "all features"


@dataclass
class Setting:
    """One thing that was scored, on every division."""

    keys: dict[str, Any]
    """The columns that name it."""
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: float = 0.0
    passes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        started, passes = time.perf_counter(), current().passes
        before = len(passes)
        yield
        self.seconds += time.perf_counter() - started
        self.passes += len(passes) - before

    def row(self) -> dict[str, Any]:
        scores = [outcome.score for outcome in self.outcomes]
        spread = statistics.stdev(scores) if len(scores) > 1 else None
        correct = sum(outcome.correct for outcome in self.outcomes)
        return self.keys | {
            "score": statistics.fmean(scores),
            "spread": spread,
            "standard_error": spread and spread / math.sqrt(len(scores)),
            "correct": None if math.isnan(correct) else int(correct),
            "total": sum(outcome.total for outcome in self.outcomes),
            "n_features": statistics.mean(outcome.n_features for outcome in self.outcomes),
            "seconds": round(self.seconds, 3),
            "passes": self.passes,
        }


@dataclass(frozen=True)
class Evaluation:
    learner: str
    scoring: str
    method: str
    settings: list[Setting]
    notices: list[str]

    def write(self, folder: Path) -> None:
        rows = [setting.row() | {"scoring": self.scoring} for setting in self.settings]
        with (folder / EVALUATION).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)

    def record(self) -> dict[str, Any]:
        """For `run.json`."""
        about = {"learner": self.learner, "scoring": self.scoring, "method": self.method}
        rows = [setting.row() for setting in self.settings]
        return about | {"findings": self.findings(), "rows": rows}

    def findings(self) -> list[str]:
        lines = [f"{self.scoring} of {self.learner} on {self.method}, with every step refitted"]
        for row in (setting.row() for setting in self.settings):
            error = (
                "" if row["spread"] is None else f" (standard error {row['standard_error']:.2g})"
            )
            columns = f"{round(row['n_features'], 1):,g} column{'s' * (row['n_features'] != 1)}"
            what = f"{columns} from the steps" if row["candidate"] == STEPS else f"all {columns}"
            lines.append(f"{row['score']:.4g}{error} with {what}")
        return lines
