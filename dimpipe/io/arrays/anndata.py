"""What AnnData, of any version, means by the arrays in an `.h5ad` file or a Zarr store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, DType, Workspace
from dimpipe.data.annotations import Annotation
from dimpipe.data.cf import text_of
from dimpipe.errors import DataError
from dimpipe.io.arrays.variable import Variable, unreadable
from dimpipe.storage.labels import as_text, labels_from, with_missing
from dimpipe.storage.stored import Region, Stored, extent

Groups = Mapping[str, Mapping[str, Any]]
"""The attributes of each group, the root being ""."""

# AnnData's matrices, and the frame that describes the columns of each.
_FRAME_OF_COLUMNS = {
    "X": "var",
    "layers": "var",
    "raw": "raw/var",
    "raw.X": "raw.var",
    "obsm": None,
    "obsp": None,
}


def categorical(name: str, codes: Variable, categories: Variable, ordered: Any = False) -> Variable:
    column = _Categorical(name, codes, categories, bool(ordered))
    return Variable(codes.shape, np.dtype(object), items=column.texts, annotation=column.opened)


def nullable(values: Variable, mask: Variable) -> Variable:
    """Integers, booleans or text, with a mask of their gaps."""
    column = _Nullable(values, mask)
    if values.items is not None:
        return Variable(values.shape, np.dtype(object), items=column.texts)
    return Variable(values.shape, values.dtype, items=column.numbers, annotation=column.opened)


def describe_matrices(name: str, variables: dict[str, Variable], groups: Groups) -> None:
    """Give each matrix the names and annotations of its rows and columns."""
    _find_old_categories(name, variables)
    for key, attributes in groups.items():
        if key.startswith("obsm/") and text_of(attributes.get("encoding-type", "")) == "dataframe":
            _add_frame_as_matrix(key, variables, groups)
    for key, variable in variables.items():
        if (top := key.partition("/")[0]) in _FRAME_OF_COLUMNS and len(variable.shape) == 2:
            ids, obs = _frame("obs", variables, groups)
            names = {**variable.label_keys, "ids": ids}
            var: dict[str, str] = {}
            if frame := _FRAME_OF_COLUMNS[top]:
                names["columns"], var = _frame(frame, variables, groups)
            is_main = key == "X"
            variables[key] = replace(variable, label_keys=names, obs=obs, var=var, is_main=is_main)
    if "X" not in variables and text_of(groups[""].get("encoding-type", "")) == "anndata":
        variables["X"] = unreadable(
            "absent from this AnnData", "Save the data as X", may_be_data=True
        )


def _frame(
    frame: str, variables: Mapping[str, Variable], groups: Groups
) -> tuple[str, dict[str, str]]:
    """The key of a data frame's index, and the name and key of each of its columns."""
    attributes = groups.get(frame, {})
    index = f"{frame}/{text_of(attributes.get('_index', '_index'))}"
    inside = [key.removeprefix(f"{frame}/") for key in variables if key.startswith(f"{frame}/")]
    order = attributes.get("column-order", [name for name in inside if f"{frame}/{name}" != index])
    keys = {name: f"{frame}/{name}" for name in map(text_of, np.ravel(order).tolist())}
    return index, {
        name: at for name, at in keys.items() if at in variables and variables[at].length
    }


def _add_frame_as_matrix(key: str, variables: dict[str, Variable], groups: Groups) -> None:
    keys = _frame(key, variables, groups)[1]
    columns, names = [variables[at] for at in keys.values()], np.array(list(keys), object)
    if not columns or not all(column.stored for column in columns):
        variables[key] = unreadable("a frame that is not all plain numbers", "Save those alone")
        return
    shape = columns[0].shape[0], len(names)
    dtype = np.result_type(*{one.dtype for one in columns})
    variables[f"{key}/column-order"] = Variable.of(names)
    stored = partial(_Frame, columns, shape, dtype)
    variables[key] = Variable(shape, dtype, stored, label_keys={"columns": f"{key}/column-order"})


