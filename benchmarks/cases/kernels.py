"""Kernel PCA. A tuned case fits 32 components of the rbf kernel, on 2,000 landmarks."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.cases.pca import COMPONENTS, ERROR, VARIANCE
from benchmarks.contestants import (
    Command,
    Dimpipe,
    Peer,
    Script,
    from_steps,
    load_fit_write,
    sklearn_peer,
    survey_case,
)
from benchmarks.inputs import dense_input, fashion_mnist, save_arrays, words_input
from benchmarks.process import Stopwatch
from benchmarks.synthetic import curved, write_dense

LANDMARKS = 2000
GAMMA = 1 / 68
"""One over the total variance of Fashion-MNIST."""
SURVEY_COMPONENTS = 10


def _write_images(rows: int, folder: Path, scale: float):
    x = fashion_mnist(round(rows * scale))[0]
    save_arrays(folder, x, chunks=(4096, x.shape[1]))
    np.save(folder / "variances.npy", _exact_variances(x - x.mean(axis=0)))


def _exact_variances(x):
    """The oracle: exact kernel PCA, by subspace iteration on kernel blocks that are not kept."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.utils.extmath import randomized_svd

    halves = np.einsum("ij,ij->i", x, x) / 2

    def centered_kernel_times(vectors):
        product = np.zeros(vectors.shape)
        for top in range(0, len(x), 1000):  # the upper triangle, a band at a time
            band, below = slice(top, top + 1000), slice(top + 1000, None)
            block = x[band] @ x[top:].T
            block -= halves[top:]
            block -= halves[band, None]
            block *= 2 * GAMMA
            np.exp(block, out=block)
            product[band] += block @ vectors[top:]
            product[below] += block[:, 1000:].T @ vectors[band]
        return product - product.mean(axis=0)

    # A rough approximation gives the start; two steps then settle the values to four digits.
    rough = Nystroem(gamma=GAMMA, n_components=min(1000, len(x)), random_state=1)
    features = rough.fit_transform(x)
    vectors = randomized_svd(features - features.mean(axis=0), 4 * COMPONENTS, random_state=0)[0]
    vectors = np.linalg.qr(centered_kernel_times(vectors))[0]
    projected = vectors.T @ centered_kernel_times(vectors.astype(x.dtype))
    return np.linalg.eigvalsh(projected)[::-1][:COMPONENTS] / (len(x) - 1)


def _write_tall(folder: Path, scale: float):
    write_dense(folder / "x.zarr", (round(5_000_000 * scale), 64), (65_536, 64))


def _bare_products(folder: Path, output: Path) -> Outcome:
    """The time for the job's multiplications at the best rate of a large float32 product."""
    import zarr

    rows, columns = zarr.open_array(folder / "x.zarr").shape
    # The kernel twice, one triangle of its scatter, and the scores.
    operations = rows * LANDMARKS * (4 * columns + LANDMARKS + 2 * COMPONENTS)
    left, right, out = np.random.default_rng(0).random((3, 4096, 4096), np.float32)
    seconds = []
    for _ in range(4):
        with Stopwatch() as watch:
            np.matmul(left, right, out=out)
        seconds.append(watch.seconds)
    return Outcome(seconds={"run": min(seconds) * operations / (2 * 4096**3)})


def _nystroem(components: int, landmarks: int, **kernel):
    from sklearn.decomposition import PCA
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    features = Nystroem(n_components=landmarks, random_state=0, **kernel)
    return make_pipeline(features, PCA(components, copy=False, random_state=0))


def _step(landmarks: str, count: int = LANDMARKS) -> dict:
    sizes = {"n_components": COMPONENTS, "n_landmarks": count}
    return {"kernel_pca": {**sizes, "gamma": GAMMA, "landmarks": landmarks}}


PEER_NAME = "scikit-learn, `Nystroem` then `PCA`"
NYSTROEM = partial(_nystroem, COMPONENTS, LANDMARKS, gamma=GAMMA)


