"""Scores with no learner: how faithfully the reduced test rows represent the original ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, takewhile
from typing import NamedTuple, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.points import as_dense
from dimpipe.arrays.weights import divisor, total_weight, weighted, weighted_variance
from dimpipe.base.inputs import as_dataset
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Role, Step
from dimpipe.data.annotations import Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.engine.access import Access, access
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import Footprint
from dimpipe.engine.nested import in_this_thread
from dimpipe.engine.passes import map_tasks
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError
from dimpipe.evaluation.candidates import Candidate, preprocessing_steps
from dimpipe.evaluation.options import RECALL, RECONSTRUCTION, TRUSTWORTHINESS
from dimpipe.evaluation.splits import TrainTestSplit, transform
from dimpipe.learners.scoring.jackknife import Jackknife
from dimpipe.manifold.trustworthiness import (
    BAND,
    N_NEIGHBORS,
    ROUNDING,
    Distances,
    trustworthiness_of_rows,
)
from dimpipe.preprocessing.filter_rows import FilterRows
from dimpipe.preprocessing.impute import Impute
from dimpipe.stats.sampling import draw_rows, gather_rows, rows_at

Measures = dict[str, float]


@dataclass(frozen=True)
class Fidelity:
    measures: Measures
    errors: Measures
    """Their standard errors, if there was a jackknife."""


# Every pair of rows is compared, and the rows are held dense: very wide data gets fewer.
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 2000, 100, 4_000_000
_FEWEST_HELD_OUT = 3
# Recall is the share of so many nearest neighbours that are still so after the steps.
_RECALLED = 10
# A task centres the rows, or rebuilds them and subtracts; and it holds bands of distances.
_COPIES_IN_A_TASK, _BAND_BYTES = 4, 4096


@dataclass(frozen=True)
class ReferenceSpace:
    """The form of the original rows with which every candidate's output is compared."""

    n_steps: int = 0
    """The rows go through this many steps: the preprocessing that all candidates share."""
    standardized: bool = False
    """Whether they are then standardized, because the candidates' other preprocessing differs."""
    metric: str = "euclidean"
    """By which their neighbours are recalled."""

    @classmethod
    def of(cls, candidates: Sequence[Candidate], metric: str) -> Self:
        prefixes = {tuple(one.keys[: len(preprocessing_steps(one.steps))]) for one in candidates}
        shared = takewhile(lambda keys: len(set(keys)) == 1, zip(*prefixes, strict=False))
        all_preparing = {
            tuple(compress(one.keys, (step.role is Role.PREPARES for step in one.steps)))
            for one in candidates
        }
        return cls(len(list(shared)), len(prefixes) > 1 or len(all_preparing) > 1, metric)


