"""Kernel PCA."""

from functools import partial

from workflows.survey.inputs import curved, dense_input, generated, word_counts
from workflows.survey.linear import VARIANCE
from workflows.survey.peers import sklearn_peer
from workflows.survey.trial import Input, Peer, Trial

COMPONENTS = 10

FEW = dense_input("few-curved", 1900, 40, "float64", make=curved)
CURVED = dense_input("curved", 30_000, 60, "float64", make=curved)
THIN = dense_input("thin", 150_000, 8, "float32", (100, 8), "chunks of 100 rows", make=curved)
PIXELS = dense_input("pixels", 12_000, 2500, "uint8")
DOCUMENTS = generated(
    "documents", "40,000 x 30,000 CSR counts", 40_000, lambda rows: word_counts(rows, 30_000)[0]
)


def _nystroem(landmarks: int, kernel: dict):
    from sklearn.decomposition import PCA
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    features = Nystroem(n_components=landmarks, random_state=0, **kernel)
    return make_pipeline(features, PCA(COMPONENTS, copy=False, random_state=0))


def _trial(
    data: Input, count: int, landmarks: str = "kmeans", commands: bool = False, **kernel
) -> Trial:
    peer = Peer("`Nystroem`, `PCA`", partial(_nystroem, count, kernel), rows_from_fit=True)
    placed = {"n_components": COMPONENTS, "n_landmarks": count, "landmarks": landmarks}
    name = f"kernel_pca-{kernel['kernel']}-{data.name}"
    title = f"`kernel_pca`, {kernel['kernel']}, {count:,} {landmarks}"
    steps, from_file = [{"kernel_pca": placed | kernel}], data is THIN
    return Trial(name, title, data, steps, peer, VARIANCE, from_file, commands)


EXACT = {"n_components": COMPONENTS, "kernel": "rbf", "gamma": 0.05}

TRIALS = [
    Trial(
        "kernel_pca-exact",
        "`kernel_pca`, rbf, exact",
        FEW,
        [{"kernel_pca": EXACT}],
        sklearn_peer("decomposition.KernelPCA", True, eigen_solver="arpack", **EXACT),
        VARIANCE,
        commands=False,
    ),
    _trial(CURVED, 1500, commands=True, kernel="rbf", gamma=0.04),
    _trial(THIN, 600, "uniform", kernel="rbf", gamma=0.3),
    _trial(PIXELS, 1200, "uniform", kernel="rbf", gamma=1e-6),
    _trial(DOCUMENTS, 1000, commands=True, kernel="rbf", gamma=0.005),
    _trial(CURVED, 1000, kernel="poly", gamma=0.03, degree=3, coef0=1),
    _trial(CURVED, 1000, kernel="sigmoid", gamma=0.01, coef0=0),
    _trial(CURVED, 1000, kernel="laplacian", gamma=0.03),
    _trial(DOCUMENTS, 600, "uniform", kernel="laplacian", gamma=0.01),
    _trial(DOCUMENTS, 1000, kernel="cosine"),
    _trial(PIXELS, 1000, kernel="linear"),
]
