"""Finds a value that no step can use, and says where it is in the user's terms."""

import numpy as np

from dimpipe.arrays.core import Array, Matrix
from dimpipe.errors import DataError
from dimpipe.storage.source import Source

_MISSING_REMEDY = 'Start with an "impute" step, or set "drop_incomplete_rows: true" under "input".'
# scikit-learn's estimator checks look for the first four words.
_NEGATIVE_RULE = "Negative values in data cannot be split into non-negative factors."


class MissingValueError(DataError):
    """A gap in the input, met by a pass that did not allow for any."""


class BadValueError(DataError):
    """NaN, infinity, or a negative value where a step can take none. A task raises it.

    `depth` is how many row maps the value had been through: 0 if it is in the input itself.
    """

    def __init__(self, row: int, column: int, value: float, depth: int) -> None:
        fault = "which is negative" if np.isfinite(value) else "not finite"
        super().__init__(f"row {row:,}, column {column:,}: the value is {value}, {fault}.")
        self.row, self.column, self.value, self.depth = row, column, value, depth

    def __reduce__(self) -> tuple[type, tuple[int, int, float, int]]:
        return type(self), (self.row, self.column, self.value, self.depth)

    def explained(self, source: Source, names: Array | None) -> DataError:
        """The error for the user. `names` are those of the source's own columns."""
        place = f"{source.name}, {source.describe_row(self.row)}"
        if self.depth:
            return DataError(f"{place}: {self._fault_of_a_step()}")
        column = f"{self.column:,}" if names is None else f'"{names[self.column]}"'
        kind = MissingValueError if np.isnan(self.value) else DataError
        return kind(f"{place}, column {column}: the value is {self._fault_of_the_input()}")

    def _fault_of_the_input(self) -> str:
        if np.isnan(self.value):
            return f"NaN or missing. {_MISSING_REMEDY}"
        if np.isinf(self.value):
            return "infinity. Replace it with a finite number, or leave out its row or column."
        return f"{self.value:g}. {_NEGATIVE_RULE} Correct it, or leave out its row or column."

    def _fault_of_a_step(self) -> str:
        if np.isfinite(self.value):
            return (
                f"earlier steps leave {self.value:g} in column {self.column:,}. {_NEGATIVE_RULE} "
                'Remove any step that centres the data, or give it "with_mean: false".'
            )
        return (
            f"an earlier step turned this row into {'NaN' if np.isnan(self.value) else 'infinity'}"
            ", since its values are out of that step's range. Rescale or correct them."
        )


def check_finite(
    values: Matrix, rows: Array | range, columns: Array | None, allow_missing: bool, depth: int
) -> None:
    """Raise at the first value that is not finite."""
    if values.dtype.kind != "f":
        return
    dense = isinstance(values, np.ndarray)
    stored = values if dense else values.data
    # Column sums by BLAS are the quickest test: they are finite only if every value is.
    if dense and values.itemsize in (4, 8):
        sums = np.ones(len(values), values.dtype) @ values
        if np.isfinite(sums).all():
            return
    elif np.isfinite(stored).all():
        return
    bad = np.isinf(stored) if allow_missing else ~np.isfinite(stored)
    if not bad.any():
        return
    first = int(np.argmax(bad))
    if dense:
        row, column = divmod(first, values.shape[1])
    else:
        row, column = int(np.searchsorted(values.indptr, first, "right")) - 1, values.indices[first]
    value = float(values[row, column])
    raise BadValueError(
        int(rows[row]), int(column if columns is None else columns[column]), value, depth
    )
