"""Parses plain rows of a text table in one compiled loop. Importing this module loads Numba.

It is several times as quick as Arrow, and gives the same values to the bit. Whatever is unusual,
such as a word among numbers, a padded cell or a line end in quotes, is left to Arrow.
"""

from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array
from dimpipe.io.tables.arrow import from_numbers

_compiled = compiled(error_model="numpy", forceinline=True, allocates=False)
_LF, _CR, _QUOTE, _POINT, _MINUS, _PLUS, _ZERO, _E, _CAPITAL_E = b'\n\r".-+0eE'
# Unsigned places spare Numba its test for negative ones.
_ONE, _TEN = np.uint64(1), np.uint64(10)
# Float64 holds integers, and powers of ten, exactly up to these.
_EXACT_DIGITS, _EXACT_POWER = np.uint64(2**53), 22
# One more digit could overflow.
_FULL = np.uint64(10**18)
_LARGEST_POWER = 64
# A word for a missing value is compared as one integer.
_LONGEST_WORD = 7

_TENS = [Fraction(10) ** power for power in range(-_LARGEST_POWER, _LARGEST_POWER + 1)]
_POWERS = np.array([(float(one), float(one - Fraction(float(one)))) for one in _TENS])
"""Each power of ten, as the nearest float and what that lacks."""


def parse_plain(
    text: bytes,
    lines: int,
    separator: str,
    missing: Collection[str],
    places: Array,
    texts: list[int],
) -> tuple[Array, list[Any]] | None:
    """The numbers, and the columns `texts` in Arrow; or None if a row is unusual.

    `places` has each column's position among the numbers, or -1.
    """
    text = text if text.endswith((b"\n", b"\r")) else text + b"\n"
    words = [word for word in map(str.encode, missing) if len(word) <= _LONGEST_WORD]
    codes = np.array([int.from_bytes(b"\1" + word) for word in words], np.int64)
    places = places.copy()
    places[texts] = -2 - np.arange(len(texts))
    # Many lines may be empty, but each cell of a row takes a byte at least.
    height = min(lines + 1, len(text) // len(places))
    values = np.empty((height, max(places.max() + 1, 0)))
    edges = np.empty((len(texts), 2 * len(values)), np.int32)
    rows = _parse(np.frombuffer(text, np.uint8), ord(separator), codes, places, values, edges)
    if rows <= 0:
        return None
    # The text is an array of strings in which every second one is a cell.
    cells, columns = from_numbers(np.arange(0, 2 * rows, 2)), []
    for own in edges:
        strings = pa.StringArray.from_buffers(2 * rows - 1, pa.py_buffer(own), pa.py_buffer(text))
        columns.append(strings.take(cells))
        columns[-1].validate(full=True)  # as UTF-8
    return values[:rows], columns


@_compiled
def _parse(
    text: Array, separator: int, missing: Array, places: Array, values: Array, edges: Array
) -> int:
    """Fill `values`, and `edges` for the columns whose place is under -1. Count the rows, or -1.

    The text ends with a line end, at which every inner loop stops.
    """
    at, row, last = np.uint64(0), 0, len(places) - 1
    while at < len(text):
        if text[at] == _LF or text[at] == _CR:
            at += _ONE
            continue
        if row == len(values):
            return -1
        for column in range(len(places)):
            start, place = at, places[column]
            if place >= 0:
                value, at = _number(text, at)
                if np.isnan(value) or not _ends_cell(text[at], separator):
                    value, at, code = np.nan, start, 1
                    while not _ends_cell(text[at], separator) and at - start < _LONGEST_WORD:
                        code, at = code << 8 | text[at], at + _ONE
                    if code not in missing:
                        return -1
                values[row, np.uint64(place)] = value
            else:
                quoted = np.uint64(text[at] == _QUOTE)
                at += quoted
                while not _ends_cell(text[at], _QUOTE if quoted else separator):
                    at += _ONE
                if quoted and text[at] != _QUOTE:
                    return -1
                if place < -1:
                    edges[-2 - place, 2 * row], edges[-2 - place, 2 * row + 1] = start + quoted, at
                at += quoted
            if text[at] != separator if column < last else text[at] != _LF and text[at] != _CR:
                return -1
            at += _ONE
        row += 1
    return row


@_compiled
def _ends_cell(letter: int, mark: int) -> bool:
    return letter in (mark, _LF, _CR)


@_compiled
def _number(text: Array, at: Any) -> tuple[float, Any]:
    """The number that starts here, or NaN; and where it stops."""
    negative = text[at] == _MINUS
    start = at + np.uint64(negative)
    digits, at = _digits(text, start, np.uint64(0))
    power, count = np.int64(0), np.int64(at - start)
    if text[at] == _POINT:
        start = at + _ONE
        digits, at = _digits(text, start, digits)
        power = -np.int64(at - start)
    if count == power:  # there is no digit
        return np.nan, at
    if text[at] == _E or text[at] == _CAPITAL_E:
        sign = text[at + _ONE]
        start = at + _ONE + np.uint64(sign in (_MINUS, _PLUS))
        exponent, at = _digits(text, start, np.uint64(0))
        if at == start or exponent > _LARGEST_POWER:
            return np.nan, at
        power += -np.int64(exponent) if sign == _MINUS else np.int64(exponent)
    if digits <= _EXACT_DIGITS and -_EXACT_POWER <= power <= 0:  # one rounding (Clinger, 1990)
        value = np.int64(digits) / _POWERS[np.uint64(_LARGEST_POWER - power), 0]
    else:
        value = _nearest(digits, power)
    return value * (1 - 2 * np.int64(negative)), at


@_compiled
def _digits(text: Array, at: Any, digits: Any) -> tuple[Any, Any]:
    while True:
        digit = np.uint64(text[at]) - np.uint64(_ZERO)
        if digit >= _TEN or digits >= _FULL:
            return digits, at
        digits, at = _TEN * digits + digit, at + _ONE


@_compiled
def _nearest(digits: Any, power: Any) -> float:
    """`digits * 10**power`, by a product of about 100 bits (Dekker, 1971); NaN if too few."""
    if abs(power) > _LARGEST_POWER:
        return np.nan
    ten, rest_of_ten = _POWERS[_LARGEST_POWER + power, 0], _POWERS[_LARGEST_POWER + power, 1]
    whole = np.float64(digits)
    rest = np.float64(np.int64(digits - np.uint64(whole)))
    product, (a, b), (c, d) = whole * ten, _halves(whole), _halves(ten)
    error = (a * c - product + a * d + b * c + b * d) + (whole * rest_of_ten + rest * ten)
    doubt = product * 2.0**-96
    return product + error if product + (error - doubt) == product + (error + doubt) else np.nan


@_compiled
def _halves(value: float) -> tuple[float, float]:
    """Two floats of 26 bits, whose products are exact."""
    spread = value * (2.0**27 + 1)
    high = spread - (spread - value)
    return high, value - high
