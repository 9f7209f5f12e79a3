"""The `select_filter` step."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from dimpipe.core.dataset import Dataset
from dimpipe.core.session import reserving
from dimpipe.core.step import StepPlan
from dimpipe.declare import Seed, doc, mistake_at
from dimpipe.errors import JobError, listing
from dimpipe.learners.target import Target, TaskParameter
from dimpipe.numerics.arrays import Array
from dimpipe.selection.filters.binning import edge_rows
from dimpipe.selection.filters.choices import FILTERS, AnyFilter
from dimpipe.selection.filters.criterion import Evidence, Ranking
from dimpipe.selection.filters.information import Binned
from dimpipe.selection.searches.choices import SEARCHES, AnySearch
from dimpipe.selection.searches.search import Search
from dimpipe.selection.searches.systematic import Forward, Rank
from dimpipe.selection.searching import MaxEvaluations, Patience, SearchingSelector, Tolerance
from dimpipe.selection.selector import FeatureCount, Include, MaxRows
from dimpipe.selection.trials import Trials


class FilterSelector(SearchingSelector):
    """Keep the columns that score best by a criterion that needs no learner.

    Most criteria come from summaries that merge, in one or two passes. `relief` and `tree` work on
    a sample of large data. Under `n_features: auto`, `f_test` and `chi2` keep the columns that pass
    false discovery control.
    """

    name = "select_filter"
    dimensions = SearchingSelector.dimensions | {"pvalues": ("feature",), "qvalues": ("feature",)}

    criterion: Annotated[AnyFilter, doc("What scores a column or a subset.")] = "f_test"
    search: Annotated[
        AnySearch | None, doc("What proposes subsets. By default rank; for mrmr and cfs, forward.")
    ] = None
    n_features: FeatureCount = "auto"
    include: Include = ()  # type: ignore[assignment]
    max_evaluations: MaxEvaluations = None
    patience: Patience = None
    tol: Tolerance = 0.0
    max_rows: MaxRows = None
    task: TaskParameter = "auto"
    random_state: Seed = None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        criterion, search = parameters.criterion, _search_of(parameters)
        name, ranking = criterion.name, isinstance(search, Rank)
        if not ranking and not criterion.joint:
            joint = listing((kind.name for kind in FILTERS if kind.joint), 20)
            advice = f'Use "search: rank", or one of {joint} with {search.name}.'
            raise mistake_at(("search",), f"{name} scores each column alone. {advice}")
        if ranking and not criterion.ranks:
            others = listing((kind.name for kind in SEARCHES if kind is not Rank), 20)
            problem = f"{name} weighs columns against each other, which rank cannot do."
            raise mistake_at(("search",), f"{problem} Use one of {others}.")
        if not isinstance(parameters.n_features, int) and not (
            criterion.tests if ranking else criterion.peaks
        ):
            tests = listing(kind.name for kind in FILTERS if kind.tests)
            peaking = listing(kind.name for kind in FILTERS if kind.peaks)
            raise mistake_at(
                ("n_features",),
                f"{name} with {search.name} has no best size. Give n_features a number, or use "
                f"{tests} with rank, or {peaking} with another search.",
            )
        if parameters.task != "auto" and criterion.only not in ("auto", parameters.task):
            raise mistake_at(("task",), f'{name} is for {criterion.only}. Remove "task".')
        return parameters

    def plan(self, data: Dataset) -> StepPlan:
        parameters, evidence = self.checked(), self._evidence(data)
        criterion, ranking = parameters.criterion, isinstance(self._strategy(), Rank)
        search, size, record = self._outlook(self._trials(data, Ranking(np.zeros(0)).total))
        with reserving(record):
            access = criterion.plan(evidence, 1 if ranking else max(size, 2))
        rows = evidence.data.shape[0]
        sampled = f", on a sample of {rows:,} rows" if rows < data.shape[0] else ""
        counting = isinstance(criterion, Binned) and not ranking
        return StepPlan(
            f"{'ranking' if ranking else search} by {criterion.name}{sampled}",
            criterion.passes,
            access,
            self._outline(data),
            more_passes="more, over the binned values, as the search needs them" * counting,
            model_bytes=record // 8,
        )

    def _fit(self, data: Dataset) -> None:
        parameters, evidence = self.checked(), self._evidence(data)
        criterion = parameters.criterion
        trials = self._trials(data, Ranking(np.zeros(0)).total)
        _, _, record = self._outlook(trials)
        if isinstance(criterion, Binned) and (evidence.n_classes or criterion.name != "cfs"):
            self.n_samples_binned_ = edge_rows(evidence.data)
        if not isinstance(self._strategy(), Rank):
            with reserving(record):
                trials.criterion = criterion.criterion(evidence)
            self._search(data, evidence.data, trials, criterion.sign)
            return
        with reserving(record):
            ranking = criterion.ranking(evidence)
        size = trials.rule.largest
        if ranking.pvalues is not None and data.groups is None:
            self.pvalues_, self.qvalues_ = ranking.pvalues, _adjusted(ranking.pvalues)
            passed = self.qvalues_ <= criterion.fdr
            self.n_significant_ = int(passed.sum())
            passed[list(trials.forced)] = True
            size = int(np.clip(passed.sum(), trials.rule.smallest, size))
        rule = replace(trials.rule, smallest=size, largest=size, patience=None)
        trials = Trials(ranking.total, data.shape[1], trials.forced, rule)
        self._search(data, evidence.data, trials, criterion.sign)
        self.scores_ = criterion.sign * ranking.scores

    def _evidence(self, data: Dataset) -> Evidence:
        parameters = self.checked()
        criterion = parameters.criterion
        if (
            criterion.tests
            and data.groups is not None
            and not isinstance(parameters.n_features, int)
        ):
            raise JobError(
                f"{self.name}: rows of one group are not independent, so {criterion.name} has no "
                "p-values to choose a size by. Give n_features a number."
            )
        sample, target = self._sample(data, criterion.usual_rows), None
        if criterion.supervised:
            task = parameters.task if criterion.only == "auto" else criterion.only
            target = Target.of_sample(data, sample, criterion.name, task)
        return Evidence(sample, target, parameters.random_state or 0)

    def _strategy(self) -> Search:
        return _search_of(self.checked())

    def _supervised(self) -> bool:
        return self.checked().criterion.supervised

    def findings(self) -> list[str]:
        parameters = self.checked()
        criterion = parameters.criterion
        how = f"ranked by {criterion.name}"
        if not isinstance(self._strategy(), Rank):
            how = f"{self._effort()}; {criterion.name} {self.search_score_:.4g}"
        if hasattr(self, "n_significant_"):
            how += f"; {self.n_significant_:,} pass at a false discovery rate of {criterion.fdr:g}"
        if getattr(self, "n_samples_binned_", np.inf) < self.n_samples_used_:
            how += f"; bin edges from a sample of {self.n_samples_binned_:,} rows"
        return [*super().findings(), how]

    def notices(self) -> list[str]:
        parameters, notices = self.checked(), super().notices()
        if parameters.criterion.tests and not hasattr(self, "pvalues_"):
            notices.append("p-values are withheld, since rows of one group are not independent.")
        elif getattr(self, "n_significant_", 1) == 0 and not isinstance(parameters.n_features, int):
            notices.append("no column passes the test, so the best were kept without evidence.")
        return notices


def _search_of(parameters: Any) -> Search:
    return parameters.search or (Rank() if parameters.criterion.ranks else Forward())


def _adjusted(pvalues: Array) -> Array:
    """Benjamini and Hochberg (1995): the least false discovery rate at which each would pass."""
    order = np.argsort(pvalues)[::-1]
    adjusted = np.empty(len(pvalues))
    adjusted[order] = np.minimum.accumulate(
        pvalues[order] * len(order) / np.arange(len(order), 0, -1)
    )
    return adjusted
