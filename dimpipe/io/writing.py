"""A table of any length, which is read and written a band of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.annotations import Annotation
from dimpipe.errors import JobError
from dimpipe.units import MB

BAND_BYTES = 16 * MB
MOST_BAND_ROWS = 2**16
# A label that is text, as a Python string.
_LABEL_BYTES = 96

Columns = Callable[[int, int], Any]


@dataclass(frozen=True)
class BandedTable:
    """A table whose values are read a band of rows at a time. It can be sent to workers."""

    labels: dict[str, Annotation]
    """The columns that say what a row is, such as its id."""
    names: list[str]
    """The names of the other columns."""
    length: int
    columns: Columns
    """Takes a start and a stop row, and returns their values, column by column."""
    annotations: dict[int, Annotation] = field(default_factory=dict)
    """By position, the columns that are written in place of those values."""
    chunk: int = 1
    """How many rows of values are stored, and so read, together."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.length, len(self.names)

    @property
    def row_bytes(self) -> int:
        return 8 * len(self.names) + _LABEL_BYTES * (len(self.labels) + len(self.annotations))

    def height(self, size: int = BAND_BYTES) -> int:
        """The rows in a band of about `size` bytes."""
        return min(max(size // self.row_bytes, 1), MOST_BAND_ROWS)

    def bands(
        self, height: int, rows: range | None = None
    ) -> Iterator[tuple[list[Annotation], Any]]:
        """The labels and the columns of each band of these rows."""
        rows = range(self.length) if rows is None else rows
        # Reading a few labels decodes a whole chunk of them, so several bands share a read.
        count = len(self.labels) + len(self.annotations)
        together = min(BAND_BYTES // (_LABEL_BYTES * count + 1), MOST_BAND_ROWS)
        stretch = max(together // height, 1) * height
        for first in rows[::stretch]:
            span = slice(first, min(first + stretch, rows.stop))
            labels = [one.select(span) for one in self.labels.values()]
            others = {at: one.select(span) for at, one in self.annotations.items()}
            for start in range(first, span.stop, height):
                stop = min(start + height, span.stop)
                band, columns = slice(start - first, stop - first), self.columns(start, stop)
                for at, annotation in others.items():
                    columns[at] = annotation.select(band)
                yield [one.select(band) for one in labels], columns


def as_matrix(columns: Any, user: str) -> Array:
    """A band's columns as the rows of one array of numbers, which `user` needs."""
    values = np.asarray(columns)
    if values.dtype.kind not in "biuf":
        raise JobError(
            f"{user} takes only numbers, and this table holds text. Write plain columns."
        )
    return values
