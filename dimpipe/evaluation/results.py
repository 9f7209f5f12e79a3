"""An evaluation's results: a row for each setting, in `evaluation.csv` and in the summary."""

import csv
import io
import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dimpipe.evaluation.candidates import NESTED, Candidate, as_yaml
from dimpipe.evaluation.options import RECALL, RECONSTRUCTION, TRUSTWORTHINESS
from dimpipe.evaluation.predictions import Predictions
from dimpipe.evaluation.scoring import SplitResult
from dimpipe.evaluation.stability import InputColumns, Stability
from dimpipe.evaluation.standard_errors import over_splits
from dimpipe.evaluation.tables import save_tables
from dimpipe.selection.search.trials import round_for_ties
from dimpipe.storage.paths import AnyPath
from dimpipe.units import FORMULA, counted

EVALUATION = "evaluation.csv"
MEASURES = (RECALL, TRUSTWORTHINESS, RECONSTRUCTION)

CsvRow = dict[str, Any]

_MOST_RIVALS_IN_A_SUMMARY, _MOST_CHOICES = 12, 5
_BASELINE = "is the baseline, of using no column"
_NESTED = "each fold chose on its training rows alone"


@dataclass(frozen=True, eq=False)
class CandidateResult:
    """One candidate's scores on all the splits."""

    candidate: Candidate
    splits: list[SplitResult]
    """Those of the first repeat, and then of the next."""
    repeats: int = 1

    @cached_property
    def score(self) -> float:
        return statistics.fmean(split.score for split in self.splits)

    @cached_property
    def spread(self) -> float | None:
        scores = [split.score for split in self.splits]
        return statistics.stdev(scores) if len(scores) > 1 else None

    @cached_property
    def standard_error(self) -> float | None:
        """The standard error of the mean over folds, or of the score on a single test set."""
        if len(self.splits) == 1:
            return self.splits[0].standard_error
        ratio = statistics.fmean(split.test_ratio for split in self.splits)
        return over_splits([split.score for split in self.splits], ratio, self.repeats)

    def stability(self, columns: InputColumns, shared: float) -> Stability | None:
        """None unless every fit selected among the input's columns."""
        fits = [split.selection for split in self.splits if split.selection is not None]
        return Stability.of(columns, fits, shared) if len(fits) == len(self.splits) else None

    @cached_property
    def baseline(self) -> float | None:
        mean = statistics.fmean(split.baseline for split in self.splits)
        return None if math.isnan(mean) else mean

    @cached_property
    def n_features(self) -> float:
        mean = statistics.fmean(split.n_features for split in self.splits)
        return int(mean) if mean.is_integer() else mean

    @property
    def seconds(self) -> float:
        return round(sum(split.fit_seconds for split in self.splits), 3)

    @property
    def passes(self) -> int:
        return sum(split.passes for split in self.splits)

    def measure(self, name: str) -> float | None:
        if name not in self.splits[0].measures:
            return None
        return statistics.fmean(split.measures[name] for split in self.splits)

    def row(self) -> CsvRow:
        correct = sum(split.correct for split in self.splits)
        measured = MEASURES if self.splits[0].measures else ()
        return {
            "candidate": self.candidate.name,
            "score": self.score,
            "baseline": self.baseline,
            "spread": self.spread,
            "standard_error": self.standard_error,
            "correct": None if math.isnan(correct) else int(correct),
            "total": sum(split.total for split in self.splits),
            **{name: self.measure(name) for name in measured},
            "n_features": self.n_features,
            "seconds": self.seconds,
            "scoring_seconds": round(sum(one.scoring_seconds for one in self.splits), 3),
            "passes": self.passes,
        }

    def __str__(self) -> str:
        error = f" (standard error {self.standard_error:.2g})" if self.standard_error else ""
        return f"{self.score:#.4g}{error}"

    @property
    def width_text(self) -> str:
        return f"{round(self.n_features, 1):,g}"


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The results of all candidates. With `choosing`, one of them is picked to be fitted."""

    learner: str
    scoring: str
    method: str
    results: list[CandidateResult]
    notices: list[str]
    choosing: bool
    remarks: list[str]
    """About how the target was read and the rows were split."""
    columns: InputColumns
    nested: CandidateResult | None = None
    """On each split, the result of the candidate that its training rows chose."""
    nested_choices: list[Candidate] = field(default_factory=list)
    predictions: Predictions | None = None
    n_classes: int = 0
    shared: float = 1.0
    """The share of their training rows that two fits have in common."""

    @cached_property
    def ranked(self) -> list[CandidateResult]:
        return _best_first(self.results)

    @cached_property
    def chosen(self) -> CandidateResult:
        return choose(self.results) if self.choosing else self.results[0]

    @cached_property
    def stability(self) -> Stability | None:
        """That of the whole job: of the nested choices, if there are any."""
        return (self.nested or self.chosen).stability(self.columns, self.shared)

    @cached_property
    def leaders(self) -> list[CandidateResult]:
        """The best setting of each named candidate, best first."""
        best = {one.candidate.name: one for one in reversed(self.ranked)}
        return [one for one in self.ranked if one is best[one.candidate.name]]

    @cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for one in self.results for key in one.candidate.values))

    @cached_property
    def rows(self) -> list[CsvRow]:
        results = [*self.results, self.nested] if self.nested else self.results
        stabilities = (one.stability(self.columns, self.shared) for one in results)
        indices = [stability and stability.index for stability in stabilities]
        selects = any(index is not None for index in indices)
        return [
            {key: one.candidate.values.get(key) for key in self.swept}
            | one.row()
            | ({"stability": index} if selects else {})
            | ({"chosen": one is self.chosen} if self.choosing else {})
            for one, index in zip(results, indices, strict=True)
        ]

    def write(self, folder: AnyPath) -> None:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(map(_cell, [*self.rows[0], "scoring"]))
        table.writerows(map(_cell, [*row.values(), self.scoring]) for row in self.rows)
        (folder / EVALUATION).write_bytes(text.getvalue().encode())
        save_tables(folder, self.stability, self.predictions)

    def record(self) -> dict[str, Any]:
        """The evaluation as `run.json` holds it."""
        about = {"learner": self.learner or None, "scoring": self.scoring, "method": self.method}
        return about | {"findings": self.findings(), "rows": self.rows}

    def method_lines(self) -> list[str]:
        lines = [
            f"{describe_scoring(self.scoring, self.learner, self.method)}, with every step refitted"
        ]
        lines += self.remarks
        if self.choosing:
            rule = "the best"
            if self.chosen is not self.ranked[0]:
                rule = "the smallest within one standard error of the best"
            settings = counted(len(self.results), "setting")
            lines.append(f"chose {self.chosen.candidate.describe()}: {rule} of {settings}")
        if self.nested_choices:
            choices = Counter(one.describe() for one in self.nested_choices).most_common()
            listed = "; ".join(f"{name} in {count:,}" for name, count in choices[:_MOST_CHOICES])
            lines.append(
                f"the folds chose {listed}{'; and others' * (len(choices) > _MOST_CHOICES)}"
            )
        return lines

    def findings(self) -> list[str]:
        lines, chosen = self.method_lines(), self.chosen
        base = [] if chosen.baseline is None else [f"{chosen.baseline:#.4g} {_BASELINE}"]
        base += self.stability.findings() if self.stability else []
        if self.choosing:
            if self.nested:
                lines.append(f"{self.nested} is the {NESTED} score, to report: {_NESTED}")
            lines.append(f"{chosen} is a tuning score, and optimistic: the same rows chose it")
            rivals = [one for one in self.leaders if one is not chosen][:_MOST_RIVALS_IN_A_SUMMARY]
            return lines + [f"{one} for {one.candidate.describe()}" for one in rivals] + base
        lines.append(f"{chosen} with the {chosen.width_text} that the steps give")
        lines += [f"{whole} with all {whole.width_text} features" for whole in self.results[1:]]
        lines += base
        if (error := chosen.measure(RECONSTRUCTION)) is not None:
            lines.append(f"reconstruction error {error:.4g}, as the mean squared distance of a row")
        return lines

    def verdict(self) -> str:
        """The findings in a sentence or two."""
        chosen, name = self.chosen, self.scoring.replace("_", " ")
        score = f"{name} {chosen.score:#.4g}"
        if self.learner:
            score += f" with {self.learner}"
        if len(chosen.splits) == 1 and not math.isnan(correct := chosen.splits[0].correct):
            score += f" ({correct:,.0f} of {chosen.splits[0].total:,} right)"
        if chosen.baseline is not None:
            score += f", where the baseline of using no column is {chosen.baseline:#.4g}"
        if self.choosing:
            nested = f" The {NESTED} score is {self.nested}: {_NESTED}." if self.nested else ""
            return (
                f"Of {counted(len(self.results), 'setting')}, {chosen.candidate.describe()} was "
                f"chosen: {score}. That is a tuning score, since the same rows chose it.{nested}"
            )
        others = (
            f" All {one.width_text} columns give {one.score:#.4g}." for one in self.results[1:]
        )
        return f"On held-out rows: {score}.{''.join(others)}"


def choose(results: list[CandidateResult]) -> CandidateResult:
    """Of those within one standard error of the best, the one with the fewest columns."""
    ranked = _best_first(results)
    enough = round_for_ties(ranked[0].score - (ranked[0].standard_error or 0))
    good = (one for one in ranked if round_for_ties(one.score) >= enough)
    return min(good, key=lambda one: one.n_features)


def _best_first(results: list[CandidateResult]) -> list[CandidateResult]:
    """A near tie goes to the one with fewer columns, and then to the first."""
    return sorted(results, key=lambda one: (-round_for_ties(one.score), one.n_features))


def describe_scoring(scoring: str, learner: str, method: str) -> str:
    return f"{scoring} of {learner} on {method}" if learner else f"{scoring} on {method}"


def _cell(value: Any) -> Any:
    """A value for the CSV file. Text that a spreadsheet would run gets a leading apostrophe."""
    value = as_yaml(value) if isinstance(value, dict | list) else value
    return f"'{value}" if isinstance(value, str) and re.match(FORMULA, value) else value
