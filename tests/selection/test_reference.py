"""Selection on real data whose relevant columns are known, or whose labels mean nothing."""

import numpy as np
import pytest

import dimpipe

RELEVANT = [28, 48, 64, 105, 128, 153, 241, 281, 318, 336, 338, 378, 433, 442, 451, 453, 455, 472]
RELEVANT += [475, 493]


def run(source, tmp_path, *steps, **sections):
    job = {"input": {"path": str(source), "target": "Y"}, "steps": list(steps), **sections}
    return dimpipe.run(job | {"output": str(tmp_path / "out")}, overwrite=True)


def score(result):
    return result.manifest["evaluation"]["rows"][0]["score"]


@pytest.mark.parametrize(
    ("step", "least"),
    [
        ({"select_filter": {"criterion": {"relief": {"n_neighbors": 10}}, "n_features": 20}}, 19),
        ({"select_embedded": {"learner": "kernel_ridge", "n_features": 20}}, 17),
    ],
    ids=["relief", "kernel gates"],
)
def test_the_top_twenty_of_madelon_are_relevant(reference_data, tmp_path, step, least):
    result = run(reference_data / "madelon.mat", tmp_path, "standardize", step)
    assert dimpipe.load(result)[-1].support_[RELEVANT].sum() >= least


def test_five_columns_of_madelon_by_forward_knn_reach_85_percent(reference_data, tmp_path):
    steps = "standardize", {"select_wrapper": {"learner": "knn", "n_features": 5}}
    result = run(reference_data / "madelon.mat", tmp_path, *steps, evaluate={"test": 0.2})
    assert score(result) >= 0.85


def test_shuffled_labels_evaluate_at_chance_though_the_search_claims_more(reference_data, tmp_path):
    colon = dimpipe.read(reference_data / "colon.mat", target="Y")
    wrapper = {"learner": "knn", "n_features": 5, "scoring": "balanced_accuracy"}
    steps = {"select_filter": {"n_features": 50}}, {"select_wrapper": wrapper}
    honest, claimed = [], []
    for seed in range(10):
        labels = np.random.default_rng(seed).permutation(colon.target)
        np.savez(tmp_path / "shuffled.npz", X=colon.to_numpy(), Y=labels)
        result = run(tmp_path / "shuffled.npz", tmp_path, *steps, seed=seed, evaluate={"cv": 5})
        honest.append(score(result))
        claimed.append(result.manifest["steps"][-1]["search_score"])
    assert 0.41 <= np.mean(honest) <= 0.59 < 0.7 < np.mean(claimed)
