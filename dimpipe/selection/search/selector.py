"""The base of the selection steps that search: it plans, runs and records the search."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import Curve, StepFigure
from dimpipe.data.dataset import Dataset
from dimpipe.engine.progress import Advance, Silent
from dimpipe.engine.session import current, using
from dimpipe.errors import DataError, JobError
from dimpipe.params import Count, OneOf, doc
from dimpipe.selection.search.stochastic import Annealing, AntColony, Genetic, ParticleSwarm, Random
from dimpipe.selection.search.systematic import BATCH, Backward, Exhaustive, Forward, Rank
from dimpipe.selection.search.trials import (
    Baseline,
    Criterion,
    Search,
    SearchOver,
    Stopping,
    Trials,
    round_for_ties,
)
from dimpipe.selection.selector import Selector
from dimpipe.selection.variables import Variables
from dimpipe.stats.columns import Subset
from dimpipe.units import counted

SEARCHES = Rank, Exhaustive, Forward, Backward, Random, Genetic, AntColony, ParticleSwarm, Annealing
AnySearch = Annotated[Any, OneOf("search", *SEARCHES)]

# Python's overhead for each subset on record, and for each column of one that is being scored.
_TRIAL_BYTES = 200
_COLUMN_BYTES = 24
# A search that stops when its score stops rising is planned up to this subset size.
_LIKELY_SIZE = 32
_BAND_CELLS = 2**18


@dataclass(frozen=True)
class SearchPlan:
    """What is known of a search before it starts."""

    words: str
    count: int
    """How many subsets it may score."""
    size: int
    """The size of its largest subsets."""
    record_bytes: int
    """The memory for its record of subsets, and for a batch of them."""


@dataclass(eq=False)
class _WithProgress:
    """A criterion with a progress bar over subsets. The first batch shows its passes instead."""

    criterion: Criterion
    search: SearchPlan
    display: ExitStack
    advance: Advance | None = None

    def __call__(self, subsets: Sequence[Subset]) -> Array:
        if self.advance is None:
            scores = self.criterion(subsets)
            left = max(self.search.count - len(subsets), 1)
            tracking = current().progress.track(self.search.words, left)
            self.advance = self.display.enter_context(tracking)
            return scores
        with using(progress=Silent()):
            scores = self.criterion(subsets)
        self.advance(len(subsets))
        return scores


class SearchingSelector(Selector):
    dimensions = Selector.dimensions | {
        "tried_sizes": ("trial",),
        "tried_scores": ("trial",),
        "sizes": ("size",),
        "best_scores": ("size",),
        "best_errors": ("size",),
    }

    _: KW_ONLY
    max_evaluations: Annotated[
        Count | None,
        doc("Stop after this many subsets. Searches that draw at random stop at 2,000."),
    ] = None
    patience: Annotated[
        Count | None,
        doc("Stop after this many rounds with no gain. Under auto, rank and forward stop after 5."),
    ] = None
    tol: Annotated[float, Field(ge=0), doc("A rise in the score that still counts as no gain.")] = (
        0.0
    )

    @property
    def subsets_(self) -> list[Array]:
        """Every subset that was tried, in the order of `tried_scores_`."""
        return np.split(self.tried_features_, np.cumsum(self.tried_sizes_)[:-1])

    def nested_parameter(self) -> str | None:
        given = self.checked()
        may_stop = given.max_evaluations or given.patience
        nests = self._has_fixed_size() and self._strategy().nests()
        return "n_features" if nests and not may_stop else None

    def _strategy(self) -> Search:
        return self.checked().search

    def _trials(
        self, data: Dataset, criterion: Criterion, baseline: Baseline | None = None
    ) -> Trials:
        parameters = self.checked()
        search, auto = self._strategy(), parameters.n_features == "auto"
        rule = Stopping(
            *self._sizes(data),
            parameters.max_evaluations or search.default_max_evaluations,
            parameters.patience or (search.default_patience if auto else None),
            parameters.tol,
            baseline if auto else None,
            search.default_patience and (parameters.patience or search.default_patience),
        )
        return Trials(criterion, len(Variables.of(data)), self._forced(data), rule)

    def _plan_search(self, data: Dataset) -> SearchPlan:
        search, trials = self._strategy(), self._trials(data, _unscored)
        extent = search.extent(trials)
        count = min(extent.subsets, trials.rule.evaluations or extent.subsets)
        size = max(extent.largest + len(trials.forced), 1)
        words = f"{search.describe()} search of {'' if extent.exact else 'about '}"
        words += counted(count, "subset")
        if search.default_patience and trials.rule.patience:
            size = min(size, max(_LIKELY_SIZE, trials.rule.smallest))
            count = min(count, size * trials.width)
            words = f"{search.describe()} search until the score stops rising"
        typical = 1 + len(trials.forced) if isinstance(search, Rank) else size
        record = count * (_TRIAL_BYTES + 3 * typical * np.min_scalar_type(trials.width).itemsize)
        batch = min(count, max(trials.width, BATCH)) * (_TRIAL_BYTES + _COLUMN_BYTES * typical)
        return SearchPlan(words, count, size, record + batch)

    def _search(
        self,
        data: Dataset,
        sample: Dataset,
        search: SearchPlan,
        criterion: Criterion,
        baseline: Baseline | None = None,
    ) -> None:
        """Run the search and keep its winner."""
        parameters, sign = self.checked(), self._sign()
        with ExitStack() as display, suppress(SearchOver):
            trials = self._trials(data, _WithProgress(criterion, search, display), baseline)
            if trials.width == 0 or trials.largest == 0:
                trials.score([()])
            else:
                self._strategy().run(trials, np.random.default_rng(parameters.random_state or 0))
        winner = trials.winner(parsimonious=parameters.n_features == "auto")
        if not trials.rule.smallest <= len(winner.subset) <= trials.rule.largest:
            raise JobError(
                f"{self.name}: max_evaluations ran out at {counted(len(winner.subset), 'column')}, "
                "before the search reached n_features. Raise it, or choose another search."
            )
        self._keep(data, sample, winner.subset)
        if self._strategy().nests():
            order = np.array([*trials.forced, *(trials.free[at] for at in trials.entered)])
            # A search that was cut short may win with a column that it had not yet taken.
            late = np.setdiff1d(winner.subset, order)
            self.order_ = np.append(order[np.isin(order, winner.subset)], late).astype(np.intp)
        columns, sizes, scores = trials.record()
        self.tried_features_, self.tried_sizes_, self.tried_scores_ = columns, sizes, sign * scores
        variables = Variables.of(data)
        self.scores_ = variables.repeat(
            sign * _feature_scores(len(variables), columns, sizes, scores)
        )
        self.sizes_, self.n_evaluations_ = np.array(sorted(trials.best)), len(trials)
        self.best_scores_ = sign * np.array([trials.best[size].score for size in self.sizes_])
        self.best_errors_ = np.array([trials.best[size].error for size in self.sizes_])
        self.search_score_, self.stopped_by_ = sign * winner.score, trials.ended or "its end"
        self._refuse_ties(data)

    def _refuse_ties(self, data: Dataset) -> None:
        chose = self.n_evaluations_ > 1 and not self.support_.all()
        if chose and np.ptp(round_for_ties(self.tried_scores_)) == 0:
            raise DataError(
                f"{data.name}: {self.name} cannot choose, since every subset that it tried has the "
                f"same score, {self.tried_scores_[0]:.4g}. Choose another {self.scored_by} or "
                "scoring, or check that the columns differ."
            )

    def _score_name(self) -> str:
        return "Score"

    def figures(self) -> list[StepFigure]:
        figures: list[StepFigure] = []
        nests, sizes = self._strategy().nests(), getattr(self, "sizes_", ())
        if len(sizes) > 2:
            figures.append(
                Curve(
                    "Best subset of each size",
                    ("Columns", self._score_name()),
                    self.sizes_,
                    self.best_scores_,
                    error=self.best_errors_,
                    marked=(self.n_features_, self.search_score_),
                    caption="The search's own, optimistic scores. The kept size is marked.",
                )
            )
        if len(sizes) > 2 or (not nests and self.n_evaluations_ > 1):
            best = self._sign() * np.maximum.accumulate(self._sign() * self.tried_scores_)
            names, steps = ("Subsets tried", "Best score so far"), np.arange(1, len(best) + 1)
            figures.append(Curve("The search", names, steps, best, wide=len(sizes) <= 2))
        caption = "A score is that of the column alone, or of the smallest subset that held it. "
        if nests:
            caption = "In the order in which they were chosen. " + caption
        order = self.order_ if nests else self._kept_by_score(self._sign() * self.scores_)
        return [*figures, self._kept_columns(order, caption)]

    def notices(self) -> list[str]:
        notices = super().notices()
        spent = getattr(self, "stopped_by_", "") == "max_evaluations"
        if spent and not self._strategy().default_max_evaluations:
            notices.append(
                f"max_evaluations cut the {self._searched()} short, so a better subset may not "
                "have been reached. Raise it, or remove it."
            )
        return notices

    def _searched(self) -> str:
        search = self._strategy().describe()
        return f"{search} search of {counted(self.n_evaluations_, 'subset')}"


def _unscored(subsets: Sequence[Subset]) -> Array:
    raise RuntimeError("planning scores no subset")


def _feature_scores(width: int, columns: Array, sizes: Array, scores: Array) -> Array:
    """For each column, the best score among the smallest subsets that held it; NaN if none did."""
    best, smallest = np.full(width, np.nan), np.full(width, width + 1)
    starts = np.append(0, np.cumsum(sizes))
    step = max(_BAND_CELLS // sizes.max(), 1)  # subsets at a time, to bound the temporary arrays
    for first in range(0, len(sizes), step):
        band = slice(first, min(first + step, len(sizes)))
        held = columns[starts[band.start] : starts[band.stop]]
        size_of, score_of = sizes[band].repeat(sizes[band]), scores[band].repeat(sizes[band])
        before = smallest.copy()
        np.minimum.at(smallest, held, size_of)
        best[smallest < before] = np.nan
        counts = size_of == smallest[held]
        np.fmax.at(best, held[counts], score_of[counts])
    return best
