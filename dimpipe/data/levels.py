"""Recognizes a level that one file holds as text, and another as a number, a boolean or a date."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.storage.labels import in_bands, mapped_labels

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


def with_boolean_type(labels: Any) -> Any:
    """Labels of true and false, which readers hold as text, as booleans. Others as they are."""
    if labels.dtype.kind != "O":
        return labels
    words: set[str] = set()
    for band in in_bands(labels):
        words |= set(band.tolist()) - {""}
        values = {BOOLEANS.get(word.lower()) for word in words}
        if None in values or len(values) < len(words):  # two spellings are two classes
            return labels
    return mapped_labels(_booleans, labels) if words else labels


def _booleans(texts: Array) -> Array:
    return np.ma.masked_array([text.lower() == "true" for text in texts], texts == "", bool)


def _value(text: str) -> object:
    """What a reader would make of the text in a column of others like it."""
    plain = text.strip().lower()
    if _NUMBER.fullmatch(plain):
        return Decimal(plain)
    if _DATE.fullmatch(plain):
        with suppress(ValueError):
            return np.datetime64(plain.upper(), "us").item()
    return BOOLEANS.get(plain, text.strip())
