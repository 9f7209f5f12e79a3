"""Inputs with known structure, and dense float64 answers to hold results against."""

from dataclasses import replace

import numpy as np
import zarr
from hypothesis import strategies as st

from dimpipe.base.inputs import as_dataset
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.categories import find_category, with_indicators


def with_categories(columns, max_levels=50, dtype=float):
    """A dataset of these columns, in which those of text are categorical."""
    texts = {name: Annotation.of(one) for name, one in columns.items() if one.dtype.kind == "U"}
    names = [name for name in columns if name not in texts]
    rows = len(next(iter(columns.values())))
    # A source needs a column, so there is one to spare.
    numbers = np.column_stack([*(columns[name] for name in names), np.zeros(rows)]).astype(dtype)
    data = replace(
        as_dataset(numbers), columns=np.array([*names, ""], object), source_obs=Annotations(texts)
    )
    categories = [find_category(name, one, max_levels) for name, one in texts.items()]
    data = data.select_columns(range(len(names)))
    return with_indicators(data, categories, list(columns)) if texts else data


def with_spectrum(rows, columns, spread=lambda i: i**-0.5, seed=0):
    """The i-th singular value is proportional to `spread(i)`."""
    random, rank = np.random.default_rng(seed), min(rows, columns)
    left = np.linalg.qr(random.standard_normal((rows, rank)))[0]
    right = np.linalg.qr(random.standard_normal((columns, rank)))[0]
    return (left * spread(np.arange(1.0, rank + 1))) @ right.T * np.sqrt(rows)


@st.composite
def matrices(draw, most_rows=60, most_columns=12):
    """Of any shape, with some zeros, and with columns of unlike means and scales."""
    rows, columns = draw(st.integers(3, most_rows)), draw(st.integers(2, most_columns))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    values = random.standard_normal((rows, columns)) * random.lognormal(size=columns)
    return (values + random.normal(size=columns)) * (random.random((rows, columns)) < 0.8)


def centred(x):
    x = np.asarray(x, float)
    x = x - x[0]
    return x - x.mean(axis=0)


def squared_singular_values(x):
    # With large columns first, LAPACK keeps more digits of the small values.
    order = np.argsort(-np.linalg.norm(x, axis=0))
    return np.linalg.svd(np.asarray(x, float)[:, order], compute_uv=False) ** 2


def assert_spectrum(found, exact, tolerance):
    """Within the tolerance; or, under 1e-14 of the largest, just that small."""
    exact = exact[: len(found)]
    real = exact > 1e-14 * exact[0]
    np.testing.assert_allclose(found[real], exact[real], rtol=tolerance)
    assert (found[~real] <= 1.01e-14 * exact[0]).all()


def store(path, x, chunks="auto", **options):
    return zarr.create_array(path, data=x, chunks=chunks, overwrite=True, **options)
