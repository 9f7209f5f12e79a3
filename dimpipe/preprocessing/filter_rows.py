"""The `filter_rows` step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT64, Array, Matrix
from dimpipe.base.inputs import as_dataset
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import columns_matching
from dimpipe.engine.access import access
from dimpipe.engine.bands import vector_of_rows, with_vector
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import stays_sparse
from dimpipe.errors import DataError, listing
from dimpipe.params import Natural, doc, mistake_at
from dimpipe.storage.masks import count_true, repeated
from dimpipe.units import counted

Share = Annotated[float, Field(ge=0, le=1)]

_BOOL = np.dtype(bool)
_LIMITS = ("min_nonzero", "max_nonzero", "min_sum", "max_sum", "max_missing")


class FilterRows(Step):
    """Drop the rows that lie outside some limits, each of which is included.

    One pass, for new rows too. Missing values count in neither the sums nor the non-zeros. Ids,
    the target and all other labels follow their rows.
    """

    name = "filter_rows"
    role = Role.PREPARES
    takes_missing = True
    drops_rows = True
    dimensions = {"share_columns": ("pattern", "feature"), "n_outside": ("limit",)}

    min_nonzero: Annotated[Natural | None, doc("The fewest values that are not zero.")] = None
    max_nonzero: Annotated[Natural | None, doc("The most.")] = None
    min_sum: Annotated[float | None, doc("The least sum.")] = None
    max_sum: Annotated[float | None, doc("The greatest.")] = None
    max_missing: Annotated[Share | None, doc("The largest fraction of missing values.")] = None
    max_share: Annotated[
        dict[str, Share] | None,
        doc("The largest share of the sum in the columns of each pattern, as in {MT-*: 0.1}."),
    ] = None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        for measure in ("nonzero", "sum"):
            low, high = (getattr(parameters, f"{end}_{measure}") for end in ("min", "max"))
            if None not in (low, high) and low > high:
                problem = f"min_{measure} is over max_{measure}, so no row could stay. Swap them."
                raise mistake_at((f"min_{measure}",), problem)
        return parameters

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        limits = self._limits()
        return StepPlan(
            f"rows held to {', '.join(limits) or 'no limit'}; what follows is planned for them all",
            passes=self.transforming_passes(),
            access=access(data, with_vector(_footprint(data), data, _BOOL)),
            output=data,
            choices=self._share_columns(data),
        )

    def transforming_passes(self) -> int:
        return 1 if self._limits() else 0

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset:
        self.share_columns_ = plan.choices
        found = self._check_rows(data)
        self.n_outside_, self.n_samples_seen_ = found.outside, data.shape[0]
        self.n_dropped_ = found.dropped
        return self._kept(data, found, "Widen the limits")

    def _transform(self, data: Dataset) -> Dataset:
        found = self._check_rows(data)
        notice = f"{self.name}: {self._describe(found.dropped, data.shape[0], found.outside)}."
        remedy = "New rows are held to the model's limits: fit it with wider ones"
        return self._kept(data, found, remedy).with_notices(notice)

    def get_mask(self, X: Any) -> Array:
        """Which rows of `X` stay. Use it on labels that are kept apart from `X`."""
        return self._check_rows(self._aligned(as_dataset(X, self.features))).mask[:]

    def _limits(self) -> dict[str, float]:
        parameters = self.checked()
        limits = {name: getattr(parameters, name) for name in _LIMITS}
        limits |= {
            f"max_share of {key}": most for key, most in (parameters.max_share or {}).items()
        }
        return {name: limit for name, limit in limits.items() if limit is not None}

    def _share_columns(self, data: Dataset) -> Array:
        patterns = self.checked().max_share or {}
        names = np.arange(data.shape[1]).astype(str) if data.columns is None else data.columns
        masks = np.zeros((len(patterns), data.shape[1]), bool)
        for mask, pattern in zip(masks, patterns, strict=True):
            if not (found := columns_matching(pattern, names, data.var)):
                raise DataError(
                    f'{data.name}: no column fits "{pattern}" of max_share, in which letter case '
                    f"counts. {_pattern_hint(pattern, names, data)}"
                )
            mask[found] = True
        return masks

    def _check_rows(self, data: Dataset) -> "_RowMask":
        if not (limits := self._limits()):
            return _RowMask(repeated(np.ones(1, bool), data.shape[:1]), np.zeros(0, np.int64))
        columns = np.vstack([np.ones(data.shape[1]), data.gap_indicators(), self.share_columns_])
        names = data.variable_names()
        check = _RowLimits(limits, columns, data.shape[1] if names is None else len(names))
        rows, footprint = data.allowing_missing(), _footprint(data)
        return _RowMask(*vector_of_rows(rows, check, _BOOL, footprint, label="filtering rows"))

    def _kept(self, data: Dataset, found: "_RowMask", remedy: str) -> Dataset:
        if found.dropped == data.shape[0]:
            raise DataError(
                f"{data.name}: {self.name} leaves no row, with "
                f"{self._describe(found.dropped, found.dropped, found.outside)}. {remedy}."
            )
        return data.select_rows(found.mask) if found.dropped else data

    def _describe(self, dropped: int, rows: int, outside: Array) -> str:
        counts = zip(self._limits(), outside.tolist(), strict=True)
        reasons = ", ".join(f"{count:,} by {name}" for name, count in counts if count)
        summary = f"{dropped:,} of {counted(rows, 'row')} dropped"
        return f"{summary}: {reasons}" if reasons else summary

    def findings(self) -> list[str]:
        return [self._describe(self.n_dropped_, self.n_samples_seen_, self.n_outside_)]

    def notices(self) -> list[str]:
        return [] if self._limits() else ["no limit is set, so every row stays."]


def _pattern_hint(pattern: str, names: Array, data: Dataset) -> str:
    for spelling in (pattern.lower(), pattern.upper()):
        if columns_matching(spelling, names, data.var):
            return f'Did you mean "{spelling}"?'
    return f"Correct it or remove it. The columns are {listing(names, 4)}."


def _footprint(data: Dataset) -> Footprint:
    return Footprint(cell=18, line=64, densifies=not stays_sparse(data))


@dataclass(frozen=True, eq=False)
class _RowMask:
    mask: Any
    """Which rows stay. Of many rows, it is on scratch."""
    outside: Array
    """How many rows lie outside each limit."""

    @property
    def dropped(self) -> int:
        return len(self.mask) - count_true(self.mask)


@dataclass(frozen=True, eq=False)
class _RowLimits:
    """For a block: a mask of the rows inside every limit, and the count outside each."""

    limits: dict[str, float]
    columns: Array
    """Masks of the columns to sum: all, the indicators of gaps, and those of each pattern."""
    n_variables: int

    def __call__(self, block: Block) -> tuple[Array, Array]:
        values, gaps = block.without_gaps(FLOAT64)
        every, absent_levels, *patterns = self.columns
        total = cache(lambda: values @ every)
        measures: dict[str, Callable[[], Any]] = {
            "sum": total,
            "nonzero": cache(lambda: _count(values)),
            "missing": lambda: (_count(gaps) + values @ absent_levels) / self.n_variables,
        }
        shares = (values @ part / np.where(total() == 0, 1, total()) for part in patterns)
        outside = []
        for name, limit in self.limits.items():
            end, measure = name.split("_", 1)
            found = measures[measure]() if measure in measures else next(shares)
            outside.append(found < limit if end == "min" else found > limit)
        return ~np.any(outside, axis=0), np.count_nonzero(outside, axis=1)


def _count(values: Matrix | None) -> Any:
    """The number of non-zeros in each row."""
    if values is None:
        return 0
    if isinstance(values, np.ndarray):
        return np.count_nonzero(values, axis=1)
    return np.diff(values.indptr) if values.data.all() else values.count_nonzero(axis=1)
