"""Work on long vectors, such as a target or a mask of rows, as tasks over bands of them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from dask.task_spec import DataNode

from dimpipe.arrays.core import Array, DType
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import capacity
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.session import current
from dimpipe.engine.tasks import Tasks, run_tasks
from dimpipe.storage.labels import StoredLabels, is_long, sum_bands
from dimpipe.storage.scratch import ScratchFile, Spilled


def sum_spans(
    function: Callable[[slice], Any],
    spans: Sequence[slice],
    *,
    label: str = "working on labels",
    small: bool = True,
) -> Any:
    """The sum of `function(span)`. It is no pass over the data, and is not journaled."""
    threads = capacity().threads
    tasks = Tasks(_call, function, lambda at: [DataNode(None, spans[at])], len(spans), threads)
    tasks.small = small
    [total] = run_tasks(tasks, label, merge=True, reads=False)
    return total


def _call(function: Callable[[slice], Any], span: slice) -> Any:
    return function(span)


def write_to_scratch(labels: StoredLabels) -> Any:
    """The same labels, computed once by the workers. Those with `levels` stay coded."""
    codes = labels.codes
    if not has_shared_scratch():
        values = StoredLabels.of(np.concatenate(sum_bands(_listed, codes)))
    else:
        stored = _new_vector(len(codes), codes.dtype)
        write = partial(_write_band, stored.path, codes.dtype)
        sum_bands(write, codes, StoredLabels(np.arange, len(codes)))
        values = StoredLabels(stored.span, len(codes))
    return replace(values, levels=labels.levels, hashes=labels.hashes)


def vector_of_rows(
    data: Dataset,
    function: Callable[[Block], tuple[Array, Any]],
    dtype: DType,
    footprint: Footprint,
    *,
    label: str,
) -> tuple[Any, Any]:
    """A pass in which each block gives a value for each of its rows, and a summary.

    Returns the values, which are on scratch if they are many, and the sum of the summaries.
    """
    rows = data.shape[0]
    stored = _new_vector(rows, dtype) if is_long(rows) and has_shared_scratch() else None
    summarize = partial(_of_block, function, None if stored is None else stored.path)
    footprint = with_vector(footprint, data, dtype)
    found = reduce_blocks(data, summarize, footprint, label=label, pure=stored is None)
    values = np.concatenate(found.parts) if stored is None else StoredLabels(stored.span, rows)
    return values, found.summary


def with_vector(footprint: Footprint, data: Dataset, dtype: DType) -> Footprint:
    """The footprint of a pass, with the values that `vector_of_rows` would hold."""
    if is_long(data.shape[0]) and has_shared_scratch():
        return footprint
    return replace(footprint, held=footprint.held + 2 * dtype.itemsize * data.shape[0])


def has_shared_scratch() -> bool:
    """Whether every worker can open the files of the scratch folder."""
    session = current()
    if not capacity().cluster or session.in_share:
        return True
    return session.scratch is not None and session.remote_scratch is None


@dataclass(eq=False)
class _Values:
    parts: list[Array]
    summary: Any

    def __iadd__(self, other: Self) -> Self:
        self.parts += other.parts
        self.summary += other.summary
        return self


def _of_block(
    function: Callable[[Block], tuple[Array, Any]], path: Path | None, block: Block
) -> _Values:
    values, summary = function(block)
    if path is not None:
        _write_at(path, values, block.rows.start)
    return _Values([values] if path is None else [], summary)


def _new_vector(length: int, dtype: DType) -> Spilled:
    file = ScratchFile(current().scratch)
    os.truncate(file.path, length * dtype.itemsize)
    return Spilled(file, (length,), dtype)


def _listed(band: Array) -> list[Array]:
    return [band]


def _write_band(path: Path, dtype: DType, band: Array, rows: Array) -> int:
    _write_at(path, band.astype(dtype, casting="safe", copy=False), int(rows[0]))
    return len(band)


def _write_at(path: Path, values: Array, row: int) -> None:
    with path.open("r+b") as file:
        file.seek(row * values.itemsize)
        file.write(np.ascontiguousarray(values).view(np.uint8).data)
