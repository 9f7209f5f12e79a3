"""Sizes and counts as people write and read them."""

import math
import re
from typing import Any

MB = 10**6
GB = 10**9

FORMULA = r"^\s*[=+\-@]|^[\t\r]"
"""Matches text that a spreadsheet would run."""

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE)
_PREFIXES = "kmgtp"


def parse_size(size: str | float) -> int:
    """Bytes in "4GB", "4 GiB", "500M" or a bare number of bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if match is None:
        raise ValueError("should be a size such as 500MB, 4GB or 4 GiB")
    digits, exponent, prefix, binary = match.groups("")
    power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
    return round(float(digits + exponent) * (1024 if binary else 1000) ** power)


def format_size(size: float, *, round_up: bool = False) -> str:
    """Three digits and a unit. A figure that a job needs is rounded up, so that it suffices."""
    if round_up and size >= 1000:
        step = 10 ** (math.floor(math.log10(size)) - 2)
        size = math.ceil(size / step) * step
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.0f} PB"


def counted(count: int, noun: str) -> str:
    """The count with its noun: "1 row", "1,200 rows", "2 passes"."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def first_few(values: Any, style: str, most: int = 8) -> str:
    """The start of a sequence, each value in a style such as "{:.1%}"."""
    shown = ", ".join(map(style.format, values[:most]))
    return f"{shown}, ..." if len(values) > most else shown
