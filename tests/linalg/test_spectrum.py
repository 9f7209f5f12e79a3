"""The promise of accuracy, on data made to break it."""

import re
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import dimpipe
from dimpipe import PCA, SVD, Pipeline, Standardize
from dimpipe.base.inputs import as_dataset
from dimpipe.data.dataset import Dataset
from dimpipe.linalg.spectrum import planning
from dimpipe.storage.source import Source
from dimpipe.storage.zarr.chunks import Chunks
from tests.oracles import assert_spectrum, centred, squared_singular_values, store, with_spectrum

TALL, WIDE = (900, 160), (130, 700)


@cache
def hard_matrices(shape):
    random = np.random.default_rng(0)
    slow, noise = with_spectrum(*shape), random.standard_normal(shape)
    return {
        "slow decay": slow,
        "noise": noise,
        "huge mean": slow / slow.std() + 1e6,
        "spread scales": noise * np.logspace(0, 6, shape[1]),
        "two huge columns": slow * np.where(np.arange(shape[1]) < 2, 1e6, 1),
        "steep decay": with_spectrum(*shape, lambda i: 10 ** (-i / 3)),
        "rank five": with_spectrum(*shape, lambda i: 1.0 * (i <= 5)),
        "rare ones": 1.0 * (random.random(shape) < 0.02),
        "sorted groups": slow + 100 * (np.arange(shape[0]) // 50)[:, None],
        "tiny": slow * 1e-25,
        "vast": slow * 1e25,
    }


@pytest.fixture
def float32_first(monkeypatch):
    """Small inputs then take the path of large ones."""
    monkeypatch.setattr(planning, "_FLOAT32_FLOPS", 0)


def exact(kind, x):
    return squared_singular_values(centred(x) if kind is PCA else x.astype(float))


every_hard_case = pytest.mark.parametrize("case", hard_matrices(TALL))
every_shape = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])


@every_hard_case
@every_shape
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_auto_meets_the_tolerance(case, shape, dtype, tolerance, float32_first):
    x = hard_matrices(shape)[case].astype(dtype)
    for kind in (PCA, SVD):
        for count in (20, None):
            fitted = kind(count).fit(x)
            assert_spectrum(fitted.singular_values_**2, exact(kind, x), tolerance)
            assert fitted.error_estimate_ <= 1e-4


@every_hard_case
@every_shape
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_krylov_meets_the_tolerance(case, shape, form, dtype, float32_first):
    x = hard_matrices(shape)[case].astype(dtype)
    for kind in (PCA, SVD):
        fitted = kind(16, solver="randomized").fit(form(x))
        assert_spectrum(fitted.singular_values_**2, exact(kind, x), 1e-4)
        assert fitted.error_estimate_ <= 1e-4


@every_shape
@pytest.mark.parametrize(("scale", "shift"), [(1e-60, 0), (1e60, 0), (1, 1e12)])
def test_krylov_takes_values_that_float32_cannot_hold(shape, scale, shift, float32_first):
    x = hard_matrices(shape)["slow decay"] * scale + shift
    pca = PCA(8, solver="randomized")
    assert_spectrum(pca.fit(x).singular_values_ ** 2, exact(PCA, x), 1e-4)
    Pipeline([Standardize(), pca]).fit(x)
    standardized = centred(x) / centred(x).std(axis=0, ddof=1)
    assert_spectrum(pca.singular_values_**2, exact(PCA, standardized), 1e-4)


@pytest.mark.parametrize("solver", ["auto", "gram", "randomized"])
def test_wide_sparse_rows_are_solved_on_their_short_side(solver):
    x = scipy.sparse.random_array((60, 40_000), density=0.01, rng=0, format="csr")
    pca = PCA(5, solver=solver)
    assert "by columns" in pca.plan(as_dataset(x)).method
    scores = pca.fit_transform(x)
    assert_spectrum(pca.singular_values_**2, exact(PCA, x.toarray()), 1e-4)
    np.testing.assert_allclose(scores, centred(x.toarray()) @ pca.components_.T, atol=1e-4)


@every_shape
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_a_huge_mean_does_not_make_the_variances_of_an_svd_negligible(shape, solver):
    x = hard_matrices(shape)["huge mean"]
    axes = np.linalg.svd(x, full_matrices=False)[2][:16]
    variances = (centred(x) @ axes.T).var(axis=0, ddof=1)
    assert_spectrum(SVD(16, solver=solver).fit(x).explained_variance_, variances, 1e-4)


