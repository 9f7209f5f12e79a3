import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.sparse.linalg import splu
from scipy.spatial.distance import cdist
from sklearn.datasets import make_swiss_roll

from dimpipe.manifold.connectivity import edge_matrix, join_pieces, repeats
from dimpipe.manifold.eigensolver.fill import factor_entries
from dimpipe.manifold.eigensolver.lanczos import lowest_vectors
from dimpipe.neighbors import approximate
from dimpipe.neighbors.approximate import quickest_index
from dimpipe.neighbors.exact import ExactIndex
from dimpipe.neighbors.search import build_index, kneighbors

RANDOM = np.random.default_rng(0)
TURN = np.linalg.qr(RANDOM.standard_normal((20, 3)))[0].T


@pytest.mark.parametrize(
    "x",
    [
        make_swiss_roll(9000, random_state=0)[0] @ TURN + 1e4,
        RANDOM.integers(0, 90, (9000, 2)) * 1.0,
    ],
    ids=["a surface", "ties and repeats"],
)
def test_the_tree_finds_what_measuring_every_row_does(x):
    index = ExactIndex.of(x)
    assert index.tree is not None
    # Some queries lie off the surface, where the tree can prove nothing.
    queries = np.vstack(
        [x[:200], x[:50] + 3 * np.random.default_rng(1).integers(-1, 2, x[:50].shape)]
    )
    own = np.r_[:200, [-1] * 50]
    distances = cdist(queries, x)
    distances[np.arange(200), own[:200]] = np.inf
    found = index.search(queries, 12, own)
    assert_array_equal(found.rows, np.argsort(distances, axis=1, kind="stable")[:, :12])
    assert_allclose(found.distances, np.sort(distances, axis=1)[:, :12])


def test_the_recall_that_is_reported_holds_for_other_rows(monkeypatch):
    monkeypatch.setattr(approximate, "_MOST_EXACT_ROWS", 1000)
    random = np.random.default_rng(0)
    x = np.sin(random.random((20_000, 6)) @ random.normal(0, 2, (6, 40)))
    index = quickest_index(x, 10)
    found, truth = (kneighbors(one, 10, x[:1000] + 0.01).rows for one in (index, index.exact))
    recall = np.mean([np.isin(left, right) for left, right in zip(found, truth, strict=True)])
    assert 0.97 < recall < 1
    assert index.recall == pytest.approx(recall, abs=0.01)


def test_rows_without_structure_are_searched_exactly(monkeypatch):
    monkeypatch.setattr(approximate, "_MOST_EXACT_ROWS", 1000)
    index = quickest_index(np.random.default_rng(0).standard_normal((5000, 60)), 10)
    assert isinstance(index, ExactIndex) and index.tree is None


def test_single_links_complete_the_minimum_spanning_tree():
    x = np.random.default_rng(0).random((300, 2))
    near = kneighbors(build_index(x), 1)
    edges = edge_matrix(near.rows, near.distances)
    edges = edges.maximum(edges.T)
    joining = join_pieces(x, edges, links=1)
    assert len(joining.piece_sizes) > 50
    assert (edges + joining.lengths).sum() / 2 == pytest.approx(
        minimum_spanning_tree(cdist(x, x)).sum()
    )


def test_closed_sets_that_share_a_row_leading_to_both_are_pieces():
    x = np.array([0, 1, 2, 10, 18.5, 19.5, 20.5])[:, None]
    joining = join_pieces(x, edge_matrix(kneighbors(build_index(x), 2).rows), links=1)
    assert joining.piece_sizes.tolist() == [4, 3]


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
