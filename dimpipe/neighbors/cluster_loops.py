"""Compiled loops that scan clusters of float32 rows. Importing this module loads Numba.

Rows are kept in panels: columns x `LANES` rows. Every distance is summed column by column from
differences, so it loses no digits to a far origin, and does not depend on the other queries.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros

from dimpipe.arrays.compiling import compiled, intrinsic
from dimpipe.arrays.core import Array

LANES = 16
# So many rows are measured against a panel at once. Their sums fill half of AVX2's registers.
_GROUP = 4
# A key is the bits of a squared distance, which sort as it does, and then a row: here inf and -1.
_NO_ROW = 0x7F800000_FFFFFFFF


@intrinsic
def _measure(_: Any, panels: Any, panel: Any, rows: Any, group: Any, limits: Any, out: Any) -> Any:
    """Set `out[i, lane]` to the squared distance from `rows[group[i]]` to each row of a panel.

    Bit `LANES * i + lane` of the result says whether that is under `limits[i]`. It is written in
    LLVM's vectors because Numba's own loops do not keep so many sums in registers.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, word = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        zeros = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        panels, rows, group, limits, out = (
            context.make_array(signature.args[at])(context, builder, arguments[at])
            for at in (0, 2, 3, 4, 5)
        )

        def vector_at(array: Any, position: Any) -> Any:
            return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [position])

        def entry(array: Any, position: Any) -> Any:
            return builder.load(builder.gep(array.data, [position]))

        def repeated(value: Any) -> Any:
            first = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, zeros)

        width = builder.extract_value(rows.shape, 1)
        starts = [builder.mul(entry(group, word(at)), width) for at in range(_GROUP)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in starts]
        with cgutils.for_range(builder, width) as loop:
            column = builder.add(builder.mul(arguments[1], width), loop.index)
            values = builder.load(vector_at(panels, column), align=4)
            for start, total in zip(starts, sums, strict=True):
                gap = builder.fsub(values, repeated(entry(rows, builder.add(start, loop.index))))
                square = builder.fmul(gap, gap, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), square, flags=["contract"]), total)
        mask = word(0)
        for at, total in enumerate(map(builder.load, sums)):
            builder.store(total, vector_at(out, word(at)), align=4)
            under = builder.fcmp_ordered("<", total, repeated(entry(limits, word(at))))
            bits = builder.zext(builder.bitcast(under, ir.IntType(LANES)), word)
            mask = builder.or_(mask, builder.shl(bits, word(LANES * at)))
        return mask

    return types.int64(panels, types.int64, rows, group, limits, out), generate


@compiled()
def in_panels(rows: Array, members: Array) -> Array:
    """The listed rows as panels. A member of -1 is padding, which is infinitely far away."""
    panels = np.empty((-(-len(members) // LANES), rows.shape[1], LANES), np.float32)
    lanes = np.full(len(panels) * LANES, -1)
    lanes[: len(members)] = members
    for panel in range(len(panels)):
        for column in range(rows.shape[1]):
            for lane in range(LANES):
                row = lanes[panel * LANES + lane]
                panels[panel, column, lane] = rows[np.uint64(row), column] if row >= 0 else np.inf
    return panels


@compiled()
def center_distances(queries: Array, centers: Array) -> tuple[Array, Array]:
    """Centres x queries of squared distances, and each query's nearest centre."""
    panels = in_panels(queries, np.arange(len(queries)))
    squares = np.empty((len(centers), len(panels) * LANES), np.float32)
    group, limits = np.empty(_GROUP, np.int64), np.zeros(_GROUP, np.float32)
    out = np.empty((_GROUP, LANES), np.float32)
    for first in range(0, len(centers), _GROUP):
        for at in range(_GROUP):
            group[at] = min(first + at, len(centers) - 1)
        for panel in range(len(panels)):
            _measure(panels, panel, centers, group, limits, out)
            for at in range(_GROUP):
                center, left = np.uint64(group[at]), np.uint64(panel * LANES)
                for lane in range(LANES):
                    squares[center, left + np.uint64(lane)] = out[at, lane]
    least, homes = np.full(len(queries), np.inf, np.float32), np.zeros(len(queries), np.int32)
    for number in range(len(centers)):
        for query in range(len(queries)):
            square = squares[number, query]
            homes[query] = number if square < least[query] else homes[query]
            least[query] = min(square, least[query])
    return squares, homes


@compiled()
def scan_clusters(
    queries: Array,
    centers: Array,
    panels: Array,
    starts: Array,
    members: Array,
    reach: float,
    count: int,
) -> tuple[Array, int]:
    """The `count` nearest rows that each query finds (-1 if too few), and how many were measured.

    A query scans its home cluster. It then scans each one whose centre, in squares, is further
    than that of its home by less than `reach` times the distance to its last neighbour so far.
    """
    squares, homes = center_distances(queries, centers)
    nearest = np.full((len(queries), count), _NO_ROW)
    at_home, bounds = np.empty(len(queries), np.float32), np.empty(len(queries), np.float32)
    for query, home in enumerate(homes):
        at_home[query], squares[home, query] = squares[home, query], np.inf
    visitors, measured = np.empty(len(queries) + 1, np.int64), 0
    by_home, done = np.argsort(homes), 0
    for turn in range(2 * len(centers)):
        cluster, size = turn % len(centers), 0
        if turn < len(centers):
            while done < len(queries) and homes[by_home[done]] == cluster:
                visitors[size] = by_home[done]
                size, done = size + 1, done + 1
        else:
            for query in range(len(queries)):
                visitors[np.uint64(size)] = query
                size += squares[cluster, query] < bounds[query]
        if not size:
            continue
        first, last = starts[cluster], starts[cluster + 1]
        _scan(queries, visitors[:size], panels, first, last, members, nearest)
        measured += size * (last - first) * LANES
        for query in visitors[:size]:
            bounds[query] = at_home[query] + reach * _square_of(nearest[query, -1])
    return nearest.astype(np.int32), measured


@compiled(inline="always")
def _square_of(key: Any) -> Any:
    return np.int32(key >> 32).view(np.float32)


@compiled()
def _scan(
    queries: Array,
    visitors: Array,
    panels: Array,
    first: int,
    last: int,
    members: Array,
    nearest: Array,
) -> None:
    """Offer the rows of a run of panels to these queries' sorted lists of keys."""
    group, limits = np.zeros(_GROUP, np.int64), np.empty(_GROUP, np.float32)
    out, count = np.empty((_GROUP, LANES), np.float32), nearest.shape[1]
    bits = out.view(np.int32)
    for top in range(0, len(visitors), _GROUP):
        for at in range(_GROUP):
            group[at] = visitors[min(top + at, len(visitors) - 1)]
            limits[at] = _square_of(nearest[group[at], -1]) if top + at < len(visitors) else 0
        for panel in range(first, last):
            mask: int = _measure(panels, panel, queries, group, limits, out)
            while mask:
                at, lane = divmod(np.int64(trailing_zeros(mask)), LANES)  # type: ignore[call-arg, assignment]
                mask &= mask - 1
                key = np.int64(bits[at, lane]) << 32 | members[panel * LANES + lane]
                # An insertion with no branch for the processor to mispredict.
                query, before = np.uint64(group[at]), 0
                for slot in range(count):
                    here = nearest[query, slot]
                    nearest[query, slot] = max(before, min(here, key))
                    before = here
                limits[at] = _square_of(nearest[query, -1])