class TrueNeighbors:
    """Each row's nearest among the others, found once for any number of reductions.

    A row that ties with the last of them counts as one, as in benchmarks of vector search.
    """

    def __init__(self, rows: Array, *, cosine: bool) -> None:
        size, distances = len(rows), Distances(rows, cosine=cosine)
        self.cosine, self.count = cosine, min(_RECALLED, (size - 1) // 2)
        # A bit for each pair of rows, since ties leave no bound on a row's neighbours.
        self._bits = np.empty((size, -(-size // 8)), np.uint8)
        for top in range(0, size, BAND):
            band = distances.band(top)
            last = np.argpartition(band, self.count - 1, axis=1)[:, [self.count - 1]]
            slack = ROUNDING * (distances.halves[top : top + BAND, None] + distances.halves[last])
            near = band <= np.take_along_axis(band, last, axis=1) + slack
            self._bits[top : top + BAND] = np.packbits(near, axis=1)

    def recall_of_rows(self, reduced: Array) -> Array:
        distances, recalls = Distances(reduced, cosine=self.cosine), np.empty(len(reduced))
        for top in range(0, len(reduced), BAND):
            found = np.argpartition(distances.band(top), self.count - 1, axis=1)[:, : self.count]
            near = np.unpackbits(self._bits[top : top + BAND], axis=1)
            recalls[top : top + BAND] = np.take_along_axis(near, found, axis=1).mean(axis=1)
        return recalls

    def chance_of_rows(self) -> Array:
        """The recall of neighbours that are drawn at random."""
        return np.bitwise_count(self._bits).sum(axis=1) / (len(self._bits) - 1)


class _Sample(NamedTuple):
    """Held-out rows, before and after the steps."""

    rows: Array
    weights: Array | None
    scale: Array
    neighbors: TrueNeighbors
    reduced: Array
    obs: Annotations
    """What the steps read of the rows, and need again to undo their work."""
    steps: list[Step]
    jackknife: Jackknife | None


def sample_size(split: TrainTestSplit, max_rows: int | None) -> int:
    """How many test rows to score."""
    assert split.raw_test is not None
    rows, width = split.raw_test.shape
    size = min(rows, max_rows or int(np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS)))
    if size < _FEWEST_HELD_OUT:
        raise DataError(
            f"{split.raw_test.name}: comparing neighbours needs {_FEWEST_HELD_OUT} held-out rows, "
            f'but has {size}. Lower "cv", or raise "test" or "max_rows".'
        )
    return size


def plan_fidelity(split: TrainTestSplit, n_samples: int) -> Access:
    assert split.raw_test is not None
    size = 8 * n_samples * (split.raw_test.shape[1] + split.test.shape[1])
    working = capacity().threads * (_COPIES_IN_A_TASK * size + _BAND_BYTES * n_samples)
    held = 2 * size + n_samples**2 // 8  # the true neighbours take a bit for each pair
    return access(split.test, Footprint(cell=16, held=held, finish=working))


def fidelity(
    split: TrainTestSplit,
    reference: ReferenceSpace,
    sizes: list[int],
    n_samples: int,
    seed: int,
    jackknife: Jackknife | None,
) -> tuple[list[Fidelity], Measures]:
    """The measures at each size of the split's last step, and those of keeping no column."""
    assert split.raw_test is not None
    original = transform(split.fitted[: reference.n_steps], split.raw_test)
    steps = list(split.fitted[reference.n_steps :])
    positions = draw_rows(original.shape[0], n_samples, seed)
    weighting = rows_at(original, positions).weighting
    weights = None if weighting is None else weighting[:]
    if any(step.passes_missing for step in steps):
        rows = _gathered(original.allowing_missing(), positions)
        _fill_with_means(rows, weights)
    else:
        rows = _gathered(original, positions)
    # Subtracting a row first makes the deviation of a constant column exactly 0.
    count = total_weight(weights, len(rows))
    std = np.sqrt(weighted_variance(rows - rows[0], weights) * count / (count - 1))
    # Such a column cannot be standardized. An infinite scale leaves it out.
    scale = np.where(std > 0, std, np.inf) if reference.standardized else np.ones(len(std))
    rows /= scale
    jackknife = jackknife and replace(jackknife, part=jackknife.part[positions])
    with reserving(rows.nbytes):
        reduced = _gathered(split.test, positions)
    neighbors = TrueNeighbors(rows, cosine=reference.metric == "cosine")
    names = (name for step in steps for name in step.annotations_used())
    found = rows_at(split.test, positions).obs.opened(names)
    obs = Annotations({name: one.select(slice(None)) for name, one in found.items()})
    shared = _Sample(rows, weights, scale, neighbors, reduced, obs, steps, jackknife)
    baseline = {
        RECALL: float(np.average(neighbors.chance_of_rows(), weights=weights)),
        TRUSTWORTHINESS: chance_trustworthiness(len(rows)),
        RECONSTRUCTION: float(((std / scale) ** 2).sum()),
    }
    return map_tasks(_measures, shared, sizes, label="scoring held-out rows"), baseline


def _gathered(data: Dataset, positions: Array) -> Array:
    every = np.arange(len(positions))
    rows = gather_rows(rows_at(data, positions), every, FLOAT64, label="drawing held-out rows")
    return as_dense(rows)


def _fill_with_means(rows: Array, weights: Array | None) -> None:
    """Fill missing values in place, so that all candidates are compared with the same rows."""
    missing = np.isnan(rows)
    counts = weighted(~missing.T, weights).sum(axis=1)
    means = np.nansum(weighted(rows.T, weights), axis=1) / divisor(counts)
    np.copyto(rows, means, where=missing)


def _measures(sample: _Sample, size: int) -> Fidelity:
    rows, weights, scale, neighbors, reduced, obs, steps, jackknife = sample
    if size:
        reduced = reduced[:, steps[-1].leading_columns(size)]
        steps = [*steps[:-1], steps[-1].truncated(size)]
    of_rows = {
        RECALL: neighbors.recall_of_rows(reduced),
        TRUSTWORTHINESS: trustworthiness_of_rows(rows, reduced),
    }
    steps = steps_to_invert(steps)
    if all(step.invertible for step in steps):
        with in_this_thread():
            scores = replace(as_dataset(reduced), source_obs=obs)
            residual = Pipeline(steps).inverse_transform(scores).to_numpy() / scale - rows
        of_rows[RECONSTRUCTION] = np.vecdot(residual, residual)
    found, every = Fidelity({}, {}), np.arange(len(rows))
    for name, values in of_rows.items():
        found.measures[name] = float(np.average(values, weights=weights))
        if jackknife is not None:
            found.errors[name] = jackknife.error_of_mean(values, every, weights)
    return found


def chance_trustworthiness(rows: int) -> float:
    """What an embedding with no information scores: each neighbour's rank is uniform."""
    count = min(N_NEIGHBORS, (rows - 1) // 2)
    excess = (rows - 1 - count) * (rows - count) / (2 * (rows - 1))
    return 1 - 2 * excess / (2 * rows - 3 * count - 1)


def steps_to_invert(steps: Sequence[Step]) -> list[Step]:
    """All but those that change no observed value or column, and so need no inverse."""
    return [step for step in steps if not isinstance(step, Impute | FilterRows)]