def _in_python(name: str, data: Input, method: str) -> Case:
    rows_from_fit = method == "fit_transform"
    ours = partial(Dimpipe, rows_from_fit=rows_from_fit)
    contestants = [
        ours("dimpipe, uniform landmarks", from_steps(_step("uniform"))),
        ours("dimpipe, k-means landmarks", from_steps(_step("kmeans"))),
        ours("dimpipe, 1,000 k-means landmarks", from_steps(_step("kmeans", 1000))),
        Peer(PEER_NAME, NYSTROEM, rows_from_fit=rows_from_fit),
    ]
    return Case(name, f"Kernel PCA, `{method}`", data, ERROR, contestants)


def _survey(
    data: Input, count: int, landmarks="kmeans", commands=False, from_file=False, **kernel
) -> Case:
    build = partial(_nystroem, SURVEY_COMPONENTS, count, **kernel)
    parameters = {"n_components": SURVEY_COMPONENTS, "n_landmarks": count, "landmarks": landmarks}
    return survey_case(
        f"kernel_pca-{kernel['kernel']}-{Path(data.name).name}",
        f"`kernel_pca`, {kernel['kernel']}, {count:,} {landmarks}",
        data,
        [{"kernel_pca": parameters | kernel}],
        Peer("`Nystroem`, `PCA`", build, rows_from_fit=True),
        VARIANCE,
        commands=commands,
        from_file=from_file,
    )


IMAGES = Input("kernel", "Fashion-MNIST", partial(_write_images, 60_000))
FEW_IMAGES = Input("kernel-small", "10,000 rows of Fashion-MNIST", partial(_write_images, 10_000))
CURVED = dense_input("curved", 30_000, 60, "float64", make=curved)
THIN = dense_input("thin", 150_000, 8, "float32", (100, 8), curved)
PIXELS = dense_input("pixels", 12_000, 2500, "uint8")
DOCUMENTS = words_input("documents", 40_000, 30_000)
EXACT = {"n_components": SURVEY_COMPONENTS, "kernel": "rbf", "gamma": 0.05}

CASES = [
    _in_python("kernel", IMAGES, "fit_transform"),
    _in_python("kernel-fit", IMAGES, "fit"),
    Case(
        "kernel-job",
        "Kernel PCA",
        IMAGES,
        ERROR,
        [
            Command(
                "dimpipe, uniform landmarks, `memory: 1GB`",
                {"steps": [_step("uniform")], "memory": "1GB"},
            ),
            Script(PEER_NAME, partial(load_fit_write, NYSTROEM)),
        ],
    ),
    _in_python("kernel-small", FEW_IMAGES, "fit_transform"),
    Case(
        "kernel-tall",
        "Kernel PCA",
        Input("kernel-tall", "5,000,000 x 64", _write_tall),
        Measure("Kernel error", lambda outcome, folder: outcome.answer.approximation_error_),
        [
            Command(
                "dimpipe, `memory: 1GB`",
                {"steps": [{"kernel_pca": {"n_components": COMPONENTS}}], "memory": "1GB"},
            ),
            Script("its multiplications alone, at the machine's best rate", _bare_products),
        ],
    ),
    survey_case(
        "kernel_pca-exact",
        "`kernel_pca`, rbf, exact",
        dense_input("few-curved", 1900, 40, "float64", make=curved),
        [{"kernel_pca": EXACT}],
        sklearn_peer("decomposition.KernelPCA", True, eigen_solver="arpack", **EXACT),
        VARIANCE,
    ),
    _survey(CURVED, 1500, commands=True, kernel="rbf", gamma=0.04),
    _survey(THIN, 600, "uniform", from_file=True, kernel="rbf", gamma=0.3),
    _survey(PIXELS, 1200, "uniform", kernel="rbf", gamma=1e-6),
    _survey(DOCUMENTS, 1000, commands=True, kernel="rbf", gamma=0.005),
    _survey(CURVED, 1000, kernel="poly", gamma=0.03, degree=3, coef0=1),
    _survey(CURVED, 1000, kernel="sigmoid", gamma=0.01, coef0=0),
    _survey(CURVED, 1000, kernel="laplacian", gamma=0.03),
    _survey(DOCUMENTS, 600, "uniform", kernel="laplacian", gamma=0.01),
    _survey(DOCUMENTS, 1000, kernel="cosine"),
    _survey(PIXELS, 1000, kernel="linear"),
]
