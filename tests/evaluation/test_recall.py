"""`neighbor_recall`, against scikit-learn's neighbours."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

import dimpipe
from dimpipe.errors import JobError
from dimpipe.evaluation.fidelity import TrueNeighbors

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(700, 12)) * np.geomspace(3, 0.1, 12) + 1) * RANDOM.gamma(2, size=(700, 1))


def recall(rows, reduced, metric):
    search = NearestNeighbors(n_neighbors=10, metric=metric)
    before, after = (search.fit(one).kneighbors(return_distance=False) for one in (rows, reduced))
    return np.mean([len({*one} & {*other}) for one, other in zip(before, after, strict=True)]) / 10


def evaluated(folder, steps, evaluate, **sections):
    np.save(folder / "train.npy", X[:400])
    np.save(folder / "test.npy", X[400:])
    job = {"input": folder / "train.npy", "steps": steps, "output": folder / "out", **sections}
    job["evaluate"] = {"test": str(folder / "test.npy"), **evaluate}
    return dimpipe.run(job).manifest["evaluation"]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_a_sweep_with_no_target_scores_the_recall_of_each_setting(tmp_path, metric):
    sweep = {"pca.n_components": [3, 6, 12], "pca.whiten": [False, True]}
    found = evaluated(tmp_path, ["pca"], {"metric": metric}, sweep=sweep)
    assert found["scoring"] == "neighbor_recall"
    for row in found["rows"]:
        pca = PCA(row["pca.n_components"], whiten=row["pca.whiten"]).fit(X[:400])
        assert_allclose(row["score"], recall(X[400:], pca.transform(X[400:]), metric))
        assert_allclose(row["baseline"], 10 / 299)
    assert [row["pca.whiten"] for row in found["rows"] if row["chosen"]] == [False]


@pytest.mark.parametrize("cosine", [False, True])
def test_ties_cost_a_rotation_nothing_and_noise_scores_the_baseline(cosine):
    random = np.random.default_rng(0)
    rows = random.poisson(0.3, (600, 6)).astype(float)  # many copies, and rows of zeros
    neighbors, turn = TrueNeighbors(rows, cosine=cosine), np.linalg.qr(random.random((6, 6)))[0]
    assert (neighbors.recall_of_rows(rows @ turn) == 1).all()
    noise = neighbors.recall_of_rows(random.normal(size=(600, 3)))
    assert noise.mean() == pytest.approx(neighbors.chance_of_rows().mean(), abs=0.02)


@pytest.mark.parametrize("other", [{"learner": "knn"}, {"scoring": "trustworthiness"}])
def test_a_metric_that_would_be_ignored_is_refused(tmp_path, other):
    with pytest.raises(JobError, match='"metric" is only for'):
        evaluated(tmp_path, ["pca"], {"metric": "cosine", **other})
