"""What the cells of a text table look like: numbers, gaps, flags or words."""

import re
from collections.abc import Collection, Iterable, Sequence

from dimpipe.errors import DataError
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
_WHOLE = re.compile("-?[0-9]+")
# 1,234 is a thousand in one country, and little over one in the next.
_EITHER = re.compile("[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# People write these for no value, but only they can say so.
_PLACEHOLDER = re.compile(r"[-?.*\N{EN DASH}\N{EM DASH}]+|#.*[!?]|n\.?a\.?|missing", re.I)


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or _DRESSED_NUMBER.fullmatch(cell))


def column_of(name: str, cells: Sequence[str], missing: Collection[str]) -> Column:
    filled = [cell for cell in cells if cell not in missing]
    whole = all(map(_WHOLE.fullmatch, filled))
    return Column(name, _kind(filled), whole, len(set(filled)) == len(cells))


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
