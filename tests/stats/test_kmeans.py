import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans

from dimpipe.arrays.points import as_dense
from dimpipe.stats.kmeans import kmeans

X = np.maximum(np.random.default_rng(0).standard_normal((400, 5)), 0) + np.array([1e6, 0, 0, 0, 0])


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_it_ends_where_scikit_learn_does_from_the_same_start(kind):
    theirs = KMeans(7, init=X[:7], n_init=1, tol=0).fit(X)
    ours = kmeans(kind(X), np.arange(7))
    assert_array_equal(ours.labels, theirs.labels_)
    assert_allclose(as_dense(ours.centers), theirs.cluster_centers_, atol=1e-8)


def test_an_empty_cluster_keeps_its_centre():
    rows = np.repeat(X[:2], 3, axis=0)
    assert_allclose(kmeans(rows, np.array([0, 1, 3])).centers, rows[[0, 1, 3]])
