import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import make_swiss_roll

from dimpipe.neighbors import build_index, kneighbors, search
from dimpipe.neighbors.exact import DenseIndex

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
    index = build_index(x)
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
    monkeypatch.setattr(search, "_MAX_EXACT_ROWS", 1000)
    random = np.random.default_rng(0)
    x = np.sin(random.random((20_000, 6)) @ random.normal(0, 2, (6, 40)))
    index = build_index(x, approximate_for=10)
    found, truth = (kneighbors(one, 10, x[:1000] + 0.01).rows for one in (index, index.exact()))
    recall = np.mean([np.isin(left, right) for left, right in zip(found, truth, strict=True)])
    assert 0.97 < recall < 1
    assert index.recall == pytest.approx(recall, abs=0.01)


def test_rows_without_structure_are_searched_exactly(monkeypatch):
    monkeypatch.setattr(search, "_MAX_EXACT_ROWS", 1000)
    index = build_index(np.random.default_rng(0).standard_normal((5000, 60)), 10)
    assert isinstance(index, DenseIndex) and index.tree is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_undeclared_fill_value_leaves_the_search_quick_and_right(dtype, monkeypatch):
    monkeypatch.setattr(search, "_MAX_EXACT_ROWS", 1000)
    random = np.random.default_rng(0)
    x = (random.normal(size=(50, 20)).repeat(80, 0) + random.normal(0, 0.2, (4000, 20))).astype(
        dtype
    )
    x[-1] = 1e20
    index, expected = build_index(x, 10), np.argsort(cdist(x[::40], x))[:, :10]
    assert index.recall > 0.97
    assert_array_equal(index.exact().search(x[::40], 10).rows, expected)
