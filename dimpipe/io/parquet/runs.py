"""Expands Parquet's hybrid of repeated and bit-packed runs. It imports Numba."""

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

# Three codes are cut from the word that starts at their first byte, which limits their bits.
_WIDEST = 19


def expand(runs: Array, bits: int, table: Array, skip: int, out: Array) -> None:
    """Fill `out` with `table[code]`, for the codes after the first `skip`.

    The bytes of `runs` end with eight spare ones, so that a word can start at any of the others.
    """
    words = np.ndarray((len(runs) - 7,), "<u8", runs, strides=(1,))
    if bits > _WIDEST or not _expand(words, bits, table, skip, out):
        raise ValueError("the runs are too wide, or damaged")


@compiled()
def _expand(words: Array, bits: int, table: Array, skip: int, out: Array) -> bool:
    # A repeated code fills whole bytes. Any bit too many makes it unknown.
    code_bytes = (bits + 7) // 8
    mask = np.uint64((1 << 8 * code_bytes) - 1)
    end, known = len(words) - 1, np.uint64(min(len(table), 1 << bits))
    at, place = 0, -skip
    while place < len(out):
        header, shift, byte = np.int64(0), 0, np.int64(0x80)
        while byte & 0x80:
            if at >= end or shift > 32:
                return False
            byte = np.int64(words[at] & np.uint64(0xFF))
            header |= (byte & 0x7F) << shift
            at, shift = at + 1, shift + 7
        packed = header & 1
        count = 8 * (header >> 1) if packed else header >> 1
        size = (header >> 1) * bits if packed else code_bytes
        if at + size > end:
            return False
        part = out[max(place, 0) : max(place + count, 0)]
        if packed:
            if not _unpack(words, 8 * at + max(-place, 0) * bits, bits, table, part):
                return False
        elif words[at] & mask < known:
            part[:] = table[words[at] & mask]
        else:
            return False
        at, place = at + int(size), place + int(count)
    return True


@compiled()
def _unpack(words: Array, first_bit: int, bits: int, table: Array, out: Array) -> bool:
    """Unsigned places spare Numba its test for negative ones."""
    bit, width, known = np.uint64(first_bit), np.uint64(bits), np.uint64(len(table))
    one, two, three, seven = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(7)
    cell, mask, size = np.uint64(0), (one << width) - one, np.uint64(len(out))
    while cell + two < size:
        word = words[bit >> three] >> (bit & seven)
        first, second, third = word & mask, (word >> width) & mask, (word >> two * width) & mask
        if first >= known or second >= known or third >= known:
            return False
        out[cell], out[cell + one], out[cell + two] = table[first], table[second], table[third]
        cell, bit = cell + three, bit + three * width
    while cell < size:
        code = (words[bit >> three] >> (bit & seven)) & mask
        if code >= known:
            return False
        out[cell], cell, bit = table[code], cell + one, bit + width
    return True


@compiled()
def look_up(table: Array, codes: Array, out: Array) -> None:
    """`table[codes]`, without the wide copy of the codes that NumPy would make."""
    for cell in range(len(out)):
        out[cell] = table[codes[cell]]
