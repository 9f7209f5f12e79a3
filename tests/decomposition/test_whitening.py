"""`whiten` and `ica` judge the rank whatever the columns' units."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import ICA, PCA, SVD

FORMS = [np.asarray, scipy.sparse.csr_array]


def in_units(rows, columns, decades, seed=0):
    """Correlated columns with means, whose units span so many powers of ten in no order."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, columns)) + random.standard_normal((rows, 1)) + 3
    return x * random.permutation(np.logspace(-decades / 2, decades / 2, columns))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("decades", [6, 9, 16, 40])
@pytest.mark.parametrize("shape", [(300, 8), (12, 14), (12, 400)])
def test_every_real_component_is_white(shape, decades, dtype, form, small_blocks):
    x, pca = in_units(*shape, decades).astype(dtype), PCA(whiten=True)
    expected = np.diag(np.arange(min(shape)) < shape[0] - 1)
    for scores in (pca.fit_transform(form(x)), pca.transform(form(x))):
        assert_allclose(np.cov(scores.T), expected, atol=1e-3)


@pytest.mark.parametrize("solver", ["auto", "covariance", "gram", "randomized", "tsqr"])
@pytest.mark.parametrize("shape", [(200, 30), (20, 300)])
@pytest.mark.parametrize("unit", [1e6, 1e9, 1e20])
def test_one_huge_column_leaves_the_components_of_the_others(shape, unit, solver):
    x = in_units(*shape, 0)
    x -= x.mean(axis=0)
    huge, rest = x[:, 5], np.delete(x, 5, axis=1)
    residuals = rest - np.outer(huge, huge @ rest) / (huge @ huge)
    expected = np.linalg.svd(residuals, full_matrices=False)[0][:, :3] * np.sqrt(len(x) - 1)
    huge *= unit
    scores = PCA(4, whiten=True, solver=solver).fit_transform(x)
    assert_allclose(np.abs(scores[:, 1:]), np.abs(expected), atol=1e-2)


@pytest.mark.parametrize("decades", [9, 30])
def test_svd_is_whitened_too(decades):
    scores = SVD(6, whiten=True).fit_transform(in_units(200, 6, decades))
    assert_allclose(scores.var(axis=0, ddof=1), 1, rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("unit", [1, 5e7, 1e18])
@pytest.mark.parametrize("before", [[], ["Standardize"]])
def test_collinear_and_constant_columns_give_zeros(unit, dtype, form, before):
    a, b, c = np.random.default_rng(0).standard_normal((3, 400))
    price, constants = unit * (a + 100), np.ones((2, 400)) * [[0], [unit / 3]]
    x = np.column_stack([price, 1.1 * price, b, c / 70, b + c, *constants]).astype(dtype)
    steps = [*(getattr(dimpipe, name)() for name in before), PCA(whiten=True)]
    scores = dimpipe.Pipeline(steps).fit_transform(form(x))
    assert_allclose(np.sort(scores.std(axis=0, ddof=1)), [0, 0, 0, 0, 1, 1, 1], atol=1e-4)
    assert "4 with none, written as zeros" in steps[-1].findings()[0]


def test_a_model_stored_without_its_scale_transforms_as_it_did():
    x = np.random.default_rng(0).normal(size=(500, 3)) * [5e7, 2, 0.05]
    pca = PCA(whiten=True).fit(x)
    del pca.whitening_scale_
    assert_allclose(pca.transform(x).var(axis=0, ddof=1), [1, 0, 0])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("unit", [1e4, 1e9, 1e15])
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("repeats", [False, True])
def test_ica_finds_every_source(count, unit, dtype, repeats):
    random = np.random.default_rng(0)
    sources = random.laplace(size=(3000, 3))
    x = sources @ (np.eye(3) + random.random((3, 3))) * [1, unit, 1 / unit]
    x = (np.column_stack([x, 1.1 * x[:, 1]]) if repeats else x).astype(dtype)
    ica = ICA(count).fit(x)
    found = ica.transform(x)
    assert found.shape[1] == 3
    assert np.abs(np.corrcoef(sources.T, found.T)[:3, 3:]).max(axis=1).min() > 0.99
    spread = x.std(axis=0, dtype=float)
    assert_allclose(ica.inverse_transform(found) / spread, x / spread, atol=1e-4)
