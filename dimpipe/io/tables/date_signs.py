"""Whether a column's name and first cells are those of dates. Arrow is not imported for it."""

import re
from collections.abc import Sequence

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NAME = rf"(?P<name>{'|'.join(MONTHS)})[a-z]*\.?"
_LOOKS_LIKE_A_DATE = re.compile(
    r"([0-9]{4}([-/.])[0-9]{1,2}\2[0-9]{1,2}|[0-9]{1,2}([-/.])[0-9]{1,2}\3[0-9]{4}"
    rf"|[0-9]{{1,2}}/[0-9]{{1,2}}/[0-9]{{2}}|[0-9]{{1,2}}[- ]?({'|'.join(MONTHS)})[a-z]*[- .]*"
    rf"[0-9]{{2,4}}|{MONTH_NAME} [0-9]{{1,2}},? [0-9]{{4}})(,?[ T][0-9]{{1,2}}:.*)?",
    re.IGNORECASE,
)

COMPACT = "^(?P<year>(?:19|20)[0-9]{2})(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12][0-9]|3[01])$"
_NAMED_LIKE_A_DATE = re.compile("date|day|datum", re.I)
# Spreadsheets' day numbers from 1910 to 2099. Measurements lie here too, so a stricter name counts.
SERIAL_DAYS = range(3654, 73051)
_NAMED_A_DATE = re.compile(
    r"(?i:(?<![a-z])(?<!to.)(birth|start|end)?(date|datum|datetime|timestamp|dob)(?![a-z]))"
    r"|(?<=[a-z])(?<!To)Date(?![a-z])"
)
# Under any name, a column is remarked on if this many distinct day numbers lie in 2000 to 2035.
_RECENT_DAYS, _FEWEST_DAYS = range(36526, 49675), 10


def may_be_dates(name: str) -> bool:
    """Whether numbers under this name may be dates."""
    return any(map(name.lower().__contains__, ("dat", "day", "timestamp", "dob")))


def are_dates(name: str, cells: Sequence[str]) -> bool:
    """Whether a column's first cells look like dates. Plain numbers do only under a date's name."""
    if all(map(_LOOKS_LIKE_A_DATE.fullmatch, cells)):
        return bool(cells)
    if _NAMED_LIKE_A_DATE.search(name) and all(map(re.compile(COMPACT).match, cells)):
        return True
    days = (re.split("[.,]", cell)[0] for cell in cells)
    serial = all(day.isdecimal() and int(day[:9]) in SERIAL_DAYS for day in days)
    return serial and bool(_NAMED_A_DATE.search(name))


def resemble_dates(cells: Sequence[str]) -> bool:
    """Whether integers are all as recent dates would be, whatever their column is called."""
    recent = (len(cell) == 5 and cell.isdecimal() and int(cell) in _RECENT_DAYS for cell in cells)
    alike = all(recent) or all(map(re.compile(COMPACT).match, cells))
    return alike and len(set(cells)) >= _FEWEST_DAYS
