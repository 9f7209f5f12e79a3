"""What the cells of a text table look like: numbers, gaps, flags or words."""

import re
from collections.abc import Collection, Iterable, Sequence

from dimpipe.errors import DataError
from dimpipe.numerics.arrays import Array
from dimpipe.readers.table import Column, Kind

MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "null", "NULL", "None", "#N/A", "<NA>")
TRUE, FALSE = ("true", "True", "TRUE"), ("false", "False", "FALSE")
MINUS = "\N{MINUS SIGN}"
THOUSANDS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

NUMBER = re.compile(rf"[-+{MINUS}]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf)", re.I)
_DRESSED_NUMBER = re.compile(
    rf"\(?[-+{MINUS}]?[$€£]?\s?-?([0-9]{{1,3}}([.,{THOUSANDS}][0-9]{{3}})+|[0-9]+)([.,][0-9]+)?"
    r"\s?[%$€£]?\)?-?"
)
# pandas writes integers with a point once their column has had a gap.
_WHOLE = re.compile(r"-?[0-9]+(\.0)?")
_NAMED_LIKE_A_DATE = re.compile("date|day|datum", re.I)
_COMPACT_DATE = re.compile("(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
# Labels with more numbers than this, and no more words, are measurements.
_MOST_NUMBERED_CLASSES, _MOST_STRAY_WORDS = 20, 3
# 1,234 is a thousand in one country, and little over one in the next.
_EITHER = re.compile("[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# People write these for no value, but only they can say so.
_PLACEHOLDER = re.compile(r"[-?.*\N{EN DASH}\N{EM DASH}]+|#.*[!?]|n\.?a\.?|missing", re.I)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _DRESSED_NUMBER.fullmatch(cell))


def column_of(name: str, cells: Sequence[str], missing: Collection[str]) -> Column:
    filled = [cell for cell in cells if cell not in missing]
    dates = filled and _NAMED_LIKE_A_DATE.search(name) and all(map(_COMPACT_DATE.fullmatch, filled))
    kind = "text" if dates else _kind(filled)
    return Column(name, kind, all_whole(filled), len(set(filled)) == len(cells))


def all_whole(cells: Iterable[str]) -> bool:
    return all(map(_WHOLE.fullmatch, cells))


def stray_word(labels: Array) -> int | None:
    """The first row that is no plain number, among labels that are otherwise measurements."""
    distinct = set(labels) - {""} if labels.dtype.kind == "O" else set()
    words = sum(not is_number(cell) for cell in distinct)
    plain = set(filter(NUMBER.fullmatch, distinct))
    measured = len(distinct) - words > (_MOST_NUMBERED_CLASSES if all_whole(plain) else 2 * words)
    if words > _MOST_STRAY_WORDS or not measured:
        return None
    return next((row for row, cell in enumerate(labels) if cell and cell not in plain), None)


def _kind(filled: Sequence[str]) -> Kind:
    numbers = sum(map(is_number, filled))
    if numbers < len(filled):
        filled = [cell for cell in filled if not _PLACEHOLDER.fullmatch(cell)]
    if not filled:
        return "empty"
    if 2 * numbers >= len(filled):
        return "number"
    return "flag" if set(filled) <= {*TRUE, *FALSE} else "text"


def decimal_mark(name: str, separator: str, cells: Iterable[tuple[int, str]]) -> str:
    """The mark that these numbered cells show beyond doubt."""
    sure, whole = {".": 0, ",": 0}, False
    doubtful: dict[str, tuple[int, str]] = {}
    for line, cell in cells:
        mark = max(".,", key=cell.rfind)
        if mark not in cell:
            whole = True
        elif _EITHER.fullmatch(cell):
            doubtful.setdefault(mark, (line, cell))
        elif NUMBER.fullmatch(cell) or ("." in cell and "," in cell):
            sure[mark] += 1
    if any(sure.values()):
        return max(sure, key=sure.__getitem__)
    doubt = doubtful.get(",") or (doubtful.get(".") if separator == ";" and whole else None)
    if doubt is None:
        return "."
    raise DataError(
        f'{name}, line {doubt[0]:,}: "{doubt[1]}" may have a decimal mark or a mark between '
        """thousands. Set 'decimal: "."' or 'decimal: ","' under "input"."""
    )
