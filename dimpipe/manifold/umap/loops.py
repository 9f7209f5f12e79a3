"""UMAP's compiled loops. Importing this module loads Numba.

None has a sum whose order depends on the threads or the blocks, so results repeat bit for bit.
"""

from typing import Any

import numpy as np
from numba import uint64

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

TILE = 256
"""So many points move together, by SIMD. Threads share out whole tiles."""
PULLS = 8
"""The neighbours that pull on a point in an epoch."""
# The random points that push it.
_PUSHES = 16
# An edge's pull comes with five pushes: the paper's negative samples.
_PULL, _PUSH = 1 / PULLS, 5 / _PUSHES
# No push is stronger than the first, and the second is added to its squared distance.
_STRONGEST, _SOFTENING = 4.0, 1e-3
# How much of the gradient's running mean, and of its mean square, Adam keeps in an epoch.
_MOMENTUM, _MEMORY = 0.85, 0.99
# A bandwidth is at least this share of the mean distance, even if many neighbours tie for nearest.
_NARROWEST = 1e-3
_NEWTON_STEPS, _NEWTON_TOLERANCE = 64, 1e-6
_PLACING_STEPS = 12

_vectorized = compiled(error_model="numpy", fastmath={"contract"})


@_vectorized
def memberships(distances: Array, out: Array) -> None:
    """exp(-(distance - nearest distance) / bandwidth), with a sum in each row of log2(k).

    The logarithm of that sum is convex in 1 / bandwidth, so Newton's method never overshoots.
    """
    count = distances.shape[1]
    target, gaps = np.log2(count + 1), np.empty(count)
    for row in range(len(distances)):
        mean = max(distances[row].mean(), 1e-300)
        for at in range(count):
            gaps[at] = max(distances[row, at] - distances[row, 0], 0) / mean
        rate = 0.0
        for _ in range(_NEWTON_STEPS):
            total = slope = 0.0
            for at in range(count):
                out[row, at] = weight = np.exp(-rate * gaps[at])
                total += weight
                slope += weight * gaps[at]
            if total < target * (1 + _NEWTON_TOLERANCE) or rate == 1 / _NARROWEST:
                break
            rate = min(rate + np.log(total / target) * total / slope, 1 / _NARROWEST)


@compiled()
def flood(starts: Array, ends: Array, seeds: Array) -> Array:
    """Label each node of a CSR graph with the number of the seed that is fewest edges away.

    Each connected component that has no seed takes the next free number.
    """
    size = len(starts) - 1
    labels, queue = np.full(size, -1, np.int32), np.empty(size, np.int32)
    for number, seed in enumerate(seeds):
        labels[seed], queue[number] = number, seed
    tail = free = len(seeds)
    unseen = 0
    for head in range(size):
        if head == tail:
            while labels[unseen] >= 0:
                unseen += 1
            labels[unseen], queue[tail] = free, unseen
            tail, free = tail + 1, free + 1
        node = queue[head]
        for edge in range(starts[node], starts[node + 1]):
            if labels[ends[edge]] < 0:
                labels[ends[edge]], queue[tail] = labels[node], ends[edge]
                tail += 1
    return labels


@compiled(inline="always")
def _random(key: Any, counter: Any) -> Any:
    """32 random bits that depend on nothing but these two numbers (SplitMix64)."""
    bits = uint64(key) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits >> uint64(32)


@compiled()
def draw_edges(starts: Array, ends: Array, weights: Array, rounds: int, key: int) -> Array:
    """Rounds x points x `PULLS` neighbours, each drawn in proportion to its edge's weight.

    The draws are evenly spaced along a point's summed weights, and are dealt to the rounds in turn.
    """
    drawn = np.empty((rounds, len(starts) - 1, PULLS), np.uint32)
    for point in range(len(starts) - 1):
        edge, last = starts[point], starts[point + 1] - 1
        spacing = weights[edge : last + 1].sum() / (rounds * PULLS)
        ahead = spacing * _random(key, point) / 2**32 - weights[edge]
        for pull in range(PULLS):
            for turn in range(rounds):
                while ahead > 0 and edge < last:
                    edge += 1
                    ahead -= weights[edge]
                drawn[turn, point, pull] = ends[edge]
                ahead += spacing
    return drawn


@compiled(error_model="numpy", fastmath={"contract"}, forceinline=True)
def _power(base: Any, exponent: Any) -> Any:
    """`base ** exponent` to within 2%, from the bits of a float32. The library's has no SIMD."""
    bits = np.float32(base).view(np.int32)
    part = np.float32(np.int32(bits & 0x7FFFFF)) * np.float32(2**-23)
    log = (
        np.float32(bits) * np.float32(2**-23)
        - np.float32(127)
        + np.float32(0.346) * (part - part * part)
    )
    log = min(max(exponent * log, np.float32(-60)), np.float32(60))
    part = log - np.floor(log)
    biased = log + np.float32(127) - np.float32(0.340) * (part - part * part)
    return np.int32(biased * np.float32(2**23)).view(np.float32)


