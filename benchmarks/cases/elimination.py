"""`rfe` and `boruta`. Both sides fit the same estimator on all the rows, and rank by its gain."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.cases.selection import SMALL_NUMBERS, selection_case, selector_peer
from benchmarks.contestants import JOBS, Dimpipe, Peer, named, sklearn
from benchmarks.inputs import load_arrays
from benchmarks.synthetic import RELEVANT

# Few trees and trials, so that the peers finish in a minute or two.
TREES, TRIALS, FOLDS = 20, 30, 3
ROWS, COLUMNS, PLANTED = 200_000, 100, 10


def _rows(count: int, seed: int):
    """Every tenth column matters, each less than the one before; two also interact."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, COLUMNS), np.float32)
    planted = x[:, :: COLUMNS // PLANTED]
    risk = planted @ np.linspace(1, 0.4, PLANTED) + planted[:, 0] * planted[:, 1]
    return x, (risk + random.logistic(size=count) > 0).astype(int)


def _write(folder: Path, scale: float) -> None:
    x, y = _rows(max(round(ROWS * scale), 1000), 0)
    np.savez(folder / "data.npz", x=x, y=y)


def _lightgbm(threads: int = JOBS):
    options = {"importance_type": "gain", "n_jobs": threads, "random_state": 0, "verbose": -1}
    return named("lightgbm.LGBMClassifier")(n_estimators=TREES, learning_rate=0.3, **options)


def _test_auc(outcome: Outcome, folder: Path) -> float:
    (x, y), (test, truth), kept = load_arrays(folder), _rows(50_000, 1), outcome.answer.support_
    chances = _lightgbm().fit(x[:, kept], y).predict_proba(test[:, kept])[:, 1]
    return named("sklearn.metrics.roc_auc_score")(truth, chances)


def _ours(method):
    return named("dimpipe.EmbeddedSelector")(_lightgbm(), cv=FOLDS, method=method)


def _borutapy():
    return named("boruta.BorutaPy")(_lightgbm(), TREES, max_iter=TRIALS, random_state=0)


def _rfecv():
    """Ten columns a round is the longest step that can stop at the planted ones."""
    kind = named("sklearn.feature_selection.RFECV")
    return kind(_lightgbm(1), step=PLANTED, cv=FOLDS, scoring="neg_log_loss", n_jobs=JOBS)


def _with_lightgbm(name: str, method, peer: Peer) -> Case:
    return Case(
        name,
        f"`{name}` with LightGBM",
        Input("elimination", f"{ROWS:,} x {COLUMNS} float32, {PLANTED} that matter", _write),
        Measure("Test AUC", _test_auc),
        [Dimpipe("dimpipe", partial(_ours, method), settings={"threads": JOBS}), peer],
    )


def _by_support(kind, x, y, learner, **options):
    return np.flatnonzero(kind(learner, **options).fit(x, y).support_)


def _with_forest(method: str, count, path: str, **options) -> Case:
    learner = {"estimator": {"class": "sklearn.ensemble.RandomForestRegressor"}}
    forest = sklearn("ensemble.RandomForestRegressor", n_jobs=JOBS)
    peer = selector_peer(_by_support, path, learner=forest, **options)
    parameters = {"method": method, "learner": learner, "n_features": count}
    return selection_case("embedded", [method, "forest"], SMALL_NUMBERS, peer, parameters)


CASES = [
    _with_lightgbm("boruta", {"boruta": {"max_iter": TRIALS}}, Peer("BorutaPy", _borutapy)),
    _with_lightgbm("rfe", "rfe", Peer("`RFECV`", _rfecv)),
    _with_forest(
        "rfe", RELEVANT, "sklearn.feature_selection.RFE", n_features_to_select=RELEVANT, step=4
    ),
    _with_forest("boruta", "auto", "boruta.BorutaPy", n_estimators=100),
]
