"""A result's rows, or a table of its model, as the table that a writer is asked for.

Rows lie beside the columns that were kept. A selection's columns are written as the input had
them. One that has an annotation of its name, as a categorical column has, is that annotation; any
other is cast to the type in the schema.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.data.levels import with_boolean_type
from dimpipe.data.schema import default_names
from dimpipe.errors import DataError, JobError
from dimpipe.io.annotating import FILE
from dimpipe.io.request import spare_memory
from dimpipe.io.writers import Export
from dimpipe.io.writing import BandedTable, Columns, as_matrix
from dimpipe.registry import unique_names
from dimpipe.storage.labels import BAND, LONGEST_EXACT, as_text, in_bands
from dimpipe.storage.source import Source

# An id's hash, and its copy for sorting.
_HASH_BYTES = 16


def table_of(export: Export, *, numbers: bool = False) -> BandedTable:
    """The table that an export asks for. With `numbers`, its values are one matrix."""
    options = export.options
    numbers |= options.vector is not None or options.dtype is not None
    table = export.table or (
        _model_table(export) if options.what else rows_table(export.chosen_rows(), numbers=numbers)
    )
    if options.dtype is None:
        return table
    return replace(table, columns=partial(_cast, table.columns, np.dtype(options.dtype)))


def _model_table(export: Export) -> BandedTable:
    """A table of the named step, or else of the last step that has one of this name."""
    steps, step, what = export.chosen_steps(), export.options.step, export.options.what
    for candidate in [steps[step]] if step else reversed(steps.values()):
        if table := candidate.tables().get(str(what)):
            parts = list(table.values.values())
            labels = {name: Annotation.of(np.asarray(one)) for name, one in table.labels.items()}
            return BandedTable(labels, list(table.values), len(parts[0]), partial(_band, parts))
    owner = f'The step "{step}" has no' if step else "No step of this result has"
    raise JobError(f"{owner} {what} to export. Choose another --what.")


def _band(columns: list[Array], start: int, stop: int) -> list[Array]:
    return [column[start:stop] for column in columns]


def _cast(columns: Columns, dtype: DType, start: int, stop: int) -> Array:
    values = as_matrix(columns(start, stop), "--dtype")
    with suppress(FloatingPointError), np.errstate(over="raise", under="ignore"):
        return values.astype(dtype, order="K", copy=False)
    with np.errstate(over="ignore"):
        column, row = np.argwhere(np.isinf(values.astype(dtype)) & np.isfinite(values))[0]
    raise DataError(
        f"Row {start + row:,} holds {values[column, row]:.6g}, which is too large for {dtype}. "
        "Choose a wider --dtype."
    )


def rows_table(data: Dataset, *, numbers: bool) -> BandedTable:
    """The table of stored rows. With `numbers`, its values stay one matrix, of one type."""
    names = list(default_names(range(data.shape[1])) if data.columns is None else data.columns)
    table = BandedTable({}, names, data.shape[0], partial(_matrix_columns, data.source))
    originals = not numbers and _has_originals(data)
    if originals:
        table = _with_originals(table, data)
    kept = data.obs.opened(name for name in data.carried if not (originals and name in table.names))
    own = kept | data.obs.opened(name for name in table.names if originals and name in data.obs)
    roles = {name: one for name, one in _roles(data).items() if not _same(one, own.get(name))}
    # If names clash, those from the input's own columns stay as they are.
    groups = [kept, table.names, roles] if originals else [kept, roles, table.names]
    unique = iter(unique_names([name for group in groups for name in group]))
    first, second, third = ([next(unique) for _ in group] for group in groups)
    names, role_names = (second, third) if originals else (third, second)
    labels = dict(zip([*role_names, *first], [*roles.values(), *kept.values()], strict=True))
    return replace(table, labels=labels, names=names, chunk=data.source.chunk_shape[0])


def _has_originals(data: Dataset) -> bool:
    """Whether stored rows are a table's own columns, which no step has changed."""
    return data.schema is not None and (any(data.schema.types) or bool(original_names(data)))