@_vectorized
def _add_forces(
    here: Array, there: Array, shift: int, pulls: bool, a: Any, b: Any, work: Array, total: Array
) -> None:
    """Add to `total[:, i]` the pull or the push of `there[:, i + shift]` on `here[:, i]`."""
    size, offset = uint64(len(work)), uint64(shift)
    for at in range(size):
        work[at] = 1e-12
    for axis in range(len(here)):
        for at in range(size):
            gap = here[axis, at] - there[axis, at + offset]
            work[at] += gap * gap
    if pulls:
        for at in range(size):
            odds = a * _power(work[at], b)
            work[at] = np.float32(-2) * b * odds / (work[at] * (np.float32(1) + odds))
    else:
        for at in range(size):
            odds = a * _power(work[at], b)
            work[at] = (
                np.float32(2) * b / ((np.float32(_SOFTENING) + work[at]) * (np.float32(1) + odds))
            )
    share, limit = np.float32(_PULL if pulls else _PUSH), np.float32(_STRONGEST)
    for axis in range(len(here)):
        for at in range(size):
            force = work[at] * (here[axis, at] - there[axis, at + offset])
            total[axis, at] += share * min(max(force, -limit), limit)


@_vectorized
def move_points(
    old: Array,
    new: Array,
    moments: Array,
    neighbors: Array,
    a: Any,
    b: Any,
    rate: float,
    epoch: int,
    key: int,
    first: int,
    last: int,
) -> None:
    """One epoch for the points from `first` to `last`: a step of Adam from the `old` positions.

    Positions are axes x points. `moments` has the gradient's running mean on each axis, and then
    its mean square. A point's pulls and pushes both grow with its degree, which Adam divides out.
    """
    width, n_points = old.shape
    here, total = np.empty((width, TILE), np.float32), np.empty((width, TILE), np.float32)
    there, buffer = np.empty((width, TILE + _PUSHES), np.float32), np.empty(TILE, np.float32)
    unbiased = np.sqrt(1 - _MEMORY ** (epoch + 1)) / (1 - _MOMENTUM ** (epoch + 1))
    step = np.float32(rate * unbiased)
    for top in range(first, last, TILE):
        size, left = uint64(min(TILE, last - top)), uint64(top)
        work = buffer[:size]
        for axis in range(width):
            for at in range(size):
                here[axis, at], total[axis, at] = old[axis, left + at], 0
        for pull in range(PULLS):
            for axis in range(width):
                for at in range(size):
                    there[axis, at] = old[axis, neighbors[left + at, pull]]
            _add_forces(here, there, np.int64(0), np.bool_(True), a, b, work, total)
        # Each point takes its own window on one run of random points.
        counter = uint64(2 * (epoch * (n_points + TILE) + top))
        for at in range(size + uint64(_PUSHES)):
            other = _random(key, counter + at) * uint64(n_points) >> uint64(32)
            for axis in range(width):
                there[axis, at] = old[axis, other]
        for push in range(_PUSHES):
            _add_forces(here, there, push, np.bool_(False), a, b, work, total)

        for at in range(size):
            work[at] = np.float32(_MEMORY) * moments[width, left + at]
        for axis in range(width):
            for at in range(size):
                work[at] += np.float32((1 - _MEMORY) / width) * total[axis, at] * total[axis, at]
        for at in range(size):
            moments[width, left + at] = work[at]
            work[at] = step / np.sqrt(work[at] + np.float32(1e-12))
        for axis in range(width):
            for at in range(size):
                mean = np.float32(_MOMENTUM) * moments[axis, left + at]
                mean += np.float32(1 - _MOMENTUM) * total[axis, at]
                moments[axis, left + at] = mean
                new[axis, left + at] = here[axis, at] + work[at] * mean


@compiled(error_model="numpy", fastmath={"contract", "reassoc"})
def place(embedding: Array, neighbors: Array, weights: Array, a: float) -> Array:
    """Where the pulls of each row's neighbours balance, by reweighting their weighted mean.

    A far neighbour pulls little, so a row with neighbours in two clusters ends in one of them.
    """
    width, count = embedding.shape[1], neighbors.shape[1]
    placed = np.zeros((len(neighbors), width))
    near, pulls = np.empty((width, count)), np.empty(count)
    for row in range(len(neighbors)):
        for at in range(count):
            pulls[at] = weights[row, at]
            for axis in range(width):
                near[axis, at] = embedding[neighbors[row, at], axis]
        for _ in range(_PLACING_STEPS):
            total = pulls.sum()
            for axis in range(width):
                moment = 0.0
                for at in range(count):
                    moment += pulls[at] * near[axis, at]
                placed[row, axis] = moment / total
            pulls[:] = 1
            for axis in range(width):
                here = placed[row, axis]
                for at in range(count):
                    pulls[at] += a * (near[axis, at] - here) ** 2
            for at in range(count):
                pulls[at] = weights[row, at] / pulls[at]
    return placed
