"""Chooses the features and labels among a file's columns, and checks that float64 holds them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import as_dense
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.data.lookup import columns_matching
from dimpipe.engine.bands import vector_of_rows
from dimpipe.engine.memory import Footprint
from dimpipe.engine.rows import collect
from dimpipe.errors import DataError, listing, suggestion
from dimpipe.io.options import Span
from dimpipe.io.request import Request, placeholder_labels
from dimpipe.storage.flat import Coding, decoded
from dimpipe.storage.labels import LONGEST_EXACT, is_long, too_long, with_missing
from dimpipe.storage.masks import mask_of_rows
from dimpipe.storage.source import Source, first_rows

Limits = tuple[int, int]
"""The least and the greatest of a column's first values."""

_SAMPLE_ROWS = 1000
# Rounding harms a column that spans fewer steps of float64 than this.
_FEWEST_STEPS = 2**20


@dataclass(frozen=True)
class ColumnLookup:
    """Finds a file's columns by the names, patterns, positions and masks that options give."""

    file: str
    width: int
    names: Sequence[str] = ()
    mask: Callable[[str], Array | None] = lambda name: None
    """Takes a name, and returns the mask that the file stores under it, if any."""
    var: Annotations = field(default_factory=Annotations)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name, []).append(position)
        return positions

    def find(self, name: str) -> list[int]:
        """The positions of the columns so named; failing that, `name` read as an index."""
        if name in self._positions:
            return self._positions[name]
        if re.fullmatch("-?[0-9]{1,12}", name) and -self.width <= int(name) < self.width:
            return [int(name) % self.width]
        return []

    def one(self, name: str, option: str) -> int:
        """The position of the only column so named. `option` is for messages."""
        found = self.find(name)
        if len(found) > 1:
            raise DataError(
                f'{self.file}: {len(found)} columns are named "{name}", so it cannot be the '
                f'"{option}". Rename them, or give a position.'
            )
        if not found:
            raise self._absent(name, option)
        return found[0]

    def select(self, selectors: Sequence[str | Span], option: str) -> list[int]:
        """The positions that the selectors match, in the order given and each once."""
        found = (at for selector in selectors for at in self._matches(selector, option))
        return list(dict.fromkeys(found))

    def _matches(self, selector: str | Span, option: str) -> Sequence[int]:
        if isinstance(selector, Span):
            first, last = self.one(selector.first, option), self.one(selector.last, option)
            if first > last:
                raise DataError(
                    f'{self.file}: column "{selector.first}" comes after "{selector.last}". '
                    'Swap "from" and "to".'
                )
            return range(first, last + 1)
        if found := self.find(selector):
            return found
        if (mask := self.mask(selector)) is not None:
            return np.flatnonzero(mask).tolist()
        if found := columns_matching(selector, self.names, self.var):
            return found
        raise self._absent(selector, option)

    def _absent(self, name: str, option: str) -> DataError:
        hint = f"Its columns have no names: give positions from 0 to {self.width - 1}."
        if self.names:
            hint = suggestion(name, self.names)
        return DataError(f'{self.file} has no column "{name}" for "{option}". {hint}')


def lookup_of(data: Dataset) -> ColumnLookup:
    names = () if data.columns is None else data.columns.tolist()
    return ColumnLookup(data.name, data.shape[1], names, var=data.var)


def option_name(label: str) -> str:
    """The option of `input` that sets a label."""
    return "id" if label == "ids" else label


def select_from_matrix(
    data: Dataset, request: Request, labels: dict[str, str], lookup: ColumnLookup | None = None
) -> Dataset:
    """Take `labels` out of the matrix's own columns, and then choose the features."""
    lookup, options = lookup or lookup_of(data), request.options
    if labels or options.columns or options.exclude:
        data = with_grid(data)
    taken = set()
    for label, name in labels.items():
        if label in request.optional and not (
            _may_hold_labels(data, request) and lookup.find(name)
        ):
            continue
        position = lookup.one(name, option_name(label))
        taken.add(position)
        column = data.select_columns([position])
        data = data.labelled(label, _label_from_column(column, label, request))
    if request.wanted is not None:
        return request.wanted.taken_from(data)
    if not (taken or options.columns or options.exclude):
        return data
    taken.update(lookup.select(options.exclude, "exclude"))
    chosen = lookup.select(options.columns, "columns") if options.columns else range(lookup.width)
    if not (features := [at for at in chosen if at not in taken]):
        raise DataError(f'{data.name}: no column is left. Check "columns" and "exclude".')
    return data.select_columns(features)


def without_column(data: Dataset, name: str, label: str, request: Request) -> Dataset:
    """Leave out a feature that has the name of a label. A fitted model keeps those that it has."""
    data = replace(data, keys={key: ids for key, ids in data.keys.items() if key != name})
    if data.columns is None or request.wanted is not None:
        return data
    others = np.flatnonzero(data.columns != name)
    if len(others) == data.shape[1]:
        return data
    if not len(others):
        raise DataError(f'{data.name}: no column is left beside "{name}". Check "{label}".')
    notice = f'{data.name}: the column "{name}" is left out, since "{label}" names it.'
    return data.select_columns(others).with_notices(notice)


def _may_hold_labels(data: Dataset, request: Request) -> bool:
    """False for new rows whose unnamed columns are not as many as in the file of training."""
    if request.wanted is None or data.columns is not None:
        return True
    grid = request.wanted.grid
    return grid is not None and grid.size == data.shape[1]


