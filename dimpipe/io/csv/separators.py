"""Splits lines into cells, and finds the separator that does it best."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dimpipe.io.csv.cells import NUMBER

SEPARATORS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": " "}
"""By their names in a job. The earlier wins a tie. A space stands for any run of blanks."""
JUDGED_ROWS = 30

Row = tuple[int, list[str]]
"""A row: the number of its last line, and its cells."""

_OTHER_BLANKS = b"\t\v\f"
_JUDGED_CELLS = 100


def rows_of(
    lines: Iterable[str], separator: str, first: int, strict: bool = False
) -> Iterator[Row]:
    """The rows that are not blank. `first` is the number of lines above these."""
    if separator == " ":
        lines = (b" ".join(line.encode().split()).decode() for line in lines)
    reader = csv.reader(lines, delimiter=separator, strict=strict)
    for cells in reader:
        if "".join(cells).strip(" \t"):
            yield first + reader.line_num, list(map(str.strip, cells))


def single_spaced(text: bytes) -> bytes:
    """The text with one space between the cells of a line, and none at its ends."""
    if any(blank in text for blank in _OTHER_BLANKS):
        text = text.translate(bytes.maketrans(_OTHER_BLANKS, b"   "))
    letters = np.frombuffer(text, np.uint8)
    # A space stays if a word ends just before it, and then only if one starts just after it.
    for before, after in ((np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:-1])):
        kept = letters != ord(" ")
        kept[after] |= (kept & (letters != ord("\n")) & (letters != ord("\r")))[before]
        letters = letters if kept.all() else letters[kept]
    return letters.tobytes()


def usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


@dataclass(frozen=True)
class _SeparatorScore:
    """How well a separator splits the lines: the numbers and words in the median row."""

    even: bool = False
    """Whether it cuts most rows into the same number of cells."""
    numbers: int = 0
    words: int = 0
    rows: int = 0
    """How many rows have the usual number of cells."""

    @classmethod
    def of(cls, lines: Sequence[str], separator: str) -> "_SeparatorScore":
        try:
            rows = list(rows_of(lines, separator, 0))[-JUDGED_ROWS:]
        except csv.Error:
            return cls()
        width = usual_width(rows)
        even = [cells for _, cells in rows if len(cells) == width]
        # A long row is judged by a sample of its cells.
        step = width // _JUDGED_CELLS + 1
        samples = [[cell for cell in cells[::step] if cell] for cells in even] or [[]]
        counts = [sum(bool(NUMBER.fullmatch(cell)) for cell in cells) for cells in samples]
        numbers, cells = sorted(zip(counts, map(len, samples), strict=True))[len(counts) // 2]
        mostly = width > 1 and 2 * len(even) > len(rows)
        return cls(mostly, step * numbers, step * (cells - numbers), len(even))


def find_separator(lines: Sequence[str]) -> str:
    """The separator that sets most numbers apart in rows of equal length.

    Libraries' sniffers do not favour numbers, and so split "1,5;2,5" or "Lee, Ann;2,5" at commas.
    """
    splits = {separator: _SeparatorScore.of(lines, separator) for separator in SEPARATORS.values()}
    spaced = splits.pop(" ")
    ranks = {key: (one.even, one.numbers, one.rows, -one.words) for key, one in splits.items()}
    best = max(ranks, key=ranks.__getitem__)
    plain = splits[best]
    # "Lyon 1,5" splits as well at the space as at the comma; then the header decides.
    headed = best == "," and spaced.words == plain.words and spaced.rows > plain.rows
    # Tabs that align columns are doubled in some rows, which only blanks then split evenly.
    aligned = best == "\t" and spaced.rows > plain.rows and any("\t\t" in one for one in lines)
    tidier = spaced.words < plain.words or headed or (aligned and spaced.words == plain.words)
    # Otherwise spaces must find two more numbers, since one may come from the name "Sample 1".
    margin = 0 if tidier else 2
    if spaced.even and (not plain.even or spaced.numbers >= plain.numbers + margin):
        return " "
    return best if plain.even else max(";,", key=ranks.__getitem__)
