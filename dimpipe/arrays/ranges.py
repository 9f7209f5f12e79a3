"""The sizes of values whose squares float64 and float32 can hold."""

from collections.abc import Callable

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.errors import DataError

LARGEST_VALUE = np.float64(1e150)
"""Above this, a float64 sum of squares may overflow."""

SMALLEST_VALUE = 1e-140
"""Below this, the squares of deviations from a mean may lose digits to underflow."""

# Sums of float32 squares outside this range have overflowed, or lost digits to underflow.
_FLOAT32_SQUARES = (1e-24, 1e36)


def check_not_too_large(sizes: Array | float, subject: str | Callable[[int], str]) -> None:
    """Refuse a size that is over `LARGEST_VALUE`, or that overflow has turned to NaN.

    `subject` starts the message, as in "x.csv: the values". If it is a function, it is given the
    position of the first such size.
    """
    allowed = np.less_equal(sizes, LARGEST_VALUE)
    if not allowed.all():
        values = subject if isinstance(subject, str) else subject(int(np.argmin(allowed)))
        raise DataError(
            f"{values} are too large to square (over 1e150). Rescale them, or replace the "
            "code that stands for a missing value."
        )


def squares_suit_float32(squares: Array) -> bool:
    """Whether columns with these sums of squares can be multiplied in float32."""
    smallest, largest = _FLOAT32_SQUARES
    return bool(squares.sum() < largest and (squares[squares > 0] > smallest).all())
