"""The conditions of `where`: how they are written, and which values meet them.

A condition is a value or pattern, None for a gap, a list of conditions, `{from: a, to: b}` or
`{not: condition}`. Values are kept as text, since the annotation's kind says what they mean.
"""

import json
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from dimpipe.arrays.core import Array
from dimpipe.data import dates
from dimpipe.data.annotations import Annotation
from dimpipe.data.levels import BOOLEANS, Spellings
from dimpipe.errors import DataError, listing
from dimpipe.params import KeyPath, mistake_at
from dimpipe.storage.labels import StoredLabels, is_long, persisted

_MOST_LISTED = 12


def _checked(condition: Any, place: KeyPath) -> Any:
    """A condition as JSON, with every value as text."""
    if isinstance(condition, dict):
        if set(condition) == {"not"}:
            return {"not": _checked(condition["not"], (*place, "not"))}
        ends = {
            end: _checked(value, place) for end, value in condition.items() if value is not None
        }
        if ends and set(ends) <= {"from", "to"} and all(type(one) is str for one in ends.values()):
            return ends
        raise mistake_at(
            place,
            f'the condition on "{place[0]}" should be a value, a list, a range such as '
            "{from: 1, to: 5}, or {not: ...}.",
        )
    if isinstance(condition, Iterable) and not isinstance(condition, str):
        return [_checked(one, place) for one in condition]
    if isinstance(condition, bool | np.bool_):
        return str(condition).lower()
    return None if condition is None else str.__str__(str(condition))  # plain, not a Scalar


Where = Annotated[
    dict[str, Any],
    AfterValidator(lambda where: {str(key): _checked(one, (key,)) for key, one in where.items()}),
]


def meets(annotation: Annotation, condition: Any, place: str) -> Array:
    """A mask of the values that meet a condition. `place` names the annotation in messages."""
    if annotation.levels is not None:
        levels = annotation.levels
        if levels.dtype.kind == "O":
            condition = _respelled(condition, Spellings(levels.tolist()))
        plain = Annotation(levels.astype(np.int8) if levels.dtype.kind == "b" else levels)
        table = np.append(_meets(plain, condition, place), _admits_gaps(condition))
        test = partial(_by_code, table)
    else:
        test = partial(_meets, condition=condition, place=place)
    if isinstance(annotation.values, StoredLabels) and is_long(len(annotation)):
        return persisted(annotation.mapped(test))
    mask = np.empty(len(annotation), bool)
    for rows, band in annotation.located_bands():
        mask[rows] = test(band)
    return mask


def _respelled(condition: Any, spellings: Spellings) -> Any:
    if isinstance(condition, dict):
        return {key: _respelled(one, spellings) for key, one in condition.items()}
    if isinstance(condition, list):
        return [_respelled(one, spellings) for one in condition]
    return condition and spellings(condition)


def _by_code(table: Array, band: Annotation) -> Array:
    return table[band.values]


def _admits_gaps(condition: Any) -> bool:
    if isinstance(condition, list):
        return any(map(_admits_gaps, condition))
    if isinstance(condition, dict) and "not" in condition:
        return not _admits_gaps(condition["not"])
    return condition is None


def _meets(band: Annotation, condition: Any, place: str) -> Array:
    if condition is None:
        return band.gaps()
    if isinstance(condition, dict) and "not" in condition:
        return ~_meets(band, condition["not"], place)
    if band.kind == "text" and all(isinstance(one, str) for one in _listed(condition)):
        return _match_any(band.values.tolist(), _listed(condition))
    if isinstance(condition, list):
        mask = np.zeros(len(band), bool)
        for one in condition:
            mask |= _meets(band, one, place)
        return mask
    ends = condition if isinstance(condition, dict) else {"from": condition, "to": condition}
    return _in_range(band, ends, place) & ~band.gaps()


def _listed(condition: Any) -> list[Any]:
    return condition if isinstance(condition, list) else [condition]


