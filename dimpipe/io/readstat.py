"""SPSS and Stata files, loaded whole by pyreadstat, which turns user-missing codes into gaps."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, listing, needs_extra
from dimpipe.io.files import no_rows, reading
from dimpipe.io.request import Request, check_memory
from dimpipe.io.tables.copies import asked_as_numbers, read_tables
from dimpipe.units import counted

# A Python number in a list, and its copy in Arrow. Text adds its length.
_BYTES_PER_CELL, _BYTES_PER_TEXT = 48, 40
_CELLS_PER_GROUP = 2**20


def read_statistics(path: Path, request: Request) -> Dataset:
    columns, about = _loaded(path, request)
    labelled = []
    for name in about.column_names:
        labels = about.variable_value_labels.get(name)
        if labels and _is_category(name, columns[name], about, request):
            columns[name] = _category(columns[name], labels, about.variable_measure.get(name))
            labelled.append(name)
        else:
            columns[name] = _plain(columns[name])
    table = pa.table(columns)
    if not len(table):
        raise no_rows(str(path))
    height = max(_CELLS_PER_GROUP // table.num_columns, 1000)
    groups = (table.slice(top, height) for top in range(0, len(table), height))
    data = read_tables(path, table.schema, groups, request)
    others = [name for name in labelled if name not in request.own_labels.values()]
    if not others or request.wanted is not None:
        return data
    notice = (
        f"{path}: {counted(len(others), 'column')} read as value labels: {listing(others)}. Name "
        'any under "columns" to use its codes as numbers.'
    )
    return data.with_notices(notice)


def _loaded(path: Path, request: Request) -> tuple[dict[str, Any], Any]:
    """Each column as a list, and the metadata."""
    try:
        import pyreadstat
    except ImportError:
        raise DataError(needs_extra(f"{path}, an SPSS or Stata file,", "readstat")) from None
    stata, options = path.suffix.lower() == ".dta", request.options
    read: Any = pyreadstat.read_dta if stata else pyreadstat.read_sav
    # A file states its encoding, unless it is old.
    encoding = None if options.encoding == "utf-8" else options.encoding
    errors = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError)
    with reading(path, "Stata file" if stata else "SPSS file", *errors):
        _, about = read(path, metadataonly=True, encoding=encoding, output_format="dict")
    check_memory(f"{path}: loading it", _loaded_bytes(path, about), "save it as CSV or Parquet")
    try:
        return read(path, encoding=encoding, output_format="dict")
    except errors as error:
        raise DataError(
            f'{path} cannot be read ({error}). If that concerns its text, set "encoding" under '
            '"input"; otherwise copy it again.'
        ) from None


def _loaded_bytes(path: Path, about: Any) -> int:
    """Where SPSS has not counted the rows, each cell is taken to be stored in one byte."""
    rows = about.number_rows or path.stat().st_size // max(about.number_columns, 1)
    texts = [name for name, kind in about.readstat_variable_types.items() if kind == "string"]
    letters = sum(_BYTES_PER_TEXT + 2 * about.variable_storage_width[name] for name in texts)
    return rows * (_BYTES_PER_CELL * about.number_columns + letters)


def _is_category(name: str, values: list[Any], about: Any, request: Request) -> bool:
    """Whether a column that has value labels stands for those, and not for its codes."""
    categorical = request.options.categorical
    if about.readstat_variable_types[name] == "string":
        return True
    if isinstance(categorical, list) and name in categorical:
        return True
    if asked_as_numbers(name, request):
        return False
    # A rating scale or a measurement may have labels too, if only at its ends.
    measured = about.variable_measure.get(name) in ("ordinal", "scale")
    return not measured and set(values) - {None} <= about.variable_value_labels[name].keys()


def _category(values: list[Any], labels: Mapping[Any, str], measure: str | None) -> Any:
    """The labels of the codes that occur, in the order of those. A code may be its own label."""
    codes = sorted(set(values) - {None, ""})
    texts = {code: labels.get(code, str(code).removesuffix(".0")) for code in codes}
    levels = {text: at for at, text in enumerate(dict.fromkeys(texts.values()))}
    places = {code: levels[text] for code, text in texts.items()}
    indices = pa.array([places.get(code) for code in values], pa.int32())
    return pa.DictionaryArray.from_arrays(
        indices, pa.array(list(levels), pa.string()), ordered=measure == "ordinal"
    )


def _plain(values: list[Any]) -> Any:
    column = pa.array([None if value == "" else value for value in values])
    if pa.types.is_floating(column.type):
        with suppress(pa.ArrowInvalid):  # SPSS has only floats, even for ids
            return column.cast(pa.int64())
    return column
