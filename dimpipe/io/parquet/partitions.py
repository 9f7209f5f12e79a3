"""The columns that Hive and Spark keep in the names of folders, such as year=2020."""

import re
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.io.request import Part
from dimpipe.io.tables.arrow import from_texts

_KEY = re.compile("([^=]+)=(.*)")
_NO_VALUE = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")  # DuckDB writes the second


def hive_parts(files: list[Path]) -> dict[Path, Part]:
    """Each key has one type, which is the narrowest that holds its values in all the files."""
    folders = {folder: _keys(folder) for folder in {file.parent for file in files}}
    typed, fixed = {}, set()
    for key in {key for keys in folders.values() for key in keys}:
        texts = sorted({keys[key] for keys in folders.values() if key in keys})
        values = _typed(texts)
        typed[key] = {text: values.slice(at, 1) for at, text in enumerate(texts)}
        if len(texts) == 1:
            fixed.add(key)
    parts = {
        folder: Part({key: typed[key][text] for key, text in keys.items()}, frozenset(fixed))
        for folder, keys in folders.items()
    }
    return {file: parts[file.parent] for file in files}


def _keys(folder: Path) -> dict[str, str]:
    matches = list(takewhile(bool, map(_KEY.fullmatch, folder.parts[::-1])))
    return {unquote(match[1]): unquote(match[2]) for match in matches[::-1] if match}


def _typed(texts: list[str]) -> Any:
    column = from_texts(texts)
    absent = pc.is_in(column, from_texts(_NO_VALUE))
    column = pc.if_else(absent, pa.nulls(1, column.type)[0], column)
    for kind in (pa.int64(), pa.float64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            values = column.cast(kind)
            # "7" and "07" are two keys, and so are two long codes that round to one float.
            if pc.count_distinct(values).equals(pc.count_distinct(column)):
                return values
    return column
