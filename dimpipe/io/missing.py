"""Missing values: columns that have no value at all, and rows that lack some."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.data.bad_values import BadValueError
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.lookup import row_annotations
from dimpipe.engine.bands import vector_of_rows
from dimpipe.engine.memory import Footprint
from dimpipe.errors import DataError
from dimpipe.io.annotating import categorical_names
from dimpipe.io.columns import with_grid
from dimpipe.io.request import Request, spare_memory
from dimpipe.io.tables.roles import left_out
from dimpipe.stats.column_stats import column_stats
from dimpipe.storage.calls import Calls
from dimpipe.storage.labels import held_if_short, mapped_labels, persisted
from dimpipe.storage.masks import count_true, first_true
from dimpipe.storage.scratch import Unparsed
from dimpipe.storage.source import glance_height
from dimpipe.units import MB, counted

# A matrix with no names is not searched for empty columns if its first rows lie in chunks this big.
_MOST_DECODED_BYTES = 64 * MB


def handle_missing(data: Dataset, request: Request) -> Dataset:
    """Leave out empty columns, and drop incomplete rows if asked. Refuse a row with no group.

    A missing target is refused only by what uses it.
    """
    floats = data.dtype.kind == "f" and data.source.readable and data.shape[1] > 0
    scans = floats and not request.skips(data.source.nbytes)
    # Some of many variants always begin with gaps, so a plan would take those for empty.
    if floats and request.wanted is None and not (data.sparse or isinstance(data.source, Calls)):
        data = _without_empty_columns(data, scans)
    if request.options.drop_incomplete_rows:
        labels = {"target", "groups", "weights"} - request.optional
        masks = [_absent(values) for one in labels if (values := getattr(data, one)) is not None]
        if data.targets is not None:
            masks.append(held_if_short(mapped_labels(_lacks_any, data.targets)))
        if scans:
            masks.append(_incomplete(data))
        categories = row_annotations(data, categorical_names(data, request), "categorical")
        masks += (
            data.kept(held_if_short(one.mapped(Annotation.gaps))) for one in categories.values()
        )
        return _without_rows(data, masks)
    if data.groups is not None and "groups" in request.options.labels.keys() - request.optional:
        absent = _absent(data.groups)
        if count := count_true(absent):
            raise DataError(
                f'{data.place_of(first_true(absent))}: "groups" has no value (in '
                f"{counted(count, 'row')}). Fill it in, or set "
                '"drop_incomplete_rows: true" under "input".'
            )
    return data


def _absent(labels: Any) -> Any:
    if getattr(labels, "hashes", None) is not None:
        return held_if_short(mapped_labels(np.logical_not, labels.hashes))
    is_gap = partial(np.equal, np.array("", object)) if labels.dtype.kind == "O" else np.isnan
    return held_if_short(mapped_labels(is_gap, labels))


def _lacks_any(values: Array) -> Array:
    return np.asarray(np.isnan(values).any(axis=1))


def _without_empty_columns(data: Dataset, scans: bool) -> Dataset:
    """Leave out the columns that have no value.

    Only those whose first rows are empty need a pass. Without `scans`, they are taken to be empty.
    """
    empty = np.asarray(_first_gaps(data)[1].all(axis=0))
    if empty.any() and scans:
        suspects = data.select_columns(np.flatnonzero(empty))
        empty[empty] = column_stats(suspects).missing == data.shape[0]
    if empty.all() and scans:
        raise DataError(f"{data.name}: every value is missing. Check that it was written in full.")
    if empty.all() or not empty.any():
        return data
    notice = f"{data.name}: {counted(int(empty.sum()), 'column')} left out for having no values."
    if data.columns is not None:
        notice = left_out(data.name, data.columns[empty].tolist(), "for having no values")
    kept = with_grid(data).select_columns(np.flatnonzero(~empty))
    return kept.with_notices(notice)


def first_gap(data: Dataset) -> str | None:
    """Where a value is missing among the first rows, if one is, with the remedy."""
    source = data.source.start if isinstance(data.source, Unparsed) else data.source
    if source is None or not source.readable or data.sparse or data.dtype.kind != "f":
        return None
    start, gaps = _first_gaps(replace(data, source=source))
    if not gaps.any():
        return None
    row, column = np.argwhere(gaps)[0].tolist()
    stored = column if data.view.columns is None else data.view.columns[column]
    return str(BadValueError(start + row, stored, np.nan, 0).explained(source, data.stored_names()))


def _first_gaps(data: Dataset) -> tuple[int, Array]:
    """The first kept row, and a mask of the gaps in a few from there: none, if costly to read."""
    source = data.source
    height, width = source.shape
    rows = glance_height(source)
    bare = data.columns is None and data.grid is None
    decoded = min(source.chunk_shape[0], height) * width * source.dtype.itemsize
    if (bare and decoded > _MOST_DECODED_BYTES) or source.tile_bytes(rows, width) > spare_memory():
        return 0, np.zeros((1, data.shape[1]), bool)
    start = 0 if data.keep is None else first_true(data.keep)
    if data.keep is not None:  # rows that are left out have no say, and their chunks stay unread
        rows = int(np.append(data.keep[start : start + rows], False).argmin())
    gaps = np.isnan(source.read_rows(slice(start, start + rows)))
    return start, gaps if data.view.columns is None else gaps[:, data.view.columns]


def _incomplete(data: Dataset) -> Array:
    """A mask of the rows that lack a feature."""
    rows, label = data.allowing_missing(), "finding gaps"
    return vector_of_rows(rows, _incomplete_in_block, np.dtype(bool), Footprint(), label=label)[0]


def _incomplete_in_block(block: Block) -> tuple[Array, int]:
    if not block.sparse:
        return np.isnan(block.raw).any(axis=1), 0
    before = np.append(0, np.cumsum(np.isnan(block.raw.data)))
    return np.diff(before[block.raw.indptr]) > 0, 0


def _in_none(*masks: Array) -> Array:
    return ~np.any(masks, axis=0)


def _without_rows(data: Dataset, masks: list[Any]) -> Dataset:
    if not (masks := [mask for mask in masks if count_true(mask)]):
        return data
    kept = persisted(mapped_labels(_in_none, *masks))
    if (dropped := len(kept) - count_true(kept)) == len(kept):
        raise DataError(
            f'{data.name}: every row lacks a value. Start with an "impute" step instead of '
            '"drop_incomplete_rows", or "exclude" the columns with most gaps.'
        )
    notice = f"{data.name}: {dropped:,} of {len(kept):,} rows left out as incomplete."
    return data.select_rows(kept).with_notices(notice)
