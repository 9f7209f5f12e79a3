"""Classes and column names that differ only in how they were typed, as "Good" and "good" do."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from dimpipe.errors import DataError
from dimpipe.io.options import LabelFile, Span
from dimpipe.io.request import Request
from dimpipe.io.tables.roles import Column
from dimpipe.units import counted

# A spelling with less than this share of a pair's rows is likelier a slip than a class. So is one
# that occurs once, beside this many of the other.
_RARE, _SEVERAL = 0.05, 5
# With more values than this, a column names things and does not classify them.
_MOST_CLASSES = 100_000


def check_spellings(
    place: str, classes: Collection[object], count: Callable[[str], int], request: Request
) -> list[str]:
    """Refuse a rare spelling of a class, and return a notice if two common ones are alike."""
    alike: dict[str, list[str]] = {}
    for text in classes if len(classes) <= _MOST_CLASSES else ():
        if isinstance(text, str) and (plain := _plain(text)):
            alike.setdefault(plain, []).append(text)
    notices = []
    for spellings in sorted(sorted(one) for one in alike.values() if len(one) > 1):
        (few, rare), *_, (many, usual) = sorted((count(text), text) for text in spellings)
        # Where only the Unicode form differs, the two look the same unless they are escaped.
        hidden = unicodedata.normalize("NFC", rare) == unicodedata.normalize("NFC", usual)
        escapes = f", written {rare!a} and {usual!a}" if hidden else ""
        pair = f'"{rare}" ({counted(few, "row")}) and "{usual}" ({many:,}){escapes}'
        is_rare = few < _RARE * (few + many) or (few == 1 and many >= _SEVERAL)
        if is_rare and not request.options.accept_rare_spellings:
            raise DataError(
                f"{place}: {pair} differ only in spelling. Correct the first; or, if it is a class "
                'of its own, set "accept_rare_spellings: true" under "input".'
            )
        notices.append(f"{place}: {pair} differ only in spelling, but are read as two classes.")
    return notices[:1]


def _plain(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def names_in_job(request: Request) -> list[str]:
    """The names of columns that the options, or a model, ask for."""
    options, wanted = request.options, request.wanted
    names = list(request.annotations)
    for one in [*(options.columns or ()), *options.exclude, *options.labels.values()]:
        if isinstance(one, LabelFile):
            names += filter(None, [one.id, one.column])
        else:
            names += [one.first, one.last] if isinstance(one, Span) else [one]
    if wanted is not None and wanted.names is not None and not options.transpose:
        names += wanted.names.tolist()
    return names


def respelled(columns: list[Column], names: Iterable[str]) -> list[Column]:
    """The columns, with any name that is wanted in another letter case written in that one."""
    asked, present = set(names), {column.name for column in columns}
    if asked <= present:
        return columns
    absent = {name.casefold(): name for name in sorted(asked - present)}
    spare = Counter(column.name.casefold() for column in columns if column.name not in asked)
    renamed = {one: absent[one.casefold()] for one in present - asked if one.casefold() in absent}
    return [
        replace(column, name=renamed[column.name])
        if column.name in renamed and spare[column.name.casefold()] == 1
        else column
        for column in columns
    ]
