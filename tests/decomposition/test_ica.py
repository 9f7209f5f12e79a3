import dask.array as da
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.decomposition import FastICA

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.decomposition.ica import picard, starts


def mixed(count=10_000, seed=0):
    """Four sub-Gaussian and four super-Gaussian sources, and the matrix that mixed them."""
    random = np.random.default_rng(seed)
    sources = np.hstack([random.uniform(-1, 1, (count, 4)), random.laplace(size=(count, 4))])
    mixing = random.standard_normal((8, 8))
    return sources / sources.std(axis=0) @ mixing.T + 3, mixing


def amari_distance(product):
    sizes, count = np.abs(product), len(product)
    excess = sum((sizes.sum(axis) / sizes.max(axis) - 1).sum() for axis in (0, 1))
    return excess / (2 * count * (count - 1))


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube"])
@pytest.mark.parametrize(("seed", "dtype"), [(0, "f8"), (1, "f8"), (2, "f4")])
def test_sub_and_super_gaussian_sources_are_unmixed(fun, seed, dtype):
    x, mixing = mixed(seed=seed)
    ica = dimpipe.ICA(fun=fun).fit(x.astype(dtype))
    assert ica.converged_ and amari_distance(ica.components_ @ mixing) < 0.02


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube"])
def test_the_answer_is_that_of_fastica_on_heavy_tailed_sources(fun):
    random = np.random.default_rng(0)
    x = random.laplace(size=(5000, 4)) @ random.standard_normal((4, 4))
    peer = FastICA(fun=fun, tol=1e-12, random_state=0).fit(x)
    assert amari_distance(dimpipe.ICA(fun=fun).fit(x).components_ @ peer.mixing_) < 1e-3


@pytest.mark.parametrize("shape", [(100, 3), (20_001, 32), (1000, 60)])
def test_stacked_sums_count_every_row_once(shape):
    random = np.random.default_rng(0)
    white = random.laplace(size=shape).astype("f4")
    rotation = np.linalg.qr(random.standard_normal((shape[1], shape[1])))[0]
    point, y = picard._measure(as_dataset(white), "logcosh", rotation, ""), white @ rotation.T
    assert_allclose(point.contrasts, np.log(np.cosh(y)).mean(axis=0), rtol=1e-6)
    assert_allclose(point.second_derivatives, (np.cosh(y) ** -2).mean(axis=0), rtol=1e-6)
    assert_allclose(point.products, np.tanh(y).T @ y / len(y), atol=1e-6)


def test_outliers_do_not_keep_the_cube_from_converging():
    random = np.random.default_rng(0)
    x = random.standard_cauchy((20_000, 8)) @ random.random((8, 8))
    assert dimpipe.ICA(fun="cube").fit(x.astype("f4")).converged_


def test_sources_are_white_and_mix_back_into_the_rows():
    x, ica = mixed()[0], dimpipe.ICA()
    sources = ica.fit_transform(x)
    assert_allclose(np.cov(sources.T), np.eye(8), atol=1e-9)
    assert_allclose(ica.components_ @ ica.mixing_, np.eye(8), atol=1e-9)
    assert_allclose(ica.inverse_transform(sources), x, atol=1e-9)
    assert_allclose(ica.kurtosis_, scipy.stats.kurtosis(sources))


@given(st.integers(1, 999), st.integers(300, 2000), st.integers(1, 3))
def test_order_and_signs_do_not_depend_on_the_start_or_the_chunks(seed, height, threads):
    x = mixed(2000)[0]
    with dimpipe.settings(threads=threads):
        ica = dimpipe.ICA(random_state=seed).fit(da.from_array(x, (height, 8)))
    assert_allclose(ica.mixing_, dimpipe.ICA().fit(x).mixing_, atol=2e-3)
    assert (np.diff(ica.explained_variance_ratio_) < 0).all()


def test_more_starts_find_less_gaussian_sources():
    digits = dimpipe.read("example:digits").to_numpy()
    gaussian = scipy.stats.norm.expect(lambda y: np.logaddexp(y, -y))

    def distance(starts, seed):
        sources = dimpipe.ICA(16, n_init=starts, random_state=seed).fit_transform(digits)
        return np.abs(np.logaddexp(sources, -sources).mean(axis=0) - gaussian).sum()

    gains = [distance(4, seed) - distance(1, seed) for seed in range(4)]
    assert np.mean(gains) > 0.01


def test_starting_on_a_sample_ends_at_the_same_answer_in_fewer_passes(monkeypatch):
    x = mixed()[0]
    with dimpipe.settings() as direct:
        expected = dimpipe.ICA().fit(x).mixing_
    monkeypatch.setattr(starts, "_FEWEST_ROWS", 2000)
    with dimpipe.settings() as sampled:
        assert_allclose(dimpipe.ICA().fit(x).mixing_, expected, atol=2e-3)
    assert sampled.passes.count("unmixing") < direct.passes.count("unmixing") / 3


def test_starts_tried_in_float32_end_at_the_float64_answer(monkeypatch):
    x = mixed()[0]
    expected = dimpipe.ICA(tol=1e-10).fit(x).mixing_
    monkeypatch.setattr(starts, "_FLOAT32_VALUES", 0)
    assert_allclose(dimpipe.ICA(tol=1e-10).fit(x).mixing_, expected, atol=1e-7)


def test_starts_stop_once_most_agree():
    passes = []
    for n_init in (2, 3, 4):
        with dimpipe.settings() as session:
            dimpipe.ICA(n_init=n_init).fit(mixed()[0])
        passes.append(len(session.passes))
    assert passes[0] == passes[1] < passes[2]


def test_spilled_rows_give_the_same_answer_and_are_removed(monkeypatch, tmp_path):
    x = mixed(2000)[0]
    kept = dimpipe.ICA().fit(x)
    monkeypatch.setattr("dimpipe.engine.persist.persist_room", lambda data: 0)
    with dimpipe.settings(scratch=tmp_path):
        assert_allclose(dimpipe.ICA().fit(x).components_, kept.components_, atol=1e-8)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_direction_of_mere_rounding_is_not_a_source(dtype):
    x = mixed(2000)[0]
    referenced = (x - x.mean(axis=1, keepdims=True) + 100).astype(dtype)
    assert dimpipe.ICA().fit(referenced).n_components_ == 7
    with pytest.raises(dimpipe.DimpipeError, match=r"only 7 directions\. Lower n_components to 7"):
        dimpipe.ICA(8).fit(referenced)


def test_constant_data_is_refused():
    with pytest.raises(dimpipe.DimpipeError, match="every column is constant"):
        dimpipe.ICA().fit(np.ones((20, 3)))


def test_gaussian_sources_are_reported():
    with pytest.warns(UserWarning, match="3 sources have a kurtosis that 2,000 rows cannot tell"):
        dimpipe.ICA().fit(np.random.default_rng(0).standard_normal((2000, 3)))


def test_reaching_the_limit_is_reported_with_the_gradient():
    with pytest.warns(UserWarning, match=r"after 4 iterations .* gradient is \d.*Raise max_iter"):
        dimpipe.ICA(max_iter=4).fit(mixed()[0])
