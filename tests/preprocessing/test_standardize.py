import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from dimpipe import Standardize
from dimpipe.errors import DataError, JobError
from tests.oracles import centred, matrices, with_spectrum


@given(matrices())
def test_columns_get_unit_sample_variance_and_come_back(x):
    fitted = Standardize().fit(x)
    spread = x.std(axis=0, ddof=1)
    assert_allclose(fitted.transform(x), centred(x) / np.where(spread, spread, 1), atol=1e-10)
    assert_allclose(fitted.inverse_transform(fitted.transform(x)), x, atol=1e-10)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_columns_become_zeros(form, dtype):
    x = np.tile(np.array([0.1, 0, 1e9 / 3], dtype), (3000, 1))
    assert_array_equal(Standardize().fit_transform(form(x)), 0)


def test_float32_with_a_huge_mean_is_centred_exactly():
    x = (with_spectrum(300, 4) + 1e6).astype(np.float32)
    expected = centred(x) / centred(x).std(axis=0, ddof=1)
    assert_allclose(Standardize().fit_transform(x), expected, atol=1e-5)


def test_scaling_alone_keeps_sparse_data_sparse():
    x = scipy.sparse.random_array((50, 6), density=0.3, rng=0, format="csr")
    scaled = Standardize(with_mean=False).fit_transform(x)
    assert scaled.nnz == x.nnz
    assert_allclose(scaled.toarray(), x.toarray() / x.toarray().std(axis=0, ddof=1))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_binomial_scaling_divides_by_the_spread_that_the_frequency_implies(form):
    x = np.random.default_rng(0).binomial(2, [0.02, 0.3, 0.9, 0, 1], (200, 5)).astype(np.int8)
    p = x.mean(axis=0)[:3] / 2
    expected = np.pad((x[:, :3] - 2 * p) / np.sqrt(2 * p * (1 - p)), [(0, 0), (0, 2)])
    assert_allclose(Standardize(scale="binomial").fit_transform(form(x)), expected, atol=1e-12)
    in_parts = Standardize(scale="binomial").partial_fit(form(x[:50])).partial_fit(form(x[50:]))
    assert_allclose(in_parts.transform(form(x)), expected, atol=1e-12)


@pytest.mark.parametrize("column", [[0, 1, 2, -9], [3, 3, 3, 3], [-1, 1, -1, 1], [0, 0, 0, 5]])
def test_binomial_scaling_refuses_what_cannot_be_allele_counts(column):
    with pytest.raises(DataError, match=r"column 1: .* outside 0 to 2"):
        Standardize(scale="binomial").fit(np.column_stack([[0, 2, 0, 2], column]))
    with pytest.raises(JobError, match="does nothing"):
        Standardize(with_std=False, scale="binomial").checked()
