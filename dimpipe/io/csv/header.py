"""Finds which of a table's first rows is its header, and where its data starts."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from dimpipe.errors import DataError, listing
from dimpipe.io.csv.cells import all_plain, all_whole, is_number
from dimpipe.io.csv.separators import JUDGED_ROWS, Row
from dimpipe.io.tables.roles import Column

_BRACKETED = re.compile(r"\(.*\)|\[.*\]")
# A column repeats if it has this many cells, and hardly any of them occurs only once.
_FEWEST_REPEATING, _MOST_SINGLE = 5, 0.02


@dataclass(frozen=True)
class FirstRows:
    """A table's first rows, and what its columns hold further down."""

    name: str
    rows: list[Row]
    below: list[Column]
    missing: frozenset[str]

    def header_and_start(self, has_header: bool | None) -> tuple[int | None, int]:
        """The positions of the header, if there is one, and of the first row of data."""
        if not any(column.kind == "number" for column in self.below):
            first, *later = (cells[-1] for _, cells in self.rows)
            # Among words alone, a first row is data if its labels come again.
            recurring = self._recurring(0) or [bool(first) and first in later]
            start = 0 if all(recurring) else min(len(self.rows), JUDGED_ROWS)
        else:
            data_rows = (at for at, (_, cells) in enumerate(self.rows) if self.is_data(cells))
            start = next(data_rows, len(self.rows))
        # The header is the fullest row above the data, if it names about half of the columns.
        header = max(range(start), key=self._fullness, default=None)
        if header is not None and 2 * self._fullness(header) <= self._filled_columns() - 1:
            header = None
        if has_header is False:
            return None, start if header is None else header
        if header is None and start < len(self.rows) and (has_header or self._names_columns(start)):
            header = start
        if header is None:
            return None, start
        return header, header + 1 + self._has_units(header)

    def _has_units(self, header: int) -> bool:
        """Whether a row of units lies under the header: words in brackets, or only over numbers."""
        if header + 2 >= len(self.rows) or len(self.rows[header + 1][1]) != len(self.below):
            return False
        names, cells, following = (row for _, row in self.rows[header : header + 3])
        numbers, words = self._over_numbers(cells)
        names = list(filter(None, names))
        if numbers or not words or len(set(names)) < len(names) or not self.is_data(following):
            return False
        filled = list(filter(None, cells))
        has_text = any(column.kind == "text" for column in self.below)
        return all(map(_BRACKETED.fullmatch, filled)) or (has_text and filled == words)

    def _recurring(self, at: int) -> list[bool]:
        """For each column of text that repeats below a row, whether the row's text comes again."""
        cells, *later = (row for _, row in self.rows[at:])
        later = [row for row in later if len(row) == len(cells)]
        found = []
        for position, (cell, column) in enumerate(zip(cells, self.below, strict=False)):
            if column.kind not in ("text", "flag") or column.distinct or cell in self.missing:
                continue
            counts = Counter(row[position] for row in later if row[position] not in self.missing)
            single = sum(count == 1 for count in counts.values())
            if counts.total() >= _FEWEST_REPEATING and single <= _MOST_SINGLE * counts.total():
                found.append(cell in counts)
        return found

    def _filled_columns(self) -> int:
        return sum(column.kind != "empty" for column in self.below)

    def _over_numbers(self, cells: list[str]) -> tuple[list[str], list[str]]:
        """A row's numbers and words, in the columns that hold numbers below."""
        pairs = zip(cells, self.below, strict=True)
        filled = [cell for cell, at in pairs if at.kind == "number" and cell not in self.missing]
        if all_plain(filled):
            return filled, []
        numbers = set(filter(is_number, filled))
        return [c for c in filled if c in numbers], [c for c in filled if c not in numbers]

    def is_data(self, cells: list[str]) -> bool:
        if len(cells) != len(self.below):
            return False
        numbers, words = self._over_numbers(cells)
        return len(numbers) > len(words)

    def _fullness(self, at: int) -> float:
        """How many columns a row would name, or -1 if its length does not suit a header."""
        cells, width = self.rows[at][1], len(self.below)
        if len(cells) < width - 1 or any(cells[width:]):
            return -1
        # The first cell does not count, since a title has one and a header of row names may not.
        counted = cells[1:] if len(cells) >= width > 1 else cells
        filled = sum(cell not in self.missing for cell in counted)
        return filled if len(cells) == width else filled - 0.25

    def _names_columns(self, at: int) -> bool:
        """Whether a row of numbers is a header, of years, wavelengths or pandas' 0, 1, 2."""
        line, cells = self.rows[at]
        numbers, words = self._over_numbers(cells)
        next_rows = [row for _, row in self.rows[at + 1 : at + 6] if len(row) == len(cells)]
        later = [self._over_numbers(row)[0] for row in next_rows]
        first = self.below[0]
        if not cells[0] and first.distinct and (first.whole or first.kind == "text"):
            return True
        if (recurring := self._recurring(at)) and not any(recurring):
            return True
        axis = bool(later) and _is_axis(numbers) and not any(map(_is_axis, later))
        # 0, 1, 2 is a likely row in a narrow table of integers.
        likely_data = numbers[:1] == ["0"] and len(numbers) < 5 and all(c.whole for c in self.below)
        if axis and (words or not likely_data):
            return True
        if axis or words or _are_codes(numbers, later):
            raise DataError(
                f"{self.name}, line {line:,}: this may be a header or a row of data "
                f'({listing(words or numbers, 3)}). Set "header: true" or "header: false" under '
                '"input".'
            )
        return False


def _are_codes(cells: list[str], later: list[list[str]]) -> bool:
    """Whether cells are distinct integers, such as hours, over rows that look otherwise."""
    if len(set(cells)) < max(len(cells), 3) or not all(map(str.isdigit, cells)) or not later:
        return False
    counting = cells == [str(position + 1) for position in range(len(cells))]
    return (counting and len(cells) > 3) or not any(map(all_whole, later))


def _is_axis(cells: list[str]) -> bool:
    """Whether cells rise or fall as an axis does: years, positions, even steps or a long run."""
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return False
    steps = [after - before for before, after in pairwise(values)]
    if not steps or not (min(steps) > 0 or max(steps) < 0):
        return False
    years = all(cell.isdigit() and 1800 <= int(cell) <= 2100 for cell in cells)
    counting = cells == [str(position) for position in range(len(cells))]
    even = len(values) >= 5 and max(steps) - min(steps) < 1e-6 * abs(steps[0])
    return years or counting or even or len(values) >= 12
