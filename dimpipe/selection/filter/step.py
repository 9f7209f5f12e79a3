"""The `select_filter` step."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from dimpipe.base.outputs import ModelTable
from dimpipe.base.step import StepPlan
from dimpipe.data.bad_values import MissingValueError
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import highest
from dimpipe.engine.session import reserving
from dimpipe.errors import JobError, listing
from dimpipe.learners.uses_target import LabelledData
from dimpipe.params import OneOf, doc, mistake_at
from dimpipe.selection.filter.binning import edge_rows
from dimpipe.selection.filter.criterion import CodedData, Filter, Ranking
from dimpipe.selection.filter.distance import Bhattacharyya, Chernoff, Euclidean, Mahalanobis
from dimpipe.selection.filter.gaps import GappyData
from dimpipe.selection.filter.higher_moments import plan_higher_moments
from dimpipe.selection.filter.information import (
    ConditionalEntropy,
    Consistency,
    Entropy,
    MutualInformation,
)
from dimpipe.selection.filter.markers import Markers
from dimpipe.selection.filter.redundancy import Cfs, Mrmr
from dimpipe.selection.filter.relief import Relief
from dimpipe.selection.filter.seurat import Seurat, SeuratV3
from dimpipe.selection.filter.significance import Association, benjamini_hochberg
from dimpipe.selection.filter.tree import Tree
from dimpipe.selection.filter.univariate import Chi2, Correlation, Cosine, FTest, Variance
from dimpipe.selection.search.selector import SEARCHES, AnySearch, SearchingSelector, SearchPlan
from dimpipe.selection.search.systematic import Forward, Rank
from dimpipe.selection.search.trials import Search, best_first
from dimpipe.selection.selector import FeatureCount
from dimpipe.selection.variables import Variables
from dimpipe.units import counted

FILTERS = (
    *(Euclidean, Mahalanobis, Bhattacharyya, Chernoff),
    *(Entropy, ConditionalEntropy, MutualInformation, Mrmr),
    *(Variance, Correlation, Cosine, Cfs, FTest, Chi2),
    *(Consistency, Relief, Tree),
)
"""The criteria that take any numbers."""
AnyFilter = Annotated[Any, OneOf("criterion", *FILTERS, Seurat, SeuratV3)]

# Memory for each column that is ranked: its score, p-value and place in the order.
_RANKING_BYTES = 100


class FilterSelector(SearchingSelector):
    """Keep the columns that score best by a criterion that needs no learner.

    Most criteria come from summaries that merge, in one or two passes. `relief` and `tree` work on
    a sample of large data. Under `n_features: auto`, `f_test` and `chi2` keep the columns that pass
    false discovery control, by p-values that hold for skewed and sparse columns too.
    """

    name = "select_filter"
    scored_by = "criterion"
    takes_missing = True
    dimensions = SearchingSelector.dimensions | {
        **dict.fromkeys(("pvalues", "qvalues"), ("feature",)),
        **dict.fromkeys(("differences", "effect_sizes"), ("class", "feature")),
        "classes": ("class",),
    }

    criterion: Annotated[AnyFilter, doc("What scores a column or a subset.")] = "f_test"
    search: Annotated[
        AnySearch | None, doc("What proposes subsets. By default rank; for mrmr and cfs, forward.")
    ] = None
    n_features: FeatureCount = "auto"

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        criterion, search = parameters.criterion, _search_of(parameters)
        name, ranking = criterion.name, isinstance(search, Rank)
        if not ranking and not criterion.scores_subsets:
            joint = listing((kind.name for kind in FILTERS if kind.scores_subsets), 20)
            advice = f'Use "search: rank", or one of {joint} with {search.name}.'
            raise mistake_at(("search",), f"{name} scores each column alone. {advice}")
        if ranking and not criterion.scores_columns:
            others = listing((kind.name for kind in SEARCHES if kind is not Rank), 20)
            problem = f"{name} weighs columns against each other, which rank cannot do."
            raise mistake_at(("search",), f"{problem} Use one of {others}.")
        finds_size = criterion.has_pvalues if ranking else criterion.has_best_size
        if _auto_size(parameters) and not finds_size:
            tests = listing(kind.name for kind in FILTERS if kind.has_pvalues)
            peaking = listing(kind.name for kind in FILTERS if kind.has_best_size)
            raise mistake_at(
                ("n_features",),
                f"{name} with {search.name} has no best size. Give n_features a number, or use "
                f"{tests} with rank, or {peaking} with another search.",
            )
        return super().check_rules(parameters)

    def plan(self, data: Dataset) -> StepPlan:
        parameters, labelled = self.checked(), self._labelled(data)
        criterion: Filter = parameters.criterion
        auto_size, more_passes = _auto_size(parameters), ""
        sampled, scoring_levels = self._sampled(data, labelled.dataset), []
        if self._scores_levels(labelled):
            with reserving(numba=True):
                scoring_levels.append(plan_higher_moments(labelled))
            labelled = CodedData.of(labelled)
        if self._ranks():
            search, size = SearchPlan("ranking", 0, 1, _RANKING_BYTES * data.shape[1]), 1
        else:
            search = self._plan_search(data)
            size = max(search.size, 2)
            if criterion.uses_bins(labelled):
                more_passes = "and more over the binned values, as the search needs"
        held = criterion.held_bytes(labelled) + search.record_bytes
        numba = criterion.uses_numba(labelled, auto_size) or bool(scoring_levels)
        with reserving(held, numba=numba):
            access = criterion.plan(labelled, size, auto_size)
        markers = 16 * labelled.n_classes * data.shape[1] if criterion.has_markers else 0
        return StepPlan(
            f"{search.words} by {criterion.name}{sampled}",
            criterion.planned_passes(labelled) + len(scoring_levels),
            highest([access, *scoring_levels]),
            self._output_meta(data),
            more_passes=more_passes,
            model_bytes=search.record_bytes // 2 + markers,
            held_bytes=held,
            numba=numba,
            choices=search,
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        labelled = self._labelled(data)
        try:
            self._choose(data, labelled, plan)
        except MissingValueError:  # so data without gaps pays nothing for them
            if not self.checked().criterion.takes_gaps:
                raise
            if self.checked().criterion.uses_bins(labelled):
                self.gaps_ = "a gap counts as a bin of its own"
                labelled = replace(labelled, rows=labelled.rows.allowing_missing())
            else:
                labelled = GappyData.of(labelled)
                gappy, joint = counted(len(labelled.gappy), "column"), "a gap counts as the mean"
                alone = self._ranks() and not self.checked().criterion.needs_numbers(labelled)
                self.gaps_ = (
                    f"in {gappy} with gaps, {'only the other rows count' if alone else joint}"
                )
            self._choose(data, labelled, plan)

    def _choose(self, data: Dataset, labelled: LabelledData, plan: StepPlan) -> None:
        parameters = self.checked()
        criterion: Filter = parameters.criterion
        seed = parameters.random_state or 0
        if labelled.target is not None:
            self.n_classes_ = labelled.n_classes
        if self._scores_levels(labelled):
            labelled = CodedData.of(labelled, Association.of(labelled).level_scores())
        if criterion.uses_bins(labelled):
            self.n_samples_binned_ = edge_rows(CodedData.of(labelled).dataset)
        if self._ranks():
            ranking = criterion.rank(labelled, self._sizes(data)[1], seed)
            self._keep_best(data, labelled.dataset, ranking)
        else:
            scorer = criterion.subset_scorer(labelled, seed, _auto_size(parameters))
            self._search(data, labelled.dataset, plan.choices, scorer)

    def _scores_levels(self, labelled: LabelledData) -> bool:
        """Whether a first pass must give the levels of categories a number each."""
        categorical = Variables.of(labelled.dataset).categorical
        return categorical and self.checked().criterion.needs_numbers(labelled)

    def _keep_best(self, data: Dataset, sample: Dataset, ranking: Ranking) -> None:
        """Keep the best columns of a ranking, and record it as a search of single columns."""
        criterion, variables = self.checked().criterion, Variables.of(data)
        (smallest, size), width = self._sizes(data), len(variables)
        forced = self._forced_mask(data)
        if criterion.has_pvalues and data.groups is None:
            assert ranking.pvalues is not None
            qvalues = benjamini_hochberg(ranking.pvalues)
            self.pvalues_, self.qvalues_ = map(variables.repeat, (ranking.pvalues, qvalues))
            passed = qvalues <= criterion.fdr
            self.n_significant_ = int(passed.sum())
            if sample.weighting is not None:
                self.weights_note_ = sample.weighting.describe_tests()
            size = int(np.clip((passed | forced).sum(), smallest, size))
        order = best_first(ranking.scores) if ranking.order is None else ranking.order
        self.order_ = np.append(np.flatnonzero(forced), order[~forced[order]])[:size]
        self._keep(data, sample, self.order_)
        self.tried_scores_ = criterion.sign * ranking.scores
        self.scores_ = variables.repeat(self.tried_scores_)
        self.tried_features_, self.tried_sizes_ = np.arange(width), np.ones(width, np.int64)
        self.n_evaluations_ = width
        if (markers := ranking.markers) is not None:
            self.classes_ = markers.classes
            self.differences_, self.effect_sizes_ = markers.differences, markers.effect_sizes
        self._refuse_ties(data)

    def annotations_used(self) -> list[str]:
        batch = getattr(self.checked().criterion, "batch", None)
        return [] if batch is None or self.fitted else [batch]  # new rows need none

    def nested_parameter(self) -> str | None:
        return super().nested_parameter() if self.checked().criterion.nests() else None

    def tables(self) -> dict[str, ModelTable]:
        tables = super().tables()
        if hasattr(self, "effect_sizes_"):
            markers = Markers(self.classes_, self.differences_, self.effect_sizes_)
            tables["features"].values.update(markers.columns(self._variables.first))
        return tables

    def _labelled(self, data: Dataset) -> LabelledData:
        parameters = self.checked()
        criterion = parameters.criterion
        if criterion.has_pvalues and data.groups is not None and _auto_size(parameters):
            raise JobError(
                f"{self.name}: rows of one group are not independent, so {criterion.name} has no "
                "p-values to choose a size by. Give n_features a number."
            )
        return super()._labelled(data)

    def _sign(self) -> int:
        return self.checked().criterion.sign

    def _ranks(self) -> bool:
        return isinstance(self._strategy(), Rank)

    def _strategy(self) -> Search:
        return _search_of(self.checked())

    def findings(self) -> list[str]:
        parameters = self.checked()
        criterion = parameters.criterion
        how = f"ranked by {criterion.name}{self._for_target()}"
        if not self._ranks():
            how = (
                f"{self._searched()}{self._for_target()}; {criterion.name} {self.search_score_:.4g}"
            )
        if hasattr(self, "n_significant_"):
            how += f"; {self.n_significant_:,} pass at a false discovery rate of {criterion.fdr:g}"
        if getattr(self, "n_samples_binned_", np.inf) < self.n_samples_used_:
            how += f"; bin edges from a sample of {self.n_samples_binned_:,} rows"
        notes = [vars(self)[key] for key in ("gaps_", "weights_note_") if key in vars(self)]
        return [*super().findings(), how, *notes]

    def notices(self) -> list[str]:
        parameters, notices = self.checked(), super().notices()
        if parameters.criterion.has_pvalues and not hasattr(self, "pvalues_"):
            notices.append("p-values are withheld, since rows of one group are not independent.")
        elif getattr(self, "n_significant_", 1) == 0 and _auto_size(parameters):
            notices.append("no column passes the test, so the best were kept without evidence.")
        return notices


def _auto_size(parameters: Any) -> bool:
    """Whether the criterion decides how many columns stay: under `auto`, or within a range."""
    return not isinstance(parameters.n_features, int)


def _search_of(parameters: Any) -> Search:
    return parameters.search or (Rank() if parameters.criterion.scores_columns else Forward())
