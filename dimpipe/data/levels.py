"""Recognizes a level that one file holds as text, and another as a number, a boolean or a date."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

import numpy as np

BOOLEANS = {"true": 1, "false": 0}
# Codes such as "007" are no numbers, to any reader.
_NUMBER = re.compile(r"[-+]?(?!0[0-9])([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([t ][0-9:.]+)?")


class Spellings:
    """Respells texts as the known level with the same value: "2.5" as "2.50", "True" as "TRUE"."""

    def __init__(self, known: Iterable[str]) -> None:
        self.known = set(known)
        self.by_value: dict[object, str | None] = {}
        for level in self.known:
            value = _value(level)
            # Where "1.1" and "1.10" are both levels, a number cannot say which it is.
            self.by_value[value] = None if value in self.by_value else level

    def __call__(self, text: str) -> str:
        return text if text in self.known else self.by_value.get(_value(text)) or text


def _value(text: str) -> object:
    """What a reader would make of the text in a column of others like it."""
    plain = text.strip().lower()
    if _NUMBER.fullmatch(plain):
        return Decimal(plain)
    if _DATE.fullmatch(plain):
        with suppress(ValueError):
            return np.datetime64(plain.upper(), "us").item()
    return BOOLEANS.get(plain, text.strip())
