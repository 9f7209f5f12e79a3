"""Writes a table of any length as CSV, Parquet or NPY, one band of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dimpipe.arrays.core import Array
from dimpipe.units import MB

BAND_BYTES = 16 * MB
MOST_BAND_ROWS = 2**16


@dataclass(frozen=True)
class BandedTable:
    """A table whose values are read a band of rows at a time."""

    labels: dict[str, Any]
    """The columns that say what a row is, such as its id."""
    names: list[str]
    """The names of the other columns."""
    length: int
    columns: Callable[[int, int], Any]
    """Takes a start and a stop row, and returns their values, column by column."""

    def bands(self, size: int = BAND_BYTES) -> Iterator[tuple[dict[str, Array], Any]]:
        """The labels and the columns of each band of about `size` bytes."""
        height = min(max(size // (8 * len(self.names)), 1), MOST_BAND_ROWS)
        for start in range(0, self.length, height):
            stop = min(start + height, self.length)
            labels = {name: values[start:stop] for name, values in self.labels.items()}
            yield labels, self.columns(start, stop)


def write_table(table: BandedTable, path: Path, ending: str, vector: str | None = None) -> None:
    """Write in the format that `ending` names, such as ".tsv.gz".

    With `vector`, a Parquet file holds the values as one list column of that name.
    """
    if ending == ".npy":
        from dimpipe.io.arrays.numpy import write_npy

        write_npy(table, path)
    elif ending == ".parquet":
        from dimpipe.io.parquet.writer import write_parquet

        write_parquet(table, path, vector)
    else:
        from dimpipe.io.csv.writer import write_csv

        write_csv(table, path, "\t" if ".tsv" in ending else ",", compress=".gz" in ending)
