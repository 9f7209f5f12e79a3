"""Sums over pairs of variants, by counting bits. Imports Numba."""

from typing import Any

import numpy as np

from dimpipe.arrays.compiling import compiled, intrinsic
from dimpipe.arrays.core import Array


@intrinsic
def _ones(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, given: builder.ctpop(given[0])


@compiled()
def pair_sums(bits: Array, window: int, first: int) -> Array:
    """The six bands of `correlated.py`, for the variants from the `first`.

    `bits` is variants x 3 x words, and marks the samples that have a call, a count of at least 1,
    and a count of 2. A count is the sum of the last two, and its square has the third thrice.
    """
    sums = np.zeros((6, len(bits), window))
    for own in range(first, len(bits)):
        called, one, two = bits[own, 0], bits[own, 1], bits[own, 2]
        for back in range(min(window, own)):
            other = bits[own - 1 - back]
            rows = ones = twos = other_ones = other_twos = products = np.uint64(0)
            for at in range(len(called)):
                its_called, its_one, its_two = other[0, at], other[1, at], other[2, at]
                rows += _ones(called[at] & its_called)
                ones += _ones(one[at] & its_called)
                twos += _ones(two[at] & its_called)
                other_ones += _ones(called[at] & its_one)
                other_twos += _ones(called[at] & its_two)
                products += _ones(one[at] & its_one) + _ones(one[at] & its_two)
                products += _ones(two[at] & its_one) + _ones(two[at] & its_two)
            sums[0, own, back], sums[5, own, back] = rows, products
            sums[1, own, back], sums[2, own, back] = ones + twos, other_ones + other_twos
            sums[3, own, back] = ones + 3.0 * twos
            sums[4, own, back] = other_ones + 3.0 * other_twos
    return sums
