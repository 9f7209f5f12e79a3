import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimpipe
from tests.oracles import centred


@pytest.fixture(scope="session")
def assert_right(long_job):
    """Holds a result of the long job against a dense SVD."""
    x = centred(dimpipe.read(long_job["input"]).to_numpy())
    x /= x.std(axis=0, ddof=1)
    variances = np.linalg.eigvalsh(x.T @ x)[:-9:-1] / (len(x) - 1)

    def check(result):
        pca = dimpipe.load(result)["pca"]
        assert_allclose(pca.explained_variance_, variances, rtol=1e-4)
        rows = dimpipe.read(f"{result}/data.zarr").to_numpy()
        assert_allclose(rows, x @ pca.components_.T, atol=1e-9)

    return check
