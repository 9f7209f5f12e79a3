"""GCT 1.2 and 1.3: a tab-separated line for each gene, with a column for each sample."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dimpipe.arrays.core import FLOAT64
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.columns import refuse_transpose, select_from_annotated, whole_if_possible
from dimpipe.io.csv.lines import LONGEST_LINE, pieces
from dimpipe.io.files import open_stream
from dimpipe.io.request import Request
from dimpipe.io.tables.arrow import numbers
from dimpipe.storage.flat import Transposed, flat_source
from dimpipe.storage.scratch import Spool, Unparsed
from dimpipe.storage.source import Source
from dimpipe.units import MB

PIECE_BYTES = 4 * MB
_MISSING = ["", "NA", "na", "NaN", "nan", "N/A", "#N/A", "null"]
# The Connectivity Map's code for no value, in descriptions only.
_UNDESCRIBED = {*_MISSING, "-666", "-666.0"}
# As a spreadsheet leaves them at the end.
_EMPTY_ROW = re.compile(rb"(?m)^\t+\r?$")
_SIZES = re.compile(rb"\s*([0-9]{1,12})\s+([0-9]{1,12})(?:\s+([0-9]{1,6})\s+([0-9]{1,6}))?\s*")


@dataclass(frozen=True)
class _Head:
    genes: int
    fields: list[str]
    """The names of the columns before the samples: the id, and what describes a gene."""
    samples: list[str]
    obs: dict[str, Annotation]
    length: int
    """In bytes."""


def read_gct(path: Path, request: Request) -> Dataset:
    refuse_transpose(str(path), request)
    head = _head(path, request.options.encoding)
    described, shape = len(head.fields), (len(head.samples), head.genes)
    skips = request.skips(8 * shape[0] * shape[1])
    texts: list[list[str]] = [[] for _ in head.fields]
    spool = Spool(request.room, FLOAT64, shape[:1])
    for piece in pieces(path, PIECE_BYTES, start=head.length, label=f"parsing {path.name}"):
        text = _EMPTY_ROW.sub(b"", piece.text) if piece.last else piece.text
        if not text.strip():
            continue
        columns = _parsed(path, text, head, request, 0 if skips else shape[0])
        for gathered, column in zip(texts, columns, strict=False):
            gathered += column.to_pylist()
        if not skips:
            spool.append(np.array([numbers(column) for column in columns[described:]]).T)
    if len(texts[0]) != head.genes:
        raise DataError(
            f"{path} has {len(texts[0]):,} rows of values, but its second line says "
            f"{head.genes:,}. Copy it again, or correct that line."
        )
    source: Source = Unparsed(str(path), shape, FLOAT64)
    if not skips:
        source = Transposed(flat_source(spool.finish(), str(path)))
    var = dict(zip(head.fields[1:], map(_annotation, texts[1:]), strict=True))
    names, ids = np.array(texts[0], object), np.array(head.samples, object)
    data = Dataset(source, names, ids, source_obs=Annotations(head.obs), var=Annotations(var))
    return select_from_annotated(replace(data, own_obs=tuple(head.obs)), request)


def _head(path: Path, encoding: str) -> _Head:
    with open_stream(path) as (stream, _):
        lines = iter(lambda: stream.readline(LONGEST_LINE), b"")
        version, second = next(lines, b""), next(lines, b"")
        sizes = _SIZES.fullmatch(second)
        if sizes is None or version.strip().removeprefix(b"\xef\xbb\xbf") not in (b"#1.2", b"#1.3"):
            raise DataError(
                f"{path} should begin with #1.2 or #1.3, and then its numbers of rows and columns, "
                "as GCT does. If it is a plain table, rename it to .tsv."
            )
        genes, samples, described = int(sizes[1]), int(sizes[2]), 1 + int(sizes[3] or 1)
        top = list(islice(lines, 1 + int(sizes[4] or 0))) or [b""]
    rows = [line.decode(encoding, "replace").rstrip("\r\n").split("\t") for line in top]
    for number, row in enumerate(rows, 3):
        if len(row) != described + samples or not samples:
            raise DataError(
                f"{path}, line {number}: it has {len(row):,} cells, but line 2 calls for "
                f"{described:,} and then {samples:,} samples. Correct one of them."
            )
    obs = {row[0]: _annotation(row[described:]) for row in rows[1:]}
    length = sum(map(len, [version, second, *top]))
    return _Head(genes, rows[0][:described], rows[0][described:], obs, length)


def _parsed(path: Path, text: bytes, head: _Head, request: Request, samples: int) -> list[Any]:
    """The columns that describe a piece's genes, and those of the first so many samples."""
    names = list(map(str, range(len(head.fields) + len(head.samples))))
    types = [pa.string()] * len(head.fields) + [pa.float64()] * samples
    encoding = request.options.encoding
    try:
        return pyarrow.csv.read_csv(
            io.BytesIO(text),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=len(text) + 1, use_threads=False, encoding=encoding
            ),
            pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=False)),
                include_columns=names[: len(types)],
                null_values=[*_MISSING, *request.options.missing_values],
            ),
        ).columns
    except ValueError as error:
        if not (cell := re.match(r"In CSV column #(\d+).*invalid value '(.*)'", str(error))):
            cause = re.sub(r"CSV parse error: |Row #\d+: ", "", str(error))  # rows of this piece
            raise DataError(f"{path}: {cause[:200]}. Correct that row.") from None
        raise DataError(
            f'{path}, column "{[*head.fields, *head.samples][int(cell[1])]}": "{cell[2][:60]}" is '
            'not a number. Correct it, or list it under "missing_values".'
        ) from None


def _annotation(cells: Sequence[str]) -> Annotation:
    """Numbers if all the cells are, and otherwise text."""
    texts = np.array([None if cell in _UNDESCRIBED else cell for cell in cells], object)
    try:
        return Annotation(whole_if_possible(texts.astype(float)))
    except ValueError:
        return Annotation(texts)
