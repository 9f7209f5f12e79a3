"""Rebuilds the input from what fitted steps made of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.base.lineage import passed_columns, used_columns
from dimpipe.base.step import Role, Step
from dimpipe.data.annotations import Annotations
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import RowMap
from dimpipe.errors import JobError
from dimpipe.units import counted

# Like selectors, these leave as it is each value that they keep.
_KEEPING_VALUES = ("impute", "filter_rows", "filter_columns")


def reconstructed(
    name: str, steps: Mapping[str, Step], rows: Dataset, components: int | None = None
) -> Dataset:
    """The last step's rows in the input's units, and in those of its columns that were kept.

    Only so many `components` of the last reduction count. `name` is the result's, for messages.
    """
    undone = list(dropwhile(_keeps_values, chain := list(steps.values())))
    reducers = [step for step in undone if step.role is Role.REDUCES]
    _check(name, steps, reducers, components)
    data = rows
    step: Any
    for step in reversed(undone):
        if components is not None and step is reducers[-1]:
            leading = step.leading_columns(components)
            data = _widened(data.select_columns(leading), leading, data.shape[1])
        if not _keeps_values(step):
            grid = None if step.role is Role.REDUCES else step.grid
            data = step.inverse_transform(_described(data, None, grid, Annotations()))
        elif data.shape[1] < (width := step.n_features_in_):
            data = _widened(data, np.flatnonzero(used_columns([step], width)), width)
    if undone:
        data = data.select_columns(passed_columns(undone))
    columns = chain[0].features.select(passed_columns(chain))
    return _described(data, columns.names, columns.grid, columns.var)


def _keeps_values(step: Step) -> bool:
    return step.role is Role.SELECTS or step.name in _KEEPING_VALUES


def _check(
    name: str, steps: Mapping[str, Step], reducers: list[Step], components: int | None
) -> None:
    for position, (key, step) in enumerate(steps.items()):
        if not (step.invertible or _keeps_values(step)):
            earlier = any(one.role is Role.REDUCES for one in list(steps.values())[:position])
            remedy = "Name an earlier step with --step" if earlier else "Run the job without it"
            raise JobError(
                f"{name}: {key} has no inverse, so the input cannot be rebuilt. {remedy}."
            )
    if components is None:
        return
    if not reducers:
        raise JobError(f"{name}: no step makes components. Leave out --components.")
    if not 1 <= components <= (most := len(reducers[-1].get_feature_names_out())):
        raise JobError(
            f"{name}: {reducers[-1].name} has {counted(most, 'component')}. Give --components a "
            f"number from 1 to {most:,}, not {components}."
        )


def _described(data: Dataset, names: Array | None, grid: Any, var: Annotations) -> Dataset:
    return replace(data, columns=names, grid=grid, var=var, schema=None)


def _widened(data: Dataset, positions: Array, width: int) -> Dataset:
    """These columns at their positions, among zeros."""
    function = partial(_among_zeros, positions, width, data.float_dtype)
    return data.mapped(RowMap(function, width, data.float_dtype, row_bytes=16 * data.shape[1]))


def _among_zeros(positions: Array, width: int, dtype: DType, block: Block) -> Array:
    values = np.zeros((block.shape[0], width), dtype)
    values[:, positions] = block.dense(dtype)
    return values
