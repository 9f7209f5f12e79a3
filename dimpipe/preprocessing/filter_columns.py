"""The `filter_columns` step."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.block import Block
from dimpipe.data.conditions import Where
from dimpipe.data.dataset import Dataset
from dimpipe.data.schema import default_names
from dimpipe.data.where import columns_meeting
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import cheapest_access, stays_sparse
from dimpipe.errors import BudgetError, DataError
from dimpipe.params import Count, Fraction, Natural, doc, mistake_at
from dimpipe.preprocessing.filter_rows import Share
from dimpipe.stats.calls import are_calls, call_sums, with_sums
from dimpipe.stats.column_stats import reduce_by_column
from dimpipe.stats.correlated import correlated, counts_bits, first_of_each, plan_correlated
from dimpipe.stats.majority import majority_footprint, majority_shares
from dimpipe.units import counted

_RULES = ("where", "min_nonzero", "max_missing", "min_maf", "max_constant", "max_correlation")
# A figure within this share of its limit is at it, whatever the rounding of its sums.
_SLACK = 1e-12


class FilterColumns(Step):
    """Drop the columns that lie outside some limits, each of which is included.

    The rules apply in the order below, each to the columns that are left. One pass, two more for
    `max_constant` and one for `max_correlation`. A categorical column stays or goes whole, by
    `max_missing` and `max_constant` alone.
    """

    name = "filter_columns"
    role = Role.PREPARES
    takes_missing = True
    dimensions = {"support": ("feature",), "dropped_by": ("feature",)}

    where: Annotated[Where | None, doc("Conditions on the columns' annotations.")] = None
    min_nonzero: Annotated[Natural | None, doc("The fewest values that are not zero.")] = None
    max_missing: Annotated[Share | None, doc("The largest fraction of missing values.")] = None
    min_maf: Annotated[
        Annotated[float, Field(ge=0, le=0.5)] | None,
        doc("For allele counts of 0 to 2: the least frequency of the rarer allele."),
    ] = None
    max_constant: Annotated[
        Annotated[float, Field(ge=0.5, lt=1)] | None,
        doc("The largest share of its values that the commonest may have."),
    ] = None
    max_correlation: Annotated[
        Fraction | None,
        doc("The largest correlation, of either sign, with an earlier kept column."),
    ] = None
    window: Annotated[Count | None, doc("Compare only with this many columns before.")] = None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        if parameters.window and parameters.max_correlation is None:
            raise mistake_at(("window",), "window needs max_correlation. Add that, or remove it.")
        return parameters

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        rules = self._rules()
        left = (
            _columns_in(data, columns_meeting(data, rules["where"])) if "where" in rules else data
        )
        accesses, passes = [cheapest_access(left, _footprint(left))], int(self._needs_counts())
        if "max_constant" in rules:
            accesses.append(cheapest_access(left, majority_footprint(left)))
            passes += 2
        if "max_correlation" in rules:
            try:
                accesses.append(plan_correlated(left, self._window(left), gaps=False))
            except BudgetError as error:
                advice = f'{error} Or compare fewer columns, as in "window: 50".'
                raise BudgetError(advice, error.needed) from None
            passes += 1
        return StepPlan(
            f"columns held to {', '.join(rules) or 'no limit'}",
            passes,
            max(accesses, key=lambda way: way.peak),
            output=with_sums(left, np.empty(0)) if self._sums_calls(data) else left,
            model_bytes=9 * data.shape[1],
            numba="max_correlation" in rules and counts_bits(left),
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        rules, width = self._rules(), data.shape[1]
        self.dropped_by_, self.support_ = np.full(width, "", object), np.ones(width, bool)
        self.variables_ = (
            data.schema.variables() if data.categories and data.schema else np.arange(width)
        )
        indicators = data.schema.is_indicator if data.schema else np.zeros(width, bool)
        if "where" in rules:
            self._drop(data, "where", ~columns_meeting(data, rules["where"]))
        nonzero, missing, mean = measures = np.zeros((3, width))
        sums = np.zeros((4, width))
        if self._sums_calls(data):
            sums[:, self.support_] = call_sums(_columns_in(data, self.support_))
            measures[:] = _measures(data.shape[0], *sums[:3])
        elif self._needs_counts():
            left = _columns_in(data, self.support_).allowing_missing()
            found = reduce_by_column(left, _sums, _footprint(left), label="counting")
            measures[:, self.support_] = _measures(*found)
        if "min_nonzero" in rules:
            few = nonzero < rules["min_nonzero"] * (1 - _SLACK)
            self._drop(data, "min_nonzero", few & ~indicators)
        if "max_missing" in rules:
            absent = np.where(data.gap_indicators(), mean, missing)
            self._drop(data, "max_missing", absent > rules["max_missing"] + _SLACK)
        if "min_maf" in rules:
            self._check_allele_counts(data, mean)
            rare = np.minimum(mean, 2 - mean) / 2 < rules["min_maf"] - _SLACK
            self._drop(data, "min_maf", rare & ~indicators)
        if "max_constant" in rules:
            shares = np.where(indicators, mean, 0)
            if (numbers := self.support_ & ~indicators).any():
                shares[numbers] = majority_shares(_columns_in(data, numbers))
            self._drop(data, "max_constant", shares > rules["max_constant"] + _SLACK)
        if "max_correlation" in rules and (numbers := self.support_ & ~indicators).sum() > 1:
            left, gaps = _columns_in(data, numbers), bool(missing[numbers].any())
            band = correlated(
                left, mean[numbers], self._window(left), rules["max_correlation"], gaps
            )
            numbers[numbers] = ~first_of_each(band)
            self._drop(data, "max_correlation", numbers)
        if not self._sums_calls(data):
            return None
        return with_sums(self._transform(data), sums[:, self.support_])

    def _rules(self) -> dict[str, Any]:
        given = {name: getattr(self.checked(), name) for name in _RULES}
        return {name: limit for name, limit in given.items() if limit is not None and limit != {}}

    def _needs_counts(self) -> bool:
        return bool(self._rules().keys() - {"where"})

    def _sums_calls(self, data: Dataset) -> bool:
        """Whether its pass finds the sums of genotypes, which `impute` then need not."""
        return self._needs_counts() and are_calls(data)

    def _window(self, data: Dataset) -> int:
        return max(min(self.checked().window or data.shape[1], data.shape[1] - 1), 1)

    def _check_allele_counts(self, data: Dataset, mean: Array) -> None:
        if len(odd := np.flatnonzero((mean < 0) | (mean > 2))):
            column = odd[0] if data.columns is None else f'"{data.columns[odd[0]]}"'
            raise DataError(
                f"{data.name}, column {column}: min_maf is for allele counts of 0 to 2, but the "
                f"mean is {mean[odd[0]]:.3g}. Leave out the column, or min_maf."
            )

    def _drop(self, data: Dataset, rule: str, outside: Array) -> None:
        dropped = self.support_ & np.isin(self.variables_, self.variables_[outside])
        self.dropped_by_[dropped] = rule
        self.support_ &= ~dropped
        if not self.support_.any():
            raise DataError(
                f"{data.name}: {self.name} leaves no column, with {self.findings()[0]}. Widen the "
                "limits."
            )

    def _transform(self, data: Dataset) -> Dataset:
        return _columns_in(data, self.support_)

    def _names_out(self, names_in: Array) -> Array:
        return names_in[self.support_]

    def get_support(self, indices: bool = False) -> Array:
        self.require_fitted()
        return np.flatnonzero(self.support_) if indices else self.support_

    def inputs_used(self, outputs: Array) -> Array:
        used = np.array(self.support_, bool)
        used[used] = outputs
        return used

    def findings(self) -> list[str]:
        reasons = self.dropped_by_[np.unique(self.variables_, return_index=True)[1]]
        counts = {rule: int(np.count_nonzero(reasons == rule)) for rule in _RULES}
        why = ", ".join(f"{count:,} by {rule}" for rule, count in counts.items() if count)
        dropped = f"{sum(counts.values()):,} of {counted(len(reasons), 'column')} dropped"
        return [f"{dropped}: {why}" if why else dropped]

    def notices(self) -> list[str]:
        return [] if self._rules() else ["no limit is set, so every column stays."]


def _columns_in(data: Dataset, mask: Array) -> Dataset:
    """The columns under a mask. Unnamed ones keep their numbers, in names such as x3."""
    left = data.select_columns(np.flatnonzero(mask))
    if data.columns is not None or data.grid is not None:
        return left
    return replace(left, columns=default_names(np.flatnonzero(mask)))


def _footprint(data: Dataset) -> Footprint:
    return Footprint(cell=26, summary=32 * data.shape[1], densifies=not stays_sparse(data))


def _measures(
    rows: Any, missing: Array, nonzero: Array, total: Array
) -> tuple[Array, Array, Array]:
    """Each column's count of non-zeros, fraction of missing values, and mean."""
    return nonzero, missing / rows, total / np.where(rows > missing, rows - missing, np.inf)


def _sums(block: Block) -> Array:
    values, gaps = block.without_gaps(FLOAT64)
    rows = block.shape[0] if block.weights is None else block.weights.sum()
    sums = np.zeros((4, block.shape[1]))
    sums[0], sums[2], sums[3] = rows, block.column_sums(values != 0), block.column_sums(values)
    if gaps is not None:
        sums[1] = block.column_sums(gaps)
    return sums
