"""What the cells of a text table look like: numbers, gaps, flags or words."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError
from dimpipe.io.columns import long_limits
from dimpipe.io.tables.date_signs import are_dates, may_be_dates, resemble_dates
from dimpipe.io.tables.roles import Column, Kind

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


def stray_word(labels: Array) -> int | None:
    """The first row that is no plain number, among labels that are otherwise measurements."""
    distinct = set(labels) - {"", "None"} if labels.dtype.kind == "O" else set()
    words = sum(not is_number(cell) for cell in distinct)
    plain = set(filter(NUMBER.fullmatch, distinct))
    measured = len(distinct) - words > (_MOST_NUMBERED_CLASSES if all_whole(plain) else 2 * words)
    if words > _MOST_STRAY_WORDS or not measured:
        return None
    strays = distinct - plain
    return next((row for row, cell in enumerate(labels) if cell in strays), None)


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