def original_names(data: Dataset) -> list[str]:
    """The columns that `obs` holds as the input's table had them, if no step has changed them."""
    if data.schema is None or data.columns is None or not data.has_stored_values:
        return []
    return [name for name in data.schema.variable_names(data.columns) if name in data.source_obs]


def _with_originals(table: BandedTable, data: Dataset) -> BandedTable:
    assert data.schema is not None and data.columns is not None
    owners = data.schema.variable_names(data.columns)[data.schema.variables()]
    annotations = data.obs.opened(original_names(data))
    # Indicators stay as they are if their column is not at hand.
    firsts = set(np.unique(data.schema.variables(), return_index=True)[1].tolist())
    shown = [at for at, name in enumerate(owners) if at in firsts or name not in annotations]
    names = [owners[at] if owners[at] in annotations else data.columns[at] for at in shown]
    dtypes = _checked_types(table, data.schema.types, data.dtype)
    columns = partial(_typed_columns, data.source, {at: dtypes[at] for at in shown})
    places = {at: annotations[name] for at, name in enumerate(names) if name in annotations}
    return BandedTable({}, names, table.length, columns, places)


def _checked_types(table: BandedTable, types: Array, stored: DType) -> list[DType]:
    """The columns' types. A text file's are only those of its first rows, so they are checked."""
    dtypes = [np.dtype(name or stored) for name in types]
    whole = np.flatnonzero([dtype.kind in "bi" for dtype in dtypes])
    largest = np.array([1 if dtypes[at].kind == "b" else LONGEST_EXACT for at in whole])[:, None]
    for _, columns in table.bands(table.height()) if len(whole) and stored.kind == "f" else ():
        values = columns[whole]
        unfit = (np.abs(values - np.rint(values)) > 0) | (np.abs(values) > largest)
        unfit |= (largest == 1) & (values < 0)
        for at in whole[unfit.any(axis=1)]:
            dtypes[at] = stored
    return dtypes


def _matrix_columns(source: Source, start: int, stop: int) -> Array:
    return as_dense(source.read_rows(slice(start, stop))).T


def _typed_columns(source: Source, dtypes: dict[int, DType], start: int, stop: int) -> list[Array]:
    columns = _matrix_columns(source, start, stop)
    return [_typed(columns[at], dtype) for at, dtype in dtypes.items()]


def _typed(values: Array, dtype: DType) -> Array:
    if dtype.kind == "f" or not (gaps := np.isnan(values)).any():
        return values.astype(dtype, copy=False)
    return np.ma.masked_array(np.where(gaps, 0, values).astype(dtype), gaps)


def _roles(data: Dataset) -> dict[str, Annotation]:
    """The id, the target and the groups; and the file, if only that tells some ids apart."""
    labels = {"id": data.ids, "target": data.target, "groups": data.groups}
    typed = {name: with_boolean_type(one) for name, one in labels.items() if one is not None}
    roles = {name: Annotation.of(values) for name, values in typed.items()}
    file_left_out = FILE in data.obs and FILE not in data.carried
    if file_left_out and data.ids is not None and ids_repeat(data.ids):
        return {FILE: data.obs[FILE]} | roles
    return roles


def _same(role: Annotation, other: Annotation | None) -> bool:
    """Whether a label is a column that is written anyway."""
    if other is None:
        return False
    bands = (slice(start, start + BAND) for start in range(0, len(role), BAND))
    return all(_texts(role, band) == _texts(other, band) for band in bands)


def _texts(annotation: Annotation, band: slice) -> list[str]:
    return [text or "" for text in annotation.select(band).texts()]


def ids_repeat(ids: Any) -> bool:
    """Whether two ids have one hash. If all do not fit in memory, each reading takes a share."""
    shares = math.ceil(2 * _HASH_BYTES * len(ids) / max(spare_memory(), BAND))
    for share in range(shares):
        hashes = np.concatenate([band[band % shares == share] for band in _hashes(ids)])
        hashes.sort()
        if (hashes[1:] == hashes[:-1]).any():
            return True
    return False


def _hashes(ids: Any) -> Iterator[Array]:
    for band in in_bands(ids):
        if band.dtype.kind in "iu":
            yield band.astype(np.int64)
        else:
            yield np.fromiter(map(hash, as_text(band)), np.int64, len(band))
