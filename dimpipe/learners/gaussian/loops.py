"""Compiled loops that score rows by many small classifiers. Importing this module loads Numba.

The models are `(origin, constant, linear, centres, whitening)`. With x a model's columns less the
origin, a class's logit is `constant + linear . x - |whitening (x - centre)|^2`. `linear` or
`whitening` may be empty. `weights` are those of `rows`; for None, Numba compiles their code away.
"""

import math

import numpy as np

from dimpipe.arrays.compiling import compiled
from dimpipe.arrays.core import Array

# Rows are transposed this many at a time, so that loops over them vectorise and stay in cache.
_TILE = 256
# Up to this many, counting each class with vector instructions beats counting row by row.
_FEW_CLASSES = 8
_EPSILON = np.finfo(np.float64).eps
# A tile's probabilities are multiplied into this many products, which cannot underflow.
_PRODUCTS = 16
_TAYLOR = tuple(1 / math.factorial(power) for power in range(15, -1, -1))

_compiled = compiled(fastmath={"contract"}, error_model="numpy")
_inlined = compiled(fastmath={"contract"}, inline="always")


@_compiled
def add_class_counts(
    values: Array,
    rows: Array,
    truth: Array,
    weights: Array | None,
    columns: Array,
    members: Array,
    models: tuple[Array, ...],
    counts: Array,
) -> None:
    """Add to `counts[model, 0 or 1, class]` the true positives and the predictions.

    A model predicts the first class with the largest logit.
    """
    classes = counts.shape[2]
    tile, logits = np.zeros((len(columns), _TILE)), np.empty((classes, _TILE))
    best, predicted = np.empty(_TILE), np.empty(_TILE, np.int64)
    for start in range(0, len(rows), _TILE):
        true = truth[start : start + _TILE]
        count = len(true)
        _load(tile, values, rows[start : start + _TILE], columns, models[0])
        for model in range(len(members)):
            _logits(logits, tile, count, model, members[model], models, best)
            best[:] = -np.inf
            predicted[:] = 0
            for label in range(classes):
                for at in range(count):
                    predicted[at] = label if logits[label, at] > best[at] else predicted[at]
                    best[at] = max(best[at], logits[label, at])
            if classes > _FEW_CLASSES or weights is not None:
                for at in range(count):
                    weight = 1.0 if weights is None else weights[start + at]
                    counts[model, 0, predicted[at]] += weight * (predicted[at] == true[at])
                    counts[model, 1, predicted[at]] += weight
                continue
            for label in range(classes):
                true_positives = n_predicted = 0
                for at in range(count):
                    n_predicted += predicted[at] == label
                    true_positives += (predicted[at] == label) & (true[at] == label)
                counts[model, 0, label] += true_positives
                counts[model, 1, label] += n_predicted


@_compiled
def add_log_losses(
    values: Array,
    rows: Array,
    truth: Array,
    weights: Array | None,
    columns: Array,
    members: Array,
    models: tuple[Array, ...],
    priors: Array,
    least_share: float,
    losses: Array,
) -> None:
    """Add to `losses[model, t]` the log loss on these rows at the temperature 2^t.

    Over a temperature of 1, a class has at least `least_share` of its prior.
    Likelihoods are found at the highest temperature; squaring them then halves it.
    """
    classes, temperatures = len(priors), losses.shape[1]
    log_priors = np.log(np.where(priors > 0, priors, 1))
    tile, likelihoods = np.zeros((len(columns), _TILE)), np.empty((classes, _TILE))
    top, right, right_prior = np.empty(_TILE), np.empty(_TILE), np.empty(_TILE)
    total, proba, products = np.empty(_TILE), np.empty(_TILE), np.empty(_PRODUCTS)
    for start in range(0, len(rows), _TILE):
        true = truth[start : start + _TILE]
        count = len(true)
        _load(tile, values, rows[start : start + _TILE], columns, models[0])
        for at in range(count):
            right_prior[at] = priors[true[at]]
        proba[count:] = 1.0
        for model in range(len(members)):
            _logits(likelihoods, tile, count, model, members[model], models, top)
            top[:] = -np.inf
            for label in range(classes):
                log_prior = log_priors[label]
                for at in range(count):
                    likelihoods[label, at] -= log_prior
                    top[at] = max(top[at], likelihoods[label, at])
            for label in range(classes):
                _exponentiate(likelihoods[label], top, count, 0.5 ** (temperatures - 1))
            for at in range(count):
                right[at] = likelihoods[true[at], at]
            for power in range(temperatures - 1, -1, -1):
                total[:] = 0.0
                for label in range(classes):
                    prior = priors[label]
                    for at in range(count):
                        likelihood = likelihoods[label, at]
                        total[at] += prior * likelihood
                        likelihoods[label, at] = max(likelihood * likelihood, 1e-100)
                least = least_share if power else 0.0
                for at in range(count):
                    proba[at] = max(right_prior[at] * max(right[at] / total[at], least), _EPSILON)
                    right[at] = max(right[at] * right[at], 1e-100)
                if weights is None:
                    losses[model, power] -= _sum_of_logs(proba, products)
                else:
                    for at in range(count):
                        losses[model, power] -= weights[start + at] * np.log(proba[at])


@_compiled
def _exponentiate(values: Array, top: Array, count: int, scale: float) -> None:
    """exp(scale x (values - top)) in place, as a series that vectorises where `np.exp` does not."""
    for at in range(count):
        values[at] = max((values[at] - top[at]) * scale, -64.0) / 64
    for at in range(count):
        power = 0.0
        for coefficient in _TAYLOR:
            power = power * values[at] + coefficient
        for _ in range(6):
            power *= power
        values[at] = power


@_compiled
def _sum_of_logs(proba: Array, products: Array) -> float:
    """The sum of log(proba), taken as the log of products: logarithms are far slower."""
    for lane in range(_PRODUCTS):
        product = 1.0
        for depth in range(_TILE // _PRODUCTS):
            product *= proba[depth * _PRODUCTS + lane]
        products[lane] = product
    total, product = 0.0, 1.0
    for lane in range(_PRODUCTS):
        product *= products[lane]
        if product < 1e-50:
            total, product = total + np.log(product), 1.0
    return total + np.log(product)


@_inlined
def _load(tile: Array, values: Array, rows: Array, columns: Array, origin: Array) -> None:
    for at in range(len(rows)):
        row = values[rows[at]]
        for place in range(len(columns)):
            tile[place, at] = row[columns[place]] - origin[place]


@_compiled
def _logits(
    logits: Array,
    tile: Array,
    count: int,
    model: int,
    own: Array,
    models: tuple[Array, ...],
    term: Array,
) -> None:
    """Fill classes x rows, for one model on its `own` columns of the tile. `term` is scratch."""
    _, constant, linear, centres, whitening = models
    for label in range(len(logits)):
        score, start_score = logits[label], constant[model, label]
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


@_inlined
def _add(total: Array, column: Array, centre: float, weight: float) -> None:
    for at in range(len(total)):
        total[at] += weight * (column[at] - centre)
