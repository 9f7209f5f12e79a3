"""Steps that are made from moments alone, and so can take in new rows without the old."""

import copy
from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.arrays.moments import Moments
from dimpipe.base.inputs import as_dataset, with_labels
from dimpipe.base.step import Step, require_rows, warn
from dimpipe.base.wording import in_python_terms
from dimpipe.data.dataset import Dataset
from dimpipe.data.weighting import WeightTotals
from dimpipe.engine.access import access
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError, listing
from dimpipe.stats.moments import column_moments, scatter_footprint, scatter_moments
from dimpipe.storage.labels import as_text


@dataclass(frozen=True, eq=False)
class SeenRows:
    """The moments of some rows, and the totals that say in what unit their weights are."""

    moments: Moments
    totals: WeightTotals

    @classmethod
    def of(cls, data: Dataset, moments: Moments) -> Self:
        rows = data.shape[0]
        plain = WeightTotals(rows, True, 1.0, rows, rows)
        return cls(moments, plain if data.weighting is None else data.weighting.totals)

    def merged(self, other: "SeenRows") -> "SeenRows":
        """What one pass over both sets of rows would have found. Neither is changed."""
        totals = _merged_totals(self.totals, other.totals)
        moments = self._in_unit(totals.unit)
        moments += (
            other.moments if other.totals.unit == totals.unit else other._in_unit(totals.unit)
        )
        return SeenRows(replace(moments, magnitude=other.moments.magnitude), totals)

    def _in_unit(self, unit: float) -> Moments:
        moments, factor = self.moments, self.totals.unit / unit
        scatter = np.multiply(moments.scatter, factor, order="C")
        count, offset = moments.count * factor, moments.offset.copy()
        return replace(moments, count=count, scatter=scatter, offset=offset)


def _merged_totals(*parts: WeightTotals) -> WeightTotals:
    rows = sum(part.rows for part in parts)
    weight = sum(part.unit * part.total for part in parts)
    if all(part.whole for part in parts):
        return WeightTotals(rows, True, 1.0, weight, weight)
    # Kish's size. That of whole weights is not kept, so they count here as if they were equal.
    squares = sum(
        (part.unit * part.total / weight) ** 2 / min(part.effective, part.rows) for part in parts
    )
    return WeightTotals(rows, False, weight / rows, rows, 1 / squares)


class Updatable(Step):
    """A subclass passes the moments of its fit to `_remember`, and can learn from merged ones."""

    squares_to_update: ClassVar[int] = 0
    """How many columns x columns matrices an update holds; none if variances are enough."""

    def _mean_and_scatter(self, count: float) -> tuple[Array, Array]:
        """The moments of the rows so far, from what was learned."""
        raise NotImplementedError

    def _learn_merged(self, data: Dataset, seen: SeenRows) -> None:
        """Learn as a fit on all the `seen` rows would. `data` is only the new ones."""
        raise NotImplementedError

    def _saving_moments(self) -> Self:
        """The step to fit on the first rows of `partial_fit`."""
        return self.unfitted()

    def why_not_updatable(self) -> str:
        """The reason and the remedy, if its parameters or its fit rule out an exact update."""
        return ""

    def check_updatable(self, place: str = "") -> None:
        reason = self.why_not_updatable()
        if self.fitted and not reason and not hasattr(self, "row_totals_"):
            reason = "it was stored without moments, by an earlier dimpipe. Fit it again"
        if reason:
            raise JobError(f"{place}{self.name} cannot be updated exactly: {reason}.")

    def _remember(self, seen: SeenRows) -> None:
        self.row_totals_ = np.array([*astuple(seen.totals), seen.moments.precision.itemsize], float)

    def seen_rows(self) -> SeenRows:
        rows, whole, unit, total, effective, itemsize = self.row_totals_.tolist()
        precision = np.dtype(f"f{int(itemsize)}")
        moments = Moments(total, *self._mean_and_scatter(total), precision=precision)
        return SeenRows(moments, WeightTotals(int(rows), bool(whole), unit, total, effective))

    def with_new_moments(self, data: Dataset) -> Dataset:
        """These rows with the moments that an update needs, from one pass unless they are known."""
        require_rows(data, self.name, least=1)
        if not self.squares_to_update:
            return replace(data, moments=column_moments(data))
        # Products that are finer than those of the fit would not make the sum more accurate.
        precision = np.promote_types(data.dtype, self.seen_rows().moments.precision)
        precision = min(precision, FLOAT64)
        footprint = scatter_footprint(data, precision)
        # Refuse here, before the pass, if the algebra after it would not fit.
        access(data, replace(footprint, finish=self.squares_to_update * footprint.summary))
        with reserving(footprint.summary):
            return replace(data, moments=scatter_moments(data, precision))

    def updated(self, data: Dataset, earlier: SeenRows) -> Self:
        """A copy that has learned from the earlier rows and these, which carry their moments."""
        assert data.moments is not None
        moments = data.moments if self.squares_to_update else data.moments.diagonal()
        seen, step = earlier.merged(SeenRows.of(data, moments)), copy.copy(self)
        step._learn_merged(data, seen)
        step._remember(seen)
        return step

    @in_python_terms()
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn as `fit` would from these rows and the earlier ones. A failure changes nothing."""
        self.checked()
        self.check_updatable()
        given = as_dataset(X, self.features if self.fitted else None)
        data = with_labels(given, None, sample_weight)
        if self.fitted:
            data = self.with_new_moments(self._aligned(data).counted_rows())
            check_same_levels(self, given)
            step = self.updated(data, self.seen_rows())
        else:
            step = self._saving_moments()
            step.fit_dataset(data)
        vars(self).update({f"{name}_": value for name, value in step.learned().items()})
        self._features = step.features
        warn(X, data, self.notices())
        return self


def check_same_levels(step: Step, data: Dataset) -> None:
    """Refuse new rows that would have given a categorical column other indicators."""
    for category in step.features.categories:
        if category.name not in data.obs:
            continue
        found = data.obs[category.name].as_category()
        *counts, gaps = found.counts()
        assert found.levels is not None
        levels = as_text(found.levels)[np.flatnonzero(counts)].tolist()
        unknown = [level for level in levels if level not in category.levels]
        if unknown or (gaps and not category.has_gaps):
            raise DataError(
                f'{data.name}, column "{category.name}": the model cannot be updated exactly: '
                f"it has no indicator of its own for {listing(unknown) if unknown else 'gaps'}. "
                "Fit again on all the rows."
            )
