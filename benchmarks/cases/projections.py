"""The projections that use the target: `lda` and `pls`."""

from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Dimpipe, Peer, from_steps, sklearn, survey_case
from benchmarks.inputs import fashion_mnist, load_arrays, planted

LDA, PLS = "discriminant_analysis.LinearDiscriminantAnalysis", "cross_decomposition.PLSRegression"
TEN = {"pls": {"n_components": 10}}


def _write_images(folder: Path, scale: float) -> None:
    x, y = fashion_mnist(max(round(60_000 * scale), 2000))
    np.savez(folder / "data.npz", x=x, y=y)


def _indicators(y):
    return np.eye(y.max() + 1)[y]


def _load_indicators(folder: Path):
    x, y = load_arrays(folder)
    return x, _indicators(y)


def _explained(outcome: Outcome, folder: Path) -> float:
    """The share of the target's variance that least squares finds in the scores."""
    x, y = load_arrays(folder)
    y = _indicators(y) if y.dtype.kind in "iu" else y
    scores = outcome.answer.transform(x).astype(float)
    scores, y = scores - scores.mean(axis=0), y - y.mean(axis=0)
    fitted = scores @ np.linalg.lstsq(scores, y)[0]
    return np.vdot(fitted, fitted) / np.vdot(y, y)


IMAGES = Input("labelled-images", "60,000 rows of Fashion-MNIST", _write_images)
EXPLAINED = Measure("Target's variance", _explained)
# Without some shrinkage, a pixel that is constant in a sample of the rows makes this solver fail.
BY_EIGEN = Peer(
    "`LinearDiscriminantAnalysis`, `eigen`", sklearn(LDA, solver="eigen", shrinkage=1e-6)
)
BY_SVD = Peer("`LinearDiscriminantAnalysis`, `svd`", sklearn(LDA))


def _on_images(name: str, step, *peers: Peer) -> Case:
    ours = Dimpipe("dimpipe", from_steps(step), settings={"threads": JOBS})
    return Case(f"{name}-fashion", f"`{name}` on ten classes", IMAGES, EXPLAINED, [ours, *peers])


def _surveyed(name: str, step, data: Input, peer: Peer) -> Case:
    return survey_case(name, f"`{name[:3]}`", data, [step], peer, EXPLAINED)


CASES = [
    _on_images("lda", "lda", BY_EIGEN, BY_SVD),
    _on_images("pls", TEN, Peer("`PLSRegression`", sklearn(PLS, 10), load=_load_indicators)),
    _surveyed("lda-tall", "lda", planted(200_000, 200, "float64", 5), BY_EIGEN),
    _surveyed("lda-wide", "lda", planted(600, 12_000, "float64", 5), BY_SVD),
    _surveyed(
        "pls-tall", TEN, planted(200_000, 200, "float64"), Peer("`PLSRegression`", sklearn(PLS, 10))
    ),
    _surveyed(
        "pls-wide", TEN, planted(600, 12_000, "float64"), Peer("`PLSRegression`", sklearn(PLS, 10))
    ),
]
