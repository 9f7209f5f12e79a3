"""Rotated PCA, against the textbook iteration on dense loadings."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimpipe

ROTATIONS = ["varimax", "promax"]


def patterns(rows=300, columns=12):
    random = np.random.default_rng(0)
    mixing = np.kron(np.diag([3, 2, 1.5]), np.ones(columns // 3)) + random.random((3, columns))
    return random.normal(size=(rows, 3)) @ mixing + random.normal(5, 0.5, (rows, columns))


def rotated_loadings(x, count, rotation):
    values, vectors = np.linalg.eigh(np.cov(x.T))
    loadings = (vectors * np.sqrt(np.abs(values)))[:, ::-1][:, :count]
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    unit = turned = loadings / lengths
    for _ in range(2000):
        left, _, right = np.linalg.svd(unit.T @ (turned**3 - turned * np.mean(turned**2, axis=0)))
        turned = unit @ left @ right
    if rotation == "promax":
        oblique = np.linalg.lstsq(turned, turned * np.abs(turned) ** 3)[0]
        turned = turned @ oblique * np.sqrt(np.diag(np.linalg.inv(oblique.T @ oblique)))
    turned = (turned * lengths).T
    turned = turned[np.argsort(-np.sum(turned**2, axis=1))]
    return turned * np.sign(turned[np.arange(count), np.abs(turned).argmax(axis=1)])[:, None]


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize(("shape", "solver"), [((300, 12), "covariance"), ((30, 60), "gram")])
@pytest.mark.parametrize("whiten", [False, True])
def test_a_rotation_turns_the_scores_and_keeps_the_reconstruction(rotation, shape, solver, whiten):
    x = patterns(*shape)
    pca, plain = dimpipe.PCA(3, whiten, solver, rotation=rotation), dimpipe.PCA(3).fit(x)
    scores = pca.fit_transform(x)
    loadings = pca.components_ * np.sqrt(pca.explained_variance_)[:, None]
    assert_allclose(loadings, rotated_loadings(x, 3, rotation), atol=1e-6)
    assert_allclose(np.linalg.norm(pca.components_, axis=1), 1)
    assert_allclose(scores, pca.transform(x), atol=1e-9)
    assert_allclose(scores.var(axis=0, ddof=1), 1 if whiten else pca.explained_variance_)
    assert np.allclose(np.corrcoef(scores.T), np.eye(3)) == (rotation == "varimax")
    assert_allclose(pca.inverse_transform(scores), plain.inverse_transform(plain.transform(x)))
    assert_allclose(pca.reconstruction_error(x), plain.reconstruction_error(x))
    assert pca.quality() == plain.quality()


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_constant_columns_and_empty_components_take_no_part(rotation):
    x = patterns()[:, ::3]
    padded = np.insert(x, [1, 3], [0.1, 7], axis=1)
    found, expected = (dimpipe.PCA(rotation=rotation).fit_transform(one) for one in (padded, x))
    assert_allclose(found, np.pad(expected, [(0, 0), (0, 2)]), atol=1e-6)


def test_a_sweep_rotates_each_size_anew(tmp_path):
    np.save(tmp_path / "x.npy", patterns())
    job = {"input": str(tmp_path / "x.npy"), "sweep": {"pca.n_components": [1, 2, 3]}}
    errors = []
    for rotation in ("none", "varimax"):
        steps = {"steps": [{"pca": {"rotation": rotation}}], "output": str(tmp_path / rotation)}
        dimpipe.run(job | steps | {"evaluate": {"scoring": "neg_reconstruction_error", "cv": 2}})
        table = np.genfromtxt(tmp_path / rotation / "evaluation.csv", delimiter=",", names=True)
        errors.append(table["score"])
    assert np.isfinite(errors).all()
    assert_allclose(*errors)


def test_varimax_modes_of_sea_temperatures(reference_data):
    pipeline = dimpipe.Pipeline([dimpipe.Weight(), dimpipe.PCA(5, rotation="varimax")])
    pca = pipeline.fit(dimpipe.read(reference_data / "sst_ndjfm_anom.nc"))[-1]
    assert_allclose(pca.explained_variance_ratio_, [0.463, 0.124, 0.081, 0.081, 0.046], atol=5e-4)