@pytest.mark.parametrize("chunks", [(100, 800), (900, 100)])
def test_krylov_decodes_each_chunk_once_when_the_budget_allows(chunks, small_blocks, monkeypatch):
    x = with_spectrum(900, 800)  # large enough to be worth caching
    decoded, read = [], Chunks.read
    monkeypatch.setattr(Chunks, "read", lambda *call: decoded.append(call[1]) or read(*call))
    fitted = PCA(8, solver="randomized").fit(store({}, x, chunks))
    assert len(decoded) == len(set(decoded))
    assert_spectrum(fitted.singular_values_**2, exact(PCA, x), 1e-4)


@every_shape
@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_pixels_do_not_overflow(shape, solver, float32_first):
    x = np.clip(with_spectrum(*shape) * 300 + 200, 0, 255).astype(np.uint8)
    assert_spectrum(PCA(20, solver=solver).fit(x).singular_values_ ** 2, exact(PCA, x), 1e-4)


@pytest.mark.parametrize("power", [0, 0.1, 0.5, 1])
@pytest.mark.parametrize("count", [1, 10, 40])
def test_krylovs_estimate_covers_its_error_through_restarts(power, count, monkeypatch):
    monkeypatch.setattr(planning, "_MOST_BLOCKS", 3)
    x = with_spectrum(700, 600, lambda i: i**-power * (1 - i / 1000))
    fitted = PCA(count, solver="randomized").fit(x)
    error = np.abs(fitted.singular_values_**2 / exact(PCA, x)[:count] - 1).max()
    assert error <= fitted.error_estimate_ + 1e-13 <= 1e-4


def test_krylov_widens_its_block_to_reach_a_fraction():
    x = with_spectrum(1200, 1000)
    ratios = np.cumsum(exact(PCA, x)) / exact(PCA, x).sum()
    fitted = PCA(0.72, solver="randomized").fit(x)
    assert fitted.n_components_ == np.searchsorted(ratios, 0.72) + 1 > 100
    assert_spectrum(fitted.singular_values_**2, exact(PCA, x), 1e-4)


@pytest.mark.parametrize("solver", ["auto", "gram", "randomized", "tsqr"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_constant_data_has_no_variance_and_says_so(solver, form):
    with pytest.warns(UserWarning, match="every column is constant"):
        fitted = PCA(3, solver=solver).fit(form(np.full((300, 40), 0.1)))
    assert fitted.explained_variance_.max() < 1e-25


@pytest.mark.parametrize(
    ("case", "passes"),
    [("slow decay", 1), ("huge mean", 1), ("rare ones", 1), ("steep decay", 3)],
)
def test_only_ill_conditioned_data_costs_more_passes(case, passes, float32_first):
    with dimpipe.settings() as session:
        Pipeline([Standardize(), PCA(20)]).fit(hard_matrices(TALL)[case].astype(np.float32))
    assert len(session.passes) == passes


class Outline(Source):
    name, dtype = "outline", np.dtype(np.float32)

    def __init__(self, shape, chunk_shape, density=None):
        self.shape, self.chunk_shape, self.density = shape, chunk_shape, density

    def read(self, tile, workspace):
        raise AssertionError("a plan must not read")

    def tile_bytes(self, rows, columns):
        return round(2 * 4 * rows * columns * (self.density or 1))


@pytest.mark.parametrize(
    ("source", "method"),
    [
        (Outline((2_000_000, 512), (16_384, 512)), "covariance .* by rows"),
        (Outline((2000, 250_000), (2000, 4096)), "gram .* by columns"),
        (Outline((40_000, 12_000), (1000, 12_000)), "randomized .* by rows"),
        (Outline((40_000, 30_000), (40_000, 200)), "randomized .* by columns"),
        (Outline((300_000, 20_000), (1, 1), 0.02), "randomized .* by rows"),
    ],
)
def test_auto_chooses_by_shape_and_layout(source, method):
    with dimpipe.settings(memory="1GB", threads=2):
        plan = PCA(32).plan(Dataset(source))
    assert re.match(method, plan.method)
    assert plan.access.scratch == 0
