"""Follows what a learner says of each test row of one split, to store it and to find an error.

Scorers keep only sums. If a problem has an `Observer`, they show it their outputs too: whole, if
they hold the rows in memory, and otherwise a block at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.block import Block
from dimpipe.engine.memory import Footprint
from dimpipe.engine.session import holding
from dimpipe.learners.problem import LearningProblem, Scores
from dimpipe.learners.scoring.jackknife import Jackknife, JackknifeSums, Outputs
from dimpipe.learners.scoring.metrics import AUCS
from dimpipe.learners.scoring.ranking import decision_values, spread_sample
from dimpipe.stats.columns import StackedRows
from dimpipe.storage.labels import is_long

# Outputs are shown in bands of this many numbers, so that no copy is as large as they are.
_BAND_CELLS = 2**18
# The error of an area needs this many times fewer bins than the area does.
_COARSER = 8


@dataclass(frozen=True, eq=False)
class Observer:
    """For a problem of one split, whose training rows come first."""

    n_train: int
    jackknife: Jackknife | None
    write: Callable[[int, Outputs], None] | None
    """Stores the outputs from a test row on. A problem that has it scores only one subset."""


@dataclass(eq=False)
class _ModelSums:
    """One for each model, if there is a jackknife."""

    each: list[JackknifeSums]

    @classmethod
    def of(cls, problem: LearningProblem, start: int, outputs: list[Outputs]) -> Self:
        """Write and sum each model's outputs from test row `start` on."""
        observer = problem.observer
        assert observer is not None
        if observer.write is not None:
            observer.write(start, outputs[0])
        if observer.jackknife is None:
            return cls([])
        return cls(observer.jackknife.sums(problem, observer.n_train, start, outputs))

    def __iadd__(self, other: Self) -> Self:
        for own, more in zip(self.each, other.each, strict=True):
            own += more
        return self

    def added_to(self, scores: Scores, problem: LearningProblem) -> Scores:
        assert problem.observer is not None
        if (jackknife := problem.observer.jackknife) is None:
            return scores
        errors = [jackknife.error(problem, problem.observer.n_train, one) for one in self.each]
        return replace(scores, error=np.reshape(errors, scores.correct.shape))


def observed(
    problem: LearningProblem, scores: Scores, values: Array, predicted: Array | None = None
) -> Scores:
    """The scores, once any observer has seen the `values` that they were made from.

    Those are models x rows of predictions, or models x classes x rows of logits. `predicted` is
    for models whose predictions need not be the classes of their largest logits.
    """
    if problem.observer is None:
        return scores
    height = max(_BAND_CELLS * values.shape[-1] // values.size, 1)

    def band(start: int) -> _ModelSums:
        rows = slice(start, start + height)
        outputs = [Outputs.of(one) for one in values[..., rows]]
        if predicted is not None:
            pairs = zip(outputs, predicted[:, rows], strict=True)
            outputs = [replace(one, predicted=own) for one, own in pairs]
        return _ModelSums.of(problem, start, outputs)

    sums = band(0)
    for start in range(height, values.shape[-1], height):
        sums += band(start)
    return sums.added_to(scores, problem)


def observed_by_blocks(
    problem: LearningProblem,
    scores: Scores,
    rows: StackedRows,
    values_of: Callable[[Array], Array],
    held: int,
) -> Scores:
    """As `observed`, in a pass over the test part of `rows`, which `values_of` takes dense.

    `held` is the memory that the scorer keeps meanwhile.
    """
    assert problem.observer is not None
    models, jackknife = len(scores.values), problem.observer.jackknife
    if jackknife and problem.scoring in AUCS and is_long(rows.parts[-1].shape[0]):
        edges = np.sort(decision_values(values_of(spread_sample(rows)), problem.probabilistic))
        jackknife = replace(jackknife, edges=edges[..., ::_COARSER])
        problem = replace(problem, observer=replace(problem.observer, jackknife=jackknife))
    footprint = Footprint(
        cell=24,
        line=64 + (16 * models + 32) * max(problem.n_classes, 1),
        summary=models * jackknife.sums_bytes(problem) if jackknife else 0,
        held=held,
        densifies=True,
    )
    of_block = partial(_of_block, problem.without_rows(), values_of)
    with holding(*rows.parts):
        sums = StackedRows(rows.parts[-1:]).reduce(of_block, footprint, "predicting test rows")
    return sums.added_to(scores, problem)


def _of_block(
    problem: LearningProblem, values_of: Callable[[Array], Array], block: Block
) -> _ModelSums:
    outputs = [Outputs.of(one) for one in values_of(block.dense(FLOAT64))]
    return _ModelSums.of(problem, block.rows.start, outputs)
