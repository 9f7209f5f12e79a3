"""The keys in the names of folders, as typed columns of the Parquet files under them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dimpipe.io.hive import NO_VALUE, keys_of
from dimpipe.io.request import Part
from dimpipe.io.tables.arrow import from_texts


def hive_parts(files: list[Path]) -> dict[Path, Part]:
    """Each key has one type, which is the narrowest that holds its values in all the files."""
    folders = {folder: keys_of(folder) for folder in {file.parent for file in files}}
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


def _typed(texts: list[str]) -> Any:
    column = from_texts(texts)
    absent = pc.is_in(column, from_texts(NO_VALUE))
    column = pc.if_else(absent, pa.nulls(1, column.type)[0], column)
    for kind in (pa.int64(), pa.float64(), pa.date32()):
        with suppress(pa.ArrowInvalid):
            values = column.cast(kind)
            # "7" and "07" are two keys, and so are two long codes that round to one float.
            if pc.count_distinct(values).equals(pc.count_distinct(column)):
                return values
    return column
