import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq, curve_fit
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_blobs
from sklearn.manifold import trustworthiness
from sklearn.preprocessing import normalize

import dimpipe
from dimpipe import LLE, UMAP, Isomap, LaplacianEigenmaps
from dimpipe.manifold.umap import layout
from dimpipe.neighbors import search
from dimpipe.result.model import load_model, save_model

pytestmark = pytest.mark.filterwarnings("ignore:the neighbours fall", "ignore:trustworthiness is")
DIGITS, CLASSES = load_digits(return_X_y=True)


def random(seed=0):
    return np.random.default_rng(seed)


def agreement(embedded, classes):
    """The share of the rows' five nearest others that are of their class."""
    return np.mean(classes[KDTree(embedded).query(embedded, 6)[1][:, 1:]] == classes[:, None])


def test_digits_are_drawn_apart_and_new_ones_join_their_class():
    step = UMAP().fit(DIGITS[::2])
    assert agreement(step.embedding_, CLASSES[::2]) > 0.95
    assert trustworthiness(DIGITS[::2], step.embedding_) > 0.98
    nearest = KDTree(step.embedding_).query(step.transform(DIGITS[1::2]))[1]
    assert np.mean(CLASSES[::2][nearest] == CLASSES[1::2]) > 0.95


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_the_graph_is_the_papers(metric):
    x = random().lognormal(size=(200, 5))
    distances, weights = cdist(x, x, metric), np.zeros((200, 200))
    for row, nearest in enumerate(np.argsort(distances)[:, 1:15]):
        gaps = distances[row, nearest] - distances[row, nearest[0]]
        sigma = brentq(lambda s, gaps=gaps: np.exp(-gaps / s).sum() - np.log2(15), 1e-9, 1e3)
        weights[row, nearest] = np.exp(-gaps / sigma)
    lengths, graph = UMAP(metric=metric).fit(x).neighbor_graph()
    assert_allclose(lengths.toarray(), distances * (weights > 0), atol=1e-12)
    assert_allclose(graph.toarray(), weights + weights.T - weights * weights.T, atol=1e-4)


@pytest.mark.parametrize("min_dist", [0, 0.1, 0.5, 1])
def test_the_curve_is_the_nearest_by_least_squares(min_dist):
    x = np.linspace(0, 3, 300)
    wanted = np.where(x < min_dist, 1, np.exp(min_dist - x))
    expected = curve_fit(lambda x, a, b: 1 / (1 + a * x ** (2 * b)), x, wanted)[0]
    found = layout.similarity_for(min_dist)
    assert_allclose([found.a, found.b], expected, rtol=1e-3)


def test_a_larger_min_dist_leaves_more_room():
    tight, loose = (UMAP(min_dist=gap).fit_transform(DIGITS[:300]) for gap in (0, 0.8))
    gaps = [np.median(KDTree(one).query(one, 2)[0][:, 1]) for one in (tight, loose)]
    assert gaps[1] > 3 * gaps[0]


