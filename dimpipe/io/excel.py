"""Excel and OpenDocument workbooks. A sheet is written out as text, and read as a table."""

import csv
import zipfile
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import current
from dimpipe.errors import DataError, suggestion
from dimpipe.io.csv.reader import read_csv
from dimpipe.io.files import no_rows, reading
from dimpipe.io.request import Request, check_memory
from dimpipe.io.signatures import head
from dimpipe.storage.scratch import ScratchFile

# Memory for each byte of a workbook's XML, since a sheet is loaded whole.
_BYTES_PER_BYTE = 4
# An .xls file has no XML, and stores a number in as few as 6 bytes.
_BYTES_PER_XLS_BYTE = 24


def read_excel(path: Path, request: Request) -> Dataset:
    decimal = request.options.decimal or "."
    copy = ScratchFile(current().scratch, ".csv")
    with reading(path, "workbook", CalamineError, zipfile.BadZipFile):
        size = _loaded_bytes(path)
        check_memory(f"{path}: loading it", size, "save it as CSV")
        with _opened(path) as workbook:
            sheet = _sheet(path, workbook, request.array(workbook.sheet_names))
            with copy.path.open("w", encoding="utf-8", newline="") as file:
                rows = sheet.iter_rows(preserve_errors=True)
                csv.writer(file).writerows(_cells(row, decimal) for row in rows)
    data = read_csv(
        copy.path, request.with_options(separator=",", encoding="utf-8"), str(path), copy
    )
    data.source.reader_bytes += size
    return data


def _opened(path: Path) -> Any:
    if path.suffix.lower() != ".xls":
        return CalamineWorkbook.from_path(path)
    with path.open("rb") as file:  # by its contents, since many a new workbook has the old name
        return CalamineWorkbook.from_filelike(file)


def _loaded_bytes(path: Path) -> int:
    if path.suffix.lower() == ".xls" and not head(path).startswith(b"PK"):
        return _BYTES_PER_XLS_BYTE * path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return _BYTES_PER_BYTE * sum(member.file_size for member in archive.infolist())


def _sheet(path: Path, workbook: Any, wanted: str | None) -> Any:
    """The sheet that was asked for, or else the only one that holds a table."""
    names = workbook.sheet_names
    if wanted is not None and wanted not in names:
        raise DataError(f'{path} has no sheet "{wanted}". {suggestion(wanted, names)}')
    sheets = [_loaded(path, workbook, name) for name in ([wanted] if wanted else names)]
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise no_rows(str(path))
    tables = [sheet for sheet in filled if sheet.height > 1 and sheet.width > 1] or filled
    if len(tables) > 1:
        shapes = ", ".join(f"{one.name} ({one.height}, {one.width})" for one in tables)
        raise DataError(f'{path} has several sheets: {shapes}. Name one as "array" under "input".')
    return tables[0]


def _loaded(path: Path, workbook: Any, name: str) -> Any:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    except CalamineError as error:
        if "Cell limit exceeded" not in str(error):
            raise
        raise DataError(
            f'{path}: sheet "{name}" spans too many cells to load. Clear any stray cell far from '
            "the table, or save it as CSV."
        ) from None


def _cells(row: list[Any], decimal: str) -> list[Any]:
    """A row for `csv.writer`. Fractions are left to it where possible, since it is far quicker."""
    if decimal != ".":
        return [_text(cell, decimal) for cell in row]
    return [cell if type(cell) is float and cell % 1 else _text(cell, decimal) for cell in row]


def _text(cell: Any, decimal: str) -> str:
    """A cell as text. Numbers take the user's decimal mark, as those typed as text have it."""
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, CellError):
        return cell.value
    return " ".join(str(cell).splitlines())
