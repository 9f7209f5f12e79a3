"""LIBSVM (SVMlight) text, parsed by scikit-learn a piece at a time."""

import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from dimpipe.arrays.core import FLOAT64, Array
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.data.implied_zeros import index_table
from dimpipe.errors import DataError
from dimpipe.io.columns import refuse_transpose, select_from_annotated, whole_if_possible
from dimpipe.io.csv.lines import pieces
from dimpipe.io.files import no_rows
from dimpipe.io.request import Request, check_memory
from dimpipe.storage.csr import CsrSource
from dimpipe.storage.scratch import Spool
from dimpipe.units import MB

PIECE_BYTES = 1 * MB
# A column's name, and its entries in the tables that look names up.
_BYTES_PER_COLUMN = 200


@dataclass(frozen=True)
class _Rows:
    source: CsrSource
    labels: Array
    queries: Array


def read_libsvm(path: Path, request: Request) -> Dataset:
    """Columns are named by their indices, so files match whether they count from 0 or 1."""
    refuse_transpose(str(path), request)
    first = 1
    if (rows := _rows(path, request, first)) is None:
        rows = _rows(path, request, first := 0)
    assert rows is not None
    height, width = rows.source.shape
    check_memory(f"{path}: naming its {width:,} columns", _BYTES_PER_COLUMN * width)
    names = np.array(list(map(str, range(first, first + width))), object)
    labels = {"label": whole_if_possible(rows.labels)}
    if len(rows.queries) == height:
        labels["qid"] = rows.queries
    obs = Annotations({name: Annotation(values) for name, values in labels.items()})
    data = Dataset(rows.source, names, source_obs=obs, var=index_table(first + np.arange(width)))
    data = replace(data, target=labels["label"], groups=labels.get("qid"))
    return select_from_annotated(data, request)


def _rows(path: Path, request: Request, first: int) -> _Rows | None:
    """The rows, with index `first` as column 0; or None, on meeting a lower one."""
    data, indices = Spool(request.room, FLOAT64), Spool(request.room, np.int32)
    ends, labels, queries, width, lines = [np.zeros(1, np.int64)], [], [], 1, 0
    for piece in pieces(path, PIECE_BYTES, label=f"parsing {path.name}"):
        values, label, query = _parsed(path, piece.text, lines)
        if values.nnz and values.indices.min() < first:
            return None
        ends.append(data.length + values.indptr[1:].astype(np.int64))
        data.append(values.data)
        indices.append(values.indices - first)
        labels.append(label)
        queries.append(query)
        width, lines = max(width, values.shape[1] - first), lines + piece.text.count(b"\n")
    if len(indptr := np.concatenate(ends)) == 1:
        raise no_rows(str(path))
    source = CsrSource(str(path), (len(indptr) - 1, width), data.finish(), indices.finish(), indptr)
    return _Rows(source, np.concatenate(labels), np.concatenate(queries))


def _parsed(path: Path, text: bytes, lines_before: int) -> Any:
    try:
        return load_svmlight_file(io.BytesIO(text), zero_based=True, query_id=True)
    except (ValueError, OverflowError) as error:
        lines = text.removesuffix(b"\n").split(b"\n")
        if len(lines) == 1:
            raise DataError(
                f"{path}, line {lines_before + 1:,}: {str(error)[:200].rstrip('.')}. Write one "
                "label and then rising indices with their values, as in: 1 3:0.5 7:2"
            ) from None
    # Halve the text to find the line, which scikit-learn does not name.
    half = len(lines) // 2
    _parsed(path, b"\n".join(lines[:half]), lines_before)
    return _parsed(path, b"\n".join(lines[half:]), lines_before + half)