class _Frame(Stored):
    """Vectors side by side."""

    def __init__(self, columns: list[Variable], shape: tuple[int, int], dtype: DType) -> None:
        self.columns, self.shape, self.dtype = [one.open() for one in columns], shape, dtype
        self.chunks = (max(column.chunks[0] for column in self.columns), 1)
        self.decoding_bytes = max(column.decoding_bytes for column in self.columns)

    def read(self, region: Region, workspace: Workspace) -> Array:
        values = workspace.array("tile", extent(region)[::-1], self.dtype)
        for out, column in zip(values, self.columns[region[1]], strict=True):
            out[:] = column.read(region[:1], workspace.inner(-1))
        return values.T


def _find_old_categories(name: str, variables: dict[str, Variable]) -> None:
    """Before version 0.8 categories lay in a group beside their codes, and before 0.7 in `uns`."""
    for key in [key for key in variables if "/__categories/" in key]:
        if (column := key.replace("/__categories/", "/")) in variables:
            levels = variables.pop(key)
            ordered = levels.attributes.get("ordered")
            variables[column] = categorical(f"{name}/{column}", variables[column], levels, ordered)
    for key in [key for key in variables if fnmatchcase(key, "uns/*_categories")]:
        for frame in ("obs", "var"):
            column = f"{frame}/{key.removeprefix('uns/').removesuffix('_categories')}"
            if column in variables and variables[column].dtype.kind == "i":
                codes = variables[column]
                variables[column] = categorical(f"{name}/{column}", codes, variables[key])


@dataclass(eq=False)
class _Categorical:
    name: str
    codes: Variable
    categories: Variable
    ordered: bool

    @cached_property
    def _levels(self) -> Array:
        return np.array(self.categories.values()) if self.categories.length else np.empty(0, object)

    @cached_property
    def _read(self) -> partial[Array]:
        return partial(_codes, self.name, self.codes.open(), len(self._levels))

    def opened(self) -> Annotation:
        attributes = {"ordered": True} if self.ordered else {}
        return Annotation(labels_from(self._read, self.codes.shape[0]), self._levels, attributes)

    def texts(self, start: int, stop: int) -> Array:
        return np.append(as_text(self._levels), "")[self._read(start, stop)]


def _codes(name: str, stored: Stored, levels: int, start: int, stop: int) -> Array:
    codes = stored.span(start, stop)
    if codes.dtype.kind not in "iu" or codes.max(initial=0) > levels or codes.min(initial=0) < -1:
        raise DataError(f"{name}: its codes do not suit its categories. Write the file again.")
    # An early version of AnnData marked a gap by one more than the last code.
    return np.where(codes == levels, -1, codes.astype(np.result_type(codes, np.int8)))


@dataclass(eq=False)
class _Nullable:
    values: Variable
    mask: Variable

    @cached_property
    def _read(self) -> partial[Array]:
        return partial(_masked, self.values.items or self.values.open().span, self.mask.open())

    @cached_property
    def _numbers(self) -> Array:
        """As labels, all must be of one type, which depends on whether any is missing."""
        values = self._read(0, self.values.shape[0])
        values, gaps = np.ma.getdata(values), np.ma.getmaskarray(values)
        if values.dtype.kind == "b" and gaps.any():  # NaN would turn them into 0 and 1
            return np.where(gaps, "", as_text(values))
        return with_missing(values, gaps)

    def opened(self) -> Annotation:
        return Annotation.of(labels_from(self._read, self.values.shape[0]))

    def numbers(self, start: int, stop: int) -> Array:
        return self._numbers[start:stop]

    def texts(self, start: int, stop: int) -> Array:
        return self._read(start, stop)


def _masked(read: Any, mask: Stored, start: int, stop: int) -> Array:
    values, gaps = read(start, stop), mask.span(start, stop).astype(bool)
    if values.dtype.kind in "Of":
        return np.where(gaps, "" if values.dtype.kind == "O" else np.nan, values)
    return np.ma.masked_array(values, gaps)
