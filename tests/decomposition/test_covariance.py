import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import Covariance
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


def test_a_constant_column_correlates_with_nothing():
    x = np.column_stack([with_spectrum(50, 2), np.full(50, 0.1)])
    with pytest.warns(UserWarning, match="1 constant column"):
        assert_array_equal(Covariance().fit(x).correlation_[2], [0, 0, 1])
