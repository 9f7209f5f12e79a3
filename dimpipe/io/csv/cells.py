"""What the cells of a text table look like: numbers, gaps, flags or words."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.columns import long_limits
from dimpipe.io.tables.date_signs import are_dates, may_be_dates, resemble_dates
from dimpipe.io.tables.roles import Column, Kind
from dimpipe.storage.labels import StoredLabels, sum_bands

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "null", "NULL", "None", "#N/A", "<NA>")
TRUE, FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")
MINUS = "\N{MINUS SIGN}"
THOUSANDS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

NUMBER = re.compile(rf"[-+{MINUS}]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf)", re.I)
# With a currency, a per cent sign, brackets or grouped thousands.
_FORMATTED_NUMBER = re.compile(
    rf"\(?[-+{MINUS}]?[$€£]?\s?-?([0-9]{{1,3}}([.,{THOUSANDS}][0-9]{{3}})+|[0-9]+)([.,][0-9]+)?"
    r"\s?[%$€£]?\)?-?"
)
# pandas writes integers with a point once their column has had a gap.
_WHOLE = re.compile(r"-?[0-9]+(\.0)?")
_PLAIN_LETTERS = re.compile("[-+.0-9eE]*")
# Fewer digits always fit a float64.
_LONG_DIGITS = 16
_CONVINCING_CELLS = 100
_NEARLY_DISTINCT = 0.9
# Labels are measurements if they have more distinct integers than this, and at most so many words.
_MOST_NUMBERED_CLASSES, _MOST_STRAY_WORDS = 20, 3
# 1,234 is a thousand in one country, and little over one in the next.
_AMBIGUOUS = re.compile("[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# These often mean no value. They do not make a column text, but must be in "missing_values".
_PLACEHOLDER = re.compile(r"[-?.*\N{EN DASH}\N{EM DASH}]+|#.*[!?]|n\.?a\.?|missing", re.I)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell))


def all_plain(cells: Sequence[str]) -> bool:
    """Whether all are numbers as programs write them; far quicker than `is_number` of each."""
    try:
        sum(map(float, cells))
    except ValueError:
        return False
    return bool(_PLAIN_LETTERS.fullmatch("".join(cells)))


def column_of(cells: Sequence[str], missing: frozenset[str]) -> Column:
    """What a column's cells show, before it has a name."""
    filled = cells if missing.isdisjoint(cells) else [one for one in cells if one not in missing]
    whole, limits = all_whole(filled), None
    if whole and max(map(len, filled), default=0) >= _LONG_DIGITS:
        limits = long_limits(int(cell) for cell in filled if "." not in cell and len(cell) < 300)
    values, kind = len(set(filled)), _kind(filled)
    return Column(
        "",
        kind,
        whole,
        distinct=values == len(cells),
        limits=limits,
        dated=kind == "text" and are_dates("", filled),
        like_dates=whole and resemble_dates(filled),
        varied=values >= _NEARLY_DISTINCT * len(cells),
    )


def with_name(column: Column, name: str, cells: Iterable[str], missing: Collection[str]) -> Column:
    """The column with its name. Numbers count as text if the name shows them to be dates."""
    if column.kind == "number" and may_be_dates(name):
        filled = [cell for cell in cells if cell not in missing]
        if are_dates(name, filled):
            column = replace(column, kind="text", dated=True)
    _, *fields = vars(column).values()  # `replace` is slow over thousands of columns
    return Column(name, *fields)


def all_whole(cells: Iterable[str]) -> bool:
    return all(map(_WHOLE.fullmatch, cells))


def stray_word(labels: Any) -> int | None:
    """The first row that is no plain number, among labels that are otherwise measurements."""
    if labels.dtype.kind != "O":
        return None
    found = sum_bands(_Spellings.of, labels, StoredLabels(np.arange, len(labels)))
    most = _MOST_NUMBERED_CLASSES if found.whole else 2 * len(found.words)
    measured = len(found.words) <= _MOST_STRAY_WORDS and len(found.numbers) > most
    return found.first_stray if measured else None


@dataclass
class _Spellings:
    """A summary of labels. Each set holds no more than it takes to exceed its limit."""

    words: set[str]
    numbers: set[str]
    whole: bool
    first_stray: int | None

    @classmethod
    def of(cls, labels: Array, rows: Array) -> Self:
        distinct = set(labels) - {"", "None"}
        numbers, plain = set(filter(is_number, distinct)), set(filter(NUMBER.fullmatch, distinct))
        strays = distinct - plain
        places = (at for at, cell in enumerate(labels if strays else ()) if cell in strays)
        first = next((int(rows[at]) for at in places), None)
        return cls(_some(distinct - numbers), _some(numbers), all_whole(plain), first)

    def __iadd__(self, other: Self) -> Self:
        self.words = _some(self.words | other.words)
        self.numbers = _some(self.numbers | other.numbers)
        self.whole &= other.whole
        self.first_stray = other.first_stray if self.first_stray is None else self.first_stray
        return self


def _some(cells: set[str]) -> set[str]:
    return set(islice(cells, _MOST_NUMBERED_CLASSES + 1))


def _kind(filled: Sequence[str]) -> Kind:
    numbers = len(filled) if all_plain(filled) else sum(map(is_number, filled))
    if numbers < len(filled):
        filled = [cell for cell in filled if not _PLACEHOLDER.fullmatch(cell)]
    if not filled:
        return "empty"
    if 2 * numbers >= len(filled):
        return "number"
    return "flag" if set(filled) <= {*TRUE, *FALSE} else "text"


def decimal_mark(name: str, separator: str, cells: Iterable[tuple[int, str]]) -> str:
    """The decimal mark of these cells, given with their lines. It is an error if in doubt."""
    sure, whole = {".": 0, ",": 0}, False
    doubtful: dict[str, tuple[int, str]] = {}
    for line, cell in cells:
        mark = max(".,", key=cell.rfind)
        if mark not in cell:
            whole = True
        elif _AMBIGUOUS.fullmatch(cell):
            doubtful.setdefault(mark, (line, cell))
        elif NUMBER.fullmatch(cell) or ("." in cell and "," in cell):
            sure[mark] += 1
            if sure[mark] == _CONVINCING_CELLS:
                break
    if any(sure.values()):
        return max(sure, key=sure.__getitem__)
    doubt = doubtful.get(",")
    if doubt is None and separator in ";\t|" and whole:  # Europe groups thousands with points
        doubt = doubtful.get(".")
    if doubt is None:
        return "."
    raise DataError(
        f'{name}, line {doubt[0]:,}: "{doubt[1]}" may have a decimal mark or a mark between '
        """thousands. Set 'decimal: "."' or 'decimal: ","' under "input"."""
    )
