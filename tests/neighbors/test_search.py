import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from dimpipe.neighbors import build_index, exact, kneighbors, search


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for name, size in {"TILE_QUERIES": 16, "TILE_ROWS": 23}.items():
        monkeypatch.setattr(exact, name, size)
    monkeypatch.setattr(search, "_QUERIES_PER_TASK", 40)
    monkeypatch.setattr(search, "_PAIR_TILE", 13)


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 30))
def test_ties_go_to_the_lower_row_even_after_rounding(seed, width, count):
    whole = np.random.default_rng(seed).integers(0, 4, (90, width))
    distances = cdist(whole, whole) + np.diag(np.full(90, np.inf))
    expected = np.argsort(distances, axis=1, kind="stable")[:, :count]
    for rows in (whole, whole.astype("f4") - 1, scipy.sparse.csr_array(whole / 0.7)):
        assert_array_equal(kneighbors(build_index(rows), count).rows, expected)
    assert_array_equal(kneighbors(build_index((whole - 1.37) / 0.7), count).rows, expected)


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
def test_tight_clusters_far_apart_agree_with_direct_distances(scale):
    random = np.random.default_rng(0)
    rows = (random.standard_normal((200, 5)) + 1e7 * random.integers(0, 2, (200, 1))) * scale
    found, distances = (
        kneighbors(build_index(rows[:120]), 4, rows[120:]),
        cdist(rows[120:], rows[:120]),
    )
    assert_array_equal(found.rows, np.argsort(distances, axis=1)[:, :4])
    assert_allclose(found.distances, np.sort(distances, axis=1)[:, :4], rtol=1e-12)


@pytest.mark.parametrize("count", [1, 12, 699])
@pytest.mark.parametrize("gap", [0, 1e3, 1e7])
def test_pairs_measured_once_give_both_rows_their_neighbours(count, gap, monkeypatch):
    monkeypatch.setattr(search, "_PAIR_TILE", 300)
    random = np.random.default_rng(0)
    rows = random.standard_normal((700, 20)) + gap * random.integers(0, 2, (700, 1))
    found = kneighbors(build_index(rows), count)
    distances = cdist(rows, rows) + np.diag(np.full(700, np.inf))
    assert_allclose(found.distances, np.sort(distances, axis=1)[:, :count], rtol=1e-9)
    assert_allclose(found.distances, np.take_along_axis(distances, found.rows, 1), rtol=1e-12)
