import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import Covariance
from dimpipe.base.inputs import as_dataset
from dimpipe.stats.moments import scatters_sparsely
from tests.oracles import centred, matrices, with_spectrum


@given(matrices(), st.integers(1, 60))
def test_covariance_does_not_depend_on_chunking(x, chunks):
    fitted = Covariance().fit(da.from_array(x, chunks=(chunks, -1)))
    assert_allclose(fitted.covariance_, np.cov(x, rowvar=False), atol=1e-10)


def test_one_pass_gives_both_matrices_despite_a_huge_mean_and_sorted_rows(small_blocks):
    x = np.sort(with_spectrum(500, 6), axis=0) + 1e9
    with dimpipe.settings() as session:
        fitted = Covariance().fit(x)
    assert len(session.passes) == 1
    assert_allclose(fitted.covariance_, np.cov(centred(x), rowvar=False), rtol=1e-12)
    assert_allclose(fitted.correlation_, np.corrcoef(centred(x), rowvar=False), rtol=1e-12)
    assert_array_equal(fitted.transform(x), x)


@pytest.mark.parametrize("mean", [0, 3, 1e9])
def test_thinly_filled_rows_give_the_covariance_of_their_dense_form(mean, small_blocks):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 90)) * (random.random((300, 90)) < 0.03)
    x[:, 7] = mean + random.normal(size=300)
    order = random.permutation(90)
    data = as_dataset(scipy.sparse.csr_array(x)).select_columns(order)
    assert scatters_sparsely(data)
    expected = np.cov(centred(x[:, order]), rowvar=False)
    assert_allclose(Covariance().fit(data).covariance_, expected, rtol=1e-9, atol=1e-14)


def test_a_constant_column_correlates_with_nothing():
    x = np.column_stack([with_spectrum(50, 2), np.full(50, 0.1)])
    with pytest.warns(UserWarning, match="1 constant column"):
        assert_array_equal(Covariance().fit(x).correlation_[2], [0, 0, 1])
