"""Matrix Market files."""

import io
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from dimpipe.arrays.core import FLOAT64
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.csv.lines import Piece, pieces
from dimpipe.io.files import not_whole
from dimpipe.io.request import Request, check_memory
from dimpipe.io.sparse.sorting import Triplets, check_sorting_memory, from_triplets
from dimpipe.storage.scratch import Unparsed
from dimpipe.storage.source import Source
from dimpipe.units import MB

PIECE_BYTES = 4 * MB
_KIND = "Matrix Market file"
_HEAD = re.compile(rb"(%%MatrixMarket[^\n]*\n)(?:\s*%[^\n]*\n)*\s*([0-9][^\n]*)\n?", re.IGNORECASE)
_BLANK_LINES = re.compile(rb"\n\s*\n")


def market_variables(path: Path, request: Request) -> dict[str, Variable]:
    return {"": market_variable(path, flipped=False)}


def market_variable(path: Path, *, flipped: bool) -> Variable:
    first = next(pieces(path, MB), None)
    head = None if first is None else _HEAD.match(first.text)
    if head is None:
        raise not_whole(path, _KIND, "it has no header")
    rows, columns, count, layout, field, symmetry = _parsed(path, scipy.io.mminfo, head[0])
    if not rows * columns or (symmetry != "general" and rows != columns):  # SciPy would crash
        raise not_whole(path, _KIND, f"its header gives a {symmetry} {rows:,} x {columns:,} matrix")
    if layout == "array":
        check_memory(f"{path}: loading it", 40 * rows * columns, "save it as NPY")
        whole = b"".join(piece.text for piece in pieces(path, PIECE_BYTES))
        values = _parsed(path, scipy.io.mmread, whole + b"\n")
        return Variable.of(values)
    dtype = np.dtype(complex) if field == "complex" else FLOAT64

    def source(request: Request) -> Source:
        swap = flipped != request.options.transpose
        shape = (columns, rows) if swap else (rows, columns)
        check_sorting_memory(str(path), shape, count)
        if request.skips(12 * count):
            return Unparsed(str(path), shape, dtype, count / (rows * columns))
        counts: list[int] = []
        body = pieces(path, PIECE_BYTES, start=head.end(), label=f"parsing {path.name}")
        # SciPy parses on threads of its own, so only the sorting goes to ours.
        parts = (_entries(path, head[1], (rows, columns), counts, piece) for piece in body)
        sorted_rows = from_triplets(
            str(path), shape, dtype, partial(_triplets, swap), parts, request.room
        )
        if sum(counts) != count:
            raise not_whole(
                path, _KIND, f"it has {sum(counts):,} entries, and its header says {count:,}"
            )
        return sorted_rows

    return Variable((columns, rows) if flipped else (rows, columns), dtype, sparse=source)


def _triplets(swap: bool, part: Any) -> Triplets:
    return (part.col, part.row, part.data) if swap else (part.row, part.col, part.data)


def _entries(
    path: Path, banner: bytes, shape: tuple[int, int], counts: list[int], piece: Piece
) -> Any:
    """Parse a piece, and add the number of its entries to `counts`.

    SciPy reads only whole files, so the piece is given a header of its own.
    """
    text = piece.text.strip()
    letters = np.frombuffer(text, np.uint8)
    breaks = letters[:-1] == ord("\n")
    if (breaks & (letters[1:] <= ord(" "))).any():
        text = _BLANK_LINES.sub(b"\n", text)
        breaks = np.frombuffer(text, np.uint8) == ord("\n")
    count = int(np.count_nonzero(breaks)) + 1 if text else 0
    counts.append(count)
    whole = b"%s%d %d %d\n%s\n" % (banner, *shape, count, text)
    return _parsed(path, scipy.io.mmread, whole, spmatrix=False)


def _parsed(path: Path, parse: Any, text: bytes, **options: Any) -> Any:
    """SciPy crashes on a zero byte, or on stray text in a last line that has no line end."""
    if b"\0" in text:
        raise not_whole(path, _KIND, "it holds a zero byte")
    try:
        return parse(io.BytesIO(text), **options)
    except (ValueError, OverflowError) as error:
        raise not_whole(path, _KIND, re.sub(r"^Line \d+: ", "", str(error)).rstrip(".")) from None