def with_grid(data: Dataset) -> Dataset:
    """Give unnamed columns a flat grid, which records for new rows which of them are kept."""
    if data.columns is not None or data.grid is not None:
        return data
    return replace(data, grid=Grid.flat(data.shape[1]))


def with_shape(data: Dataset, shape: dict[str, int] | None) -> Dataset:
    """Lay the columns out on a grid of the `shape` that the user gave."""
    if not shape:
        return data
    flat = data.grid or Grid.flat(data.shape[1])
    grid = Grid(tuple(shape), tuple(shape.values()), cells=flat.cells)
    if grid.size != flat.size:
        raise DataError(
            f"{data.name}: a shape of {grid} has {grid.size:,} cells, but a row has {flat.size:,}. "
            'Correct "shape".'
        )
    return replace(data, grid=grid)


def _label_from_column(column: Dataset, label: str, request: Request) -> Array:
    """The values of one column, or placeholders if a plan should not read them."""
    rows = column.shape[0]
    if not column.source.readable:
        return placeholder_labels(request, label, (), rows)
    if request.skips(column.source.nbytes):
        first = column.select_rows(mask_of_rows(np.arange(min(rows, _SAMPLE_ROWS)), rows))
        return placeholder_labels(request, label, _values(first), rows)
    return _values(column)


def _of_block(block: Block) -> tuple[Array, int]:
    return block.filled().raw[:, 0].copy(), 0


def _values(data: Dataset) -> Array:
    if is_long(data.shape[0]) and not data.source.in_memory:
        rows, footprint = data.allowing_missing(), Footprint(densifies=True)
        return vector_of_rows(rows, _of_block, data.dtype, footprint, label="reading labels")[0]
    column = collect(data.allowing_missing(), label="reading labels")
    return whole_if_possible(as_dense(column)[:, 0])


def whole_if_possible(values: Array) -> Array:
    """Floats as integers if all are whole, since classes are often stored as floats."""
    if values.dtype.kind != "f" or not (np.abs(values) < 2**53).all():
        return values
    return values.astype(np.int64) if (values == np.rint(values)).all() else values


def long_limits(values: Iterable[int]) -> Limits | None:
    """The limits of a column's first integers, or None if float64 holds them all exactly.

    Longer ones further down then do no harm: they are far apart from these, compared with rounding.
    """
    ordered = sorted(values)
    if not ordered or max(-ordered[0], ordered[-1]) <= LONGEST_EXACT:
        return None
    return ordered[0], ordered[-1]


def check_rounding(name: str, columns: Iterable[tuple[object, Limits | None]]) -> list[str]:
    """Refuse a feature that varies only in the digits that it would lose, and report the others."""
    rounded = {column: limits for column, limits in columns if limits}
    for column, (low, high) in rounded.items():
        if 0 < (high - low) * LONGEST_EXACT < _FEWEST_STEPS * max(-low, high):
            raise DataError(
                f'{name}, column "{column}": its integers, such as {high}, differ only in their '
                'last digits, which float64 cannot hold. Subtract an offset, or "exclude" it.'
            )
    notice = f"{name}: the integers of {listing(rounded)} are rounded to 16 digits."
    return [notice] if rounded else []


def check_stored_integers(data: Dataset, stored: Source) -> list[str]:
    """`check_rounding` for a dense matrix. `data` is some columns of `stored`, decoded."""
    wide = stored.dtype.kind in "iu" and stored.dtype.itemsize == 8
    if not wide or not stored.readable or data.sparse:
        return []
    chosen = np.arange(data.shape[1]) if data.view.columns is None else data.view.columns
    if not too_long(values := first_rows(stored)[:, chosen]):
        return []
    present = ~np.isnan(first_rows(data.source)[:, chosen])
    limits = (long_limits(values[present[:, at], at].tolist()) for at in range(len(chosen)))
    names = chosen if data.columns is None else data.columns
    return check_rounding(data.name, zip(names, limits, strict=True))


def select_from_annotated(data: Dataset, request: Request) -> Dataset:
    """Take each label from `obs`, or else from the matrix, and then choose the features."""
    codes, obs, in_matrix = request.options.missing_numbers, data.source_obs, {}
    data = replace(data, source=decoded(data.source, Coding(codes)))
    for label, name in request.own_labels.items():
        if name in obs:
            data = data.labelled(label, _label_from_annotation(obs[name], request))
        elif lookup_of(data).find(name):
            in_matrix[label] = name
        elif label not in request.optional:
            hint = suggestion(name, [*obs, *lookup_of(data).names])
            raise DataError(f'{data.name} has no "{name}" for "{option_name(label)}". {hint}')
    return select_from_matrix(data, request, in_matrix)


def _label_from_annotation(annotation: Annotation, request: Request) -> Array:
    """Numbers with NaN for a gap, or text with ""."""
    options = request.options
    if annotation.kind == "number":
        numbers = np.ma.getdata(annotation.values[:])
        absent = annotation.gaps() | np.isin(numbers, options.missing_numbers)
        return whole_if_possible(with_missing(numbers, absent))
    texts = annotation.texts()
    return np.where(annotation.gaps() | np.isin(texts, options.missing_values), "", texts)


def refuse_transpose(name: str, request: Request) -> None:
    if request.options.transpose:
        raise DataError(
            f"{name}: its format says which way the samples lie, and they are read as rows. Remove "
            '"transpose".'
        )