def _match_any(texts: list[str | None], wanted: list[str]) -> Array:
    """Whether each text is one of those wanted, or fits one as a pattern."""
    exact, patterns = set(wanted), [one for one in wanted if not set("*?[").isdisjoint(one)]
    found = (
        text is not None and (text in exact or any(fnmatchcase(text, one) for one in patterns))
        for text in texts
    )
    return np.fromiter(found, bool, len(texts))


def _in_range(band: Annotation, ends: dict[str, str], place: str) -> Array:
    values, mask = np.ma.getdata(band.values), np.ones(len(band), bool)
    if band.kind == "text":
        if band.gaps().all():
            return ~mask
        raise DataError(
            f'{place} holds text, such as "{values[~band.gaps()][0]}", which has no range. List '
            "the values, or give a pattern; or write them as numbers, or as in 2024-01-31."
        )
    is_date = band.kind == "date"
    for end, text in ends.items():
        try:
            if is_date:
                from_it, up_to_it = dates.compared(values, band.attributes, text)
            else:
                from_it, up_to_it = values >= _number(text), values <= _number(text)
        except ValueError:
            example = "a date such as 2024, 2024-01 or 2024-01-31" if is_date else "a number"
            if is_date and "timezone" not in band.attributes:
                example += ", with no time zone"
            raise DataError(f'{place} cannot be compared with "{text}". Give {example}.') from None
        mask &= from_it if end == "from" else up_to_it
    return mask


def _number(text: str) -> float:
    """A Python number, which NumPy compares in the values' own precision: 0.1 finds a float32."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def around_the_globe(condition: Any, longitudes: Annotation) -> Any:
    """The condition with each range also a turn east and west, so -80 to 40 finds 300."""
    if longitudes.kind != "number":
        return condition
    degrees = np.ma.getdata(longitudes.values[:])[~longitudes.gaps()]
    # More than one turn is an index that has a longitude's name.
    return _with_full_turns(condition) if len(degrees) and np.ptp(degrees) <= 360 else condition


def _with_full_turns(condition: Any) -> Any:
    if isinstance(condition, list):
        return [_with_full_turns(one) for one in condition]
    if isinstance(condition, dict) and "not" in condition:
        return {"not": _with_full_turns(condition["not"])}
    if not (ends := _both_ends(condition)):
        return condition
    return [{"from": str(ends[0] + turn), "to": str(ends[1] + turn)} for turn in (0, -360, 360)]


def runs_downwards(condition: Any) -> bool:
    ends = _both_ends(condition)
    return ends is not None and float(ends[0]) > float(ends[1])


def _both_ends(condition: Any) -> tuple[Decimal, Decimal] | None:
    """Of a range between two numbers. As decimals, they take a shift with no rounding."""
    if not isinstance(condition, dict) or set(condition) != {"from", "to"}:
        return None
    try:
        return Decimal(condition["from"]), Decimal(condition["to"])
    except InvalidOperation:
        return None


def spelled(condition: Any) -> str:
    """A condition as a job writes it."""
    return json.dumps(condition, ensure_ascii=False).replace('"', "")


def describe_values(annotation: Annotation) -> str:
    """The levels that occur, the range of numbers or dates, or the first few texts."""
    if annotation.levels is not None:
        present = annotation.levels[annotation.counts()[:-1] > 0]
        return listing(present, _MOST_LISTED) or "no value"
    bands = (np.ma.getdata(band.values)[~band.gaps()] for band in annotation.bands())
    filled = (values for values in bands if len(values))
    if annotation.kind == "text":
        first = list(dict.fromkeys(next(filled, ())))
        return f"texts such as {listing(first[:4])}" if first else "no value"
    limits = np.array([limit for values in filled for limit in (values.min(), values.max())])
    if not len(limits):
        return "no value"
    ends = Annotation(np.array([limits.min(), limits.max()]), None, annotation.attributes)
    return "{} to {}".format(*ends.texts())
