import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.sparse.linalg import splu
from scipy.spatial.distance import cdist

from dimpipe.manifold.connectivity import connect_graph, edge_matrix
from dimpipe.manifold.eigensolver import lowest_vectors
from dimpipe.manifold.eigensolver_loops import factor_entries
from dimpipe.manifold.graph import repeats
from dimpipe.neighbors import build_index, kneighbors


def test_single_links_complete_the_minimum_spanning_tree():
    x = np.random.default_rng(0).random((300, 2))
    near = kneighbors(build_index(x), 1)
    edges = edge_matrix(near.rows, near.distances)
    edges = edges.maximum(edges.T)
    bridges = connect_graph(x, edges, n_bridges=1)
    assert len(bridges.sizes) > 50
    assert (edges + bridges.lengths).sum() / 2 == pytest.approx(
        minimum_spanning_tree(cdist(x, x)).sum()
    )


def test_closed_sets_that_share_a_row_leading_to_both_are_pieces():
    x = np.array([0, 1, 2, 10, 18.5, 19.5, 20.5])[:, None]
    bridges = connect_graph(x, edge_matrix(kneighbors(build_index(x), 2).rows), n_bridges=1)
    assert bridges.sizes.tolist() == [4, 3]


def test_zeros_of_either_sign_and_stored_or_not_are_the_same_value():
    assert repeats(np.array([[0.0, 1], [2, 1], [-0.0, 1]])).tolist() == [0, 1, 0]
    stored = scipy.sparse.csr_array(([1.0, 1, 1, 0], [1, 0, 1, 0], [0, 1, 2, 4]))
    assert repeats(stored).tolist() == [0, 1, 0]


def test_iteration_finds_each_copy_of_a_repeated_eigenvalue():
    """The Laplacian of a cube in ten dimensions has the eigenvalue 2 ten times, and then 4."""
    corners = np.arange(1024)[:, None] ^ (1 << np.arange(10))
    laplacian = scipy.sparse.csr_array(10 * scipy.sparse.eye_array(1024) - edge_matrix(corners))
    vectors = lowest_vectors(laplacian.dot, np.full(1024, 1 / 32), 11, steps=100)
    assert_allclose(vectors.T @ laplacian @ vectors, np.diag([2] * 10 + [4]), atol=1e-9)


def test_the_size_of_a_factorization_is_foreseen():
    pattern = scipy.sparse.random_array((200, 200), density=0.01, rng=0)
    matrix = (pattern + pattern.T + 100 * scipy.sparse.eye_array(200)).tocsc()
    factors = splu(matrix, "NATURAL", 0, options={"SymmetricMode": True})
    assert factor_entries(matrix.indptr, matrix.indices) == factors.L.nnz + factors.U.nnz
