"""A compiled loop that classifies rows by many small models. Importing this module loads Numba."""

import numpy as np

from dimpipe.numerics.arrays import Array
from dimpipe.numerics.compiling import compiled

# Rows are taken a tile at a time, turned so that each column is a vector in the nearest cache.
_TILE = 256
# Up to this many, counting each class with vector instructions beats counting row by row.
_FEW_CLASSES = 8


@compiled(fastmath={"contract"})
def tally(
    values: Array,
    rows: Array,
    truth: Array,
    columns: Array,
    members: Array,
    origin: Array,
    constant: Array,
    linear: Array,
    centres: Array,
    whitening: Array,
    counts: Array,
) -> None:
    """Add to `counts[model, 0 or 1, class]` the right answers and the predictions on these rows.

    With x a model's columns less the origin, it predicts the first class with the largest
    `constant + linear . x - |whitening (x - centre)|^2`. `linear` or `whitening` may be empty.
    """
    models, classes = constant.shape
    tile = np.zeros((len(columns), _TILE))
    score, best, term = np.empty(_TILE), np.empty(_TILE), np.empty(_TILE)
    said, true = np.empty(_TILE, np.int64), np.empty(_TILE, np.int64)
    for start in range(0, len(rows), _TILE):
        count = min(_TILE, len(rows) - start)
        for at in range(count):
            row = values[rows[start + at]]
            true[at] = truth[start + at]
            for place in range(len(columns)):
                tile[place, at] = row[columns[place]] - origin[place]
        for model in range(models):
            own = members[model]
            best[:] = -np.inf
            said[:] = 0
            for label in range(classes):
                start_score = constant[model, label]
                for at in range(count):
                    score[at] = start_score
                # Four columns at a time, so that the scores are loaded and stored less often.
                for place in range(0, linear.shape[2] - 3, 4):
                    a, b, c, d = own[place], own[place + 1], own[place + 2], own[place + 3]
                    p, q = linear[model, label, place], linear[model, label, place + 1]
                    r, s = linear[model, label, place + 2], linear[model, label, place + 3]
                    for at in range(count):
                        first = score[at] + p * tile[a, at] + q * tile[b, at]
                        score[at] = first + r * tile[c, at] + s * tile[d, at]
                for place in range(linear.shape[2] // 4 * 4, linear.shape[2]):
                    a, p = own[place], linear[model, label, place]
                    for at in range(count):
                        score[at] += p * tile[a, at]
                for axis in range(whitening.shape[2]):
                    term[:] = 0.0
                    # Lower triangular, or a single column that stands for the diagonal.
                    for place in range(axis if whitening.shape[3] == 1 else 0, axis + 1):
                        weight = whitening[model, label, axis, min(place, whitening.shape[3] - 1)]
                        _add(term, tile[own[place]], centres[label, own[place]], weight)
                    for at in range(count):
                        score[at] -= term[at] * term[at]
                for at in range(count):
                    said[at] = label if score[at] > best[at] else said[at]
                    best[at] = max(best[at], score[at])
            if classes > _FEW_CLASSES:
                for at in range(count):
                    counts[model, 0, said[at]] += said[at] == true[at]
                    counts[model, 1, said[at]] += 1
                continue
            for label in range(classes):
                hits = predictions = 0
                for at in range(count):
                    predictions += said[at] == label
                    hits += (said[at] == label) & (true[at] == label)
                counts[model, 0, label] += hits
                counts[model, 1, label] += predictions


@compiled(fastmath={"contract"}, inline="always")
def _add(total: Array, column: Array, centre: float, weight: float) -> None:
    for at in range(len(total)):
        total[at] += weight * (column[at] - centre)
