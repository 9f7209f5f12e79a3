"""Scores classifiers that are fitted from moments: one pass to fit all, and one to test a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.engine.access import Access, highest
from dimpipe.engine.memory import Footprint
from dimpipe.engine.session import holding
from dimpipe.errors import BudgetError
from dimpipe.learners.gaussian.classifiers import (
    FitModels,
    Fitted,
    Models,
    binned_counts_of_block,
    class_counts_of_block,
    leads_of,
    log_losses_of_block,
    log_proba_of,
    logits_of,
    outputs_of_block,
)
from dimpipe.learners.linear.least_squares import (
    FAMILY_SIZE,
    SPARE_COLUMNS,
    algebra_bytes,
    class_cells,
)
from dimpipe.learners.outputs import observed_by_blocks
from dimpipe.learners.problem import (
    FitError,
    LearningProblem,
    Scores,
    SubsetFamily,
    subset_families,
)
from dimpipe.learners.scoring.logits import TEMPERATURES
from dimpipe.learners.scoring.metrics import AUCS, FROM_COUNTS, LOG_LOSS
from dimpipe.learners.scoring.ranking import EDGES, binned_areas, decision_values, spread_sample
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.stats.grouped import Grouping, GroupMoments
from dimpipe.storage.labels import is_long

# One pass tests as many models as fit in this much memory.
_MODEL_BYTES = 2**24
# A scoring such as roc_auc needs all logits at once: the blocks, their join, and its own copies.
_LOGIT_COPIES, _AREA_COPIES = 5, 3


@dataclass(eq=False)
class GaussianScorer:
    problem: LearningProblem
    fit: FitModels
    covariance: Literal["shared", "diagonal", "own"] = "shared"
    """Which covariances the fit needs: one for all classes, or each one's diagonal or matrix."""
    _compiled: bool = field(default=True, init=False)
    _keeping: dict[int, tuple[Access | None, int]] = field(default_factory=dict, init=False)
    method = "from the moments of each class in each fold"
    more_passes = "and one for each batch of subsets, over a copy in memory if it fits"

    def plan(self, size: int) -> Access:
        return self._plan(size, reused=True)[0]

    def plan_once(self, sizes: Sequence[int]) -> tuple[Access, int]:
        # Only subsets of one size, and diagonal models, are tested by compiled loops.
        self._compiled = self.covariance == "diagonal" or len(set(sizes)) < len(sizes)
        return self._plan(max(sizes), reused=len(sizes) > 1)

    def _plan(self, size: int, *, reused: bool) -> tuple[Access, int]:
        """The moments and the test each take a pass over each part of the rows."""
        rows, fitting = self.problem.rows, self._grouping(size).plan()
        testing, keeping = self._plan_keeping(size) if reused else (None, 0)
        work = f"scoring by {self.problem.scoring}"
        testing = testing or rows.room_for(self._footprint(size), work)
        passes = 2 * len(rows.parts) + keeping + self._bins_areas
        if (observer := self.problem.observer) is not None:
            passes += 1 + (self._bins_areas and observer.jackknife is not None)
        return highest([fitting, testing]), passes

    def _plan_keeping(self, size: int) -> tuple[Access | None, int]:
        """Testing on rows that are kept, and the passes to keep them. None if there is no room."""
        if size not in self._keeping:
            rows, self._keeping[size] = self.problem.rows, (None, 0)
            with suppress(BudgetError), holding(*rows.parts):
                kept, reading, passes = rows.plan_for_many_passes()
                testing = kept.access(self._footprint(size))
                self._keeping[size] = highest([testing, reading or testing]), passes
        return self._keeping[size]

    def score(self, subsets: Sequence[Subset]) -> Scores:
        problem = self.problem
        scores = problem.blank_scores(len(subsets))
        footprint = self._footprint(size := max(map(len, subsets)))
        reused = len(subsets) > 1
        if (reused or "_kept_rows" in vars(self)) and self._plan_keeping(size)[0] is None:
            reused = False
            vars(self).pop("_kept_rows", None)  # subsets of this size need its memory
        for fitted in self._batches(subsets):
            places = [place for family, _ in fitted for place in family.places]
            try:
                scores.put(places, self._test(fitted, footprint, reused=reused))
            except FitError as error:
                subset = np.array(subsets[places[error.member]])
                raise problem.failure(subset, error.reason) from None
        return scores

    def _grouping(self, size: int) -> Grouping:
        rows, folds, classes = self.problem.rows, self.problem.folds, self.problem.n_classes
        parts, width = max(folds.parts, len(folds)), rows.shape[1]
        working = algebra_bytes(parts * (classes if self.covariance == "own" else 1), size, width)
        # The gaps between each class's means, in every part of every split.
        working += 24 * len(folds) * folds.parts * classes * min(size + SPARE_COLUMNS, width)
        return Grouping(
            rows,
            self._part_and_class,
            folds.parts * classes,
            diagonal=self.covariance == "diagonal",
            working=working + 4 * self._batch_bytes,
            numba=self._compiled,
            pool=classes if self.covariance == "shared" else 1,
        )

    @cached_property
    def _kept_bytes(self) -> int:
        return self._grouping(1).kept_bytes

    @cached_property
    def _part_and_class(self) -> Array:
        return class_cells(self.problem)

    @cached_property
    def _moments(self) -> GroupMoments:
        return self._grouping(1).moments()

    @cached_property
    def _kept_rows(self) -> StackedRows:
        return self.problem.rows.for_many_passes()

    def _footprint(self, size: int) -> Footprint:
        """Of a pass that tests models on subsets of this size."""
        counts = _MODEL_BYTES // 8
        line = 24 + (24 if self.problem.scoring in FROM_COUNTS else 48) * self.problem.n_classes
        held = 2 * self._part_and_class.nbytes + self._kept_bytes + self._grouping(size).working
        if self._bins_areas:
            counts = max(self._logit_bytes, _MODEL_BYTES // 2)
            held += counts + 32 * EDGES * min(size + SPARE_COLUMNS, self.problem.rows.shape[1])
        elif self._ranks_by_leads:
            held += _AREA_COPIES * self._leads_per_pass * self._logit_bytes
            line += 16 * self._leads_per_pass
        elif self._logit_bytes:
            copies = _AREA_COPIES if self.problem.scoring in AUCS else _LOGIT_COPIES
            held += copies * max(self._logit_bytes, _MODEL_BYTES // 2)
        return Footprint(
            cell=32, line=line, summary=counts, held=held, densifies=True, numba=self._compiled
        )

    @cached_property
    def _logit_bytes(self) -> int:
        """What one subset's logits take, if the scoring needs them all at once; or its bins."""
        problem = self.problem
        if problem.scoring in FROM_COUNTS or problem.scoring == LOG_LOSS:
            return 0
        if self._bins_areas:
            curves = problem.n_classes if problem.n_classes > 2 else 1
            return 16 * EDGES * curves * len(problem.folds)
        if self._ranks_by_leads:
            return 8 * self._n_tested
        itemsize = 4 if self._ranks_by_log_proba else 8
        return itemsize * problem.n_classes * self._n_tested

    @cached_property
    def _n_tested(self) -> int:
        return int((self.problem.folds.test @ self.problem.part_sizes).sum())

    @property
    def _bins_areas(self) -> bool:
        return self.problem.scoring in AUCS and is_long(self._n_tested)

    @property
    def _ranks_by_leads(self) -> bool:
        return self.problem.ranks_two_classes and not self._bins_areas

    @property
    def _leads_per_pass(self) -> int:
        return int(np.clip(_MODEL_BYTES // self._logit_bytes, 1, self.problem.rows.shape[1]))

    @property
    def _ranks_by_log_proba(self) -> bool:
        """Whether the areas of many classes are wanted, for which float32 holds enough digits."""
        problem = self.problem
        return problem.scoring in AUCS and problem.probabilistic and problem.n_classes > 2

    def _subset_bytes(self, size: int) -> int:
        """The memory of one subset's models, and of any logits."""
        folds, classes = self.problem.folds, self.problem.n_classes
        numbers = len(folds) * classes * (size**2 if self.covariance == "own" else size)
        return 8 * numbers + self._output_bytes

    @property
    def _output_bytes(self) -> int:
        return self._logit_bytes * (1 if self._ranks_by_leads else 4)

    @property
    def _batch_bytes(self) -> int:
        """That of the models that one pass tests. A few columns have too few subsets to fill it."""
        problem, width = self.problem, self.problem.rows.shape[1]
        scores = 8 * 4 * TEMPERATURES * len(problem.folds) * problem.n_classes
        return min((self._subset_bytes(width) + scores) << min(width, 24), _MODEL_BYTES)

    def _batches(self, subsets: Sequence[Subset]) -> Iterator[Fitted]:
        each = self._subset_bytes(max(map(len, subsets)))
        most = int(np.clip(_MODEL_BYTES // each, 1, FAMILY_SIZE))
        fitted: Fitted = []
        held = 0
        for family in subset_families(subsets, most, SPARE_COLUMNS):
            if fitted and held + self._output_bytes * len(family.places) > _MODEL_BYTES:
                yield fitted
                fitted, held = [], 0
            fitted.append((family, self._fit_family(family)))
            held += fitted[-1][1].nbytes + 16 * fitted[-1][1].constant.nbytes
            held += self._output_bytes * len(family.places)
        yield fitted

    def _fit_family(self, family: SubsetFamily) -> Models:
        folds, classes = self.problem.folds, self.problem.n_classes
        cells = self._moments.select(family.columns)
        by_class = cells.pooled_by_class(folds.train)
        together = cells.pooled(folds.train.repeat(classes, axis=1))
        return self.fit(by_class, together, family)

    def _test(self, fitted: Fitted, footprint: Footprint, *, reused: bool) -> Scores:
        """One pass over the rows, for all these models; and one more for an observer."""
        problem = self.problem
        columns = np.unique(np.concatenate([family.columns for family, _ in fitted]))
        rows = (self._kept_rows if reused else problem.rows).select_columns(columns)
        placed = [
            (replace(family, columns=np.searchsorted(columns, family.columns)), models)
            for family, models in fitted
        ]
        scores = self._test_placed(rows, placed, footprint)
        if problem.observer is None:
            return scores
        return observed_by_blocks(problem, scores, rows, partial(logits_of, placed), footprint.held)

    def _test_placed(self, rows: StackedRows, placed: Fitted, footprint: Footprint) -> Scores:
        problem, folds = self.problem, self.problem.folds
        trained, tested = folds.train @ problem.class_counts, folds.test @ problem.class_counts

        def summed(summarize: Callable[..., Any], *more: Any) -> Any:
            of_block = partial(summarize, *more, folds, problem.y, placed)
            return rows.reduce(of_block, footprint, "testing subsets")

        if problem.scoring in FROM_COUNTS:
            true_positives, n_predicted = summed(class_counts_of_block).transpose(2, 1, 0, 3)
            return problem.of_classes(true_positives, n_predicted, tested)
        if problem.scoring == LOG_LOSS:
            priors = trained / trained.sum(axis=1, keepdims=True)
            losses = summed(log_losses_of_block, priors).swapaxes(0, 1)
            values = -losses / tested.sum(axis=1)[:, None]
            return Scores.uncounted(values if problem.tempered else values[..., 0], axes=2)
        if self._bins_areas:
            sample, probabilistic = spread_sample(rows), problem.probabilistic
            edges = [
                np.sort(decision_values(logits_of(placed, sample, split), probabilistic))
                for split in range(len(folds))
            ]
            counts = summed(binned_counts_of_block, probabilistic, edges)
            return Scores.uncounted(binned_areas(counts).T, axes=2)
        outputs = log_proba_of if self._ranks_by_log_proba else logits_of
        blocks = summed(outputs_of_block, leads_of if self._ranks_by_leads else outputs)
        if self._ranks_by_log_proba:  # already log probabilities: do not normalize them again
            problem = replace(problem, probabilistic=False)
        by_split = []
        for split, parts in enumerate(zip(*blocks, strict=True)):
            (true, weights), logits = problem.tested_in(split), np.concatenate(parts, axis=2)
            by_split.append(problem.of_logits(logits, true, weights=weights).values)
        return Scores.uncounted(np.column_stack(by_split), axes=2)