def test_a_seed_gives_one_picture_whatever_the_threads_and_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "_TILES_PER_THREAD", 1)
    monkeypatch.setattr(search, "_MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr(search, "_MAX_SCANNED_SHARE", 1)
    with dimpipe.settings(threads=1):
        step = UMAP(max_rows=1200).fit(DIGITS)
        expected = step.transform(DIGITS)
    assert step.recall_ > 0.97 and step.neighbor_graph() is None
    with dimpipe.settings(threads=3):
        assert_array_equal(UMAP(max_rows=1200).fit_transform(da.from_array(DIGITS, 97)), expected)
    save_model(dimpipe.Pipeline([step]), tmp_path / "model.zarr")
    assert_array_equal(load_model(tmp_path / "model.zarr").transform(DIGITS[::-7]), expected[::-7])


def test_another_seed_gives_another_picture():
    assert not np.allclose(*(UMAP(random_state=s).fit_transform(DIGITS[:50]) for s in (1, 2)))


def test_repeats_change_nothing_and_are_linked_to_their_original():
    x = DIGITS[:300]
    again = np.r_[:300, [7] * 500, :100]
    step = UMAP().fit(x[again])
    assert_array_equal(step.embedding_, UMAP().fit_transform(x)[again])
    assert_array_equal(step.neighbors_[300:, 0], again[300:])
    assert_allclose(step.distances_, np.linalg.norm(x[again, None] - x[step.neighbors_], axis=2))


def test_pieces_are_neither_mixed_nor_shrunk_to_points():
    x, classes = make_blobs([600, *[20] * 60], 30, center_box=(-30, 30), random_state=0)
    with pytest.warns(UserWarning, match="fall into 61 pieces"):
        embedded = UMAP().fit_transform(x)
    assert agreement(embedded, classes) > 0.99
    assert min(embedded[classes == one].std(axis=0).min() for one in range(61)) > 0.005


@pytest.mark.parametrize(
    "x",
    [
        random().standard_cauchy((600, 6)),
        random().lognormal(0, 3, (600, 6)),
        np.vstack([random().normal(size=(600, 4)), np.full((1, 4), 1e12)]),
        np.repeat(random().normal(size=(200, 4)), 5, 0) + random(1).normal(0, 1e-3, (1000, 4)),
        random().normal(size=(20, 4)),
        np.eye(20),
    ],
    ids=["cauchy", "lognormal", "outlier", "clumps", "20 rows", "all equally far"],
)
def test_awkward_rows_neither_collapse_nor_get_lost(x):
    step = UMAP()
    embedded = step.fit_transform(x)
    assert embedded.shape == (len(x), 2) and np.isfinite(embedded).all()
    spans = np.ptp(np.quantile(embedded, [0.05, 0.95], axis=0), axis=0)
    assert (spans > 2 * embedded.std(axis=0)).all() and (spans > 1).all()
    assert (np.diff(step.neighbor_graph()[0].indptr) == 14).all()
    if x.shape[1] < 20:
        assert trustworthiness(x, embedded) > 0.8


@pytest.mark.parametrize("method", [UMAP, Isomap, LLE, LaplacianEigenmaps])
def test_cosine_sees_only_directions(method):
    x, lengths = random().random((400, 3)), random(1).lognormal(0, 3, (400, 1))
    found = method(metric="cosine", max_rows=300).fit_transform(x * lengths)
    assert_allclose(found, method(metric="cosine", max_rows=300).fit_transform(x), atol=1e-6)
    if method is not UMAP:
        assert_allclose(found, method(max_rows=300).fit_transform(normalize(x)), atol=1e-6)


def test_a_row_of_zeros_is_nobodys_neighbour_by_cosine():
    x = scipy.sparse.random_array((200, 2000), density=0.02, rng=random()).toarray()
    x[5] = 0
    sparse, dense = (UMAP(metric="cosine").fit(one) for one in (scipy.sparse.csr_array(x), x))
    assert 5 not in sparse.neighbors_
    assert_allclose(sparse.embedding_, dense.embedding_, atol=1e-8)


def exported(command, folder, **parameters):
    anndata = pytest.importorskip("anndata")
    np.save(folder / "x.npy", DIGITS[:500])
    steps = [{"pca": {"n_components": 20}}, {"umap": parameters}]
    output = {"path": str(folder / "out"), "rows": ["pca", "umap"]}
    result = dimpipe.run({"input": str(folder / "x.npy"), "steps": steps, "output": output})
    command("export", result.path, folder / "x.h5ad")
    return anndata.read_h5ad(folder / "x.h5ad")


def test_scanpy_finds_its_own_graph_in_an_exported_file(command, tmp_path):
    scanpy = pytest.importorskip("scanpy")
    cells = exported(command, tmp_path)
    distances = cdist(cells.obsm["X_pca"], cells.obsm["X_pca"])
    nearest = np.argsort(np.argsort(distances)) < 15
    assert_allclose(cells.obsp["distances"].toarray(), distances * nearest, atol=1e-9)
    graph = scanpy.Neighbors(cells)
    assert graph.n_neighbors == 15 and cells.obsm["X_umap"].shape == (500, 2)
    assert (graph.connectivities != graph.connectivities.T).nnz == 0
    assert np.mean(np.equal(*(CLASSES[end] for end in graph.connectivities.nonzero()))) > 0.85


def test_the_graph_of_a_sample_is_not_exported(command, tmp_path):
    cells = exported(command, tmp_path, max_rows=100)
    assert not cells.obsp and "neighbors" not in cells.uns and len(cells.obsm["X_umap"]) == 500
