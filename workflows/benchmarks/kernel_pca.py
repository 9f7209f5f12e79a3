"""Kernel PCA: 32 components of the rbf kernel, on 2,000 landmarks."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome, Script, Stopwatch
from workflows.benchmarks.encoding import write_rows
from workflows.benchmarks.pca import COMPONENTS, worst_error

LANDMARKS = 2000
GAMMA = 1 / 68
"""One over the total variance of Fashion-MNIST."""


def prepare_fashion(rows: int, folder: Path, scale: float):
    """The oracle is exact kernel PCA, by subspace iteration on kernel blocks that are not kept."""
    import numpy as np
    import zarr

    from workflows.fashion_mnist import load_fashion_mnist

    x = load_fashion_mnist()[0][: round(rows * scale)]
    zarr.create_array(folder / "x.zarr", data=x, chunks=(4096, x.shape[1]), overwrite=True)
    np.save(folder / "variances.npy", exact_variances(x - x.mean(axis=0)))


def exact_variances(x):
    import numpy as np
    from sklearn.kernel_approximation import Nystroem
    from sklearn.utils.extmath import randomized_svd

    halves = np.einsum("ij,ij->i", x, x) / 2

    def centred_kernel_times(vectors):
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
    vectors = np.linalg.qr(centred_kernel_times(vectors))[0]
    projected = vectors.T @ centred_kernel_times(vectors.astype(x.dtype))
    return np.linalg.eigvalsh(projected)[::-1][:COMPONENTS] / (len(x) - 1)


def settings(landmarks: str, count: int = LANDMARKS) -> dict:
    sizes = {"n_components": COMPONENTS, "n_landmarks": count}
    return {**sizes, "gamma": GAMMA, "landmarks": landmarks}


def dimpipe_api(parameters: dict, method: str, folder: Path, output: Path) -> Outcome:
    import zarr

    import dimpipe

    x, step = zarr.open_array(folder / "x.zarr")[:], dimpipe.KernelPCA(**parameters)
    with Stopwatch() as watch, dimpipe.settings() as session:
        getattr(step, method)(x)
    return Outcome(step.explained_variance_, len(session.passes), watch.seconds)


def sklearn_pipeline(method: str, folder: Path, output: Path, whole: bool = False) -> Outcome:
    import zarr
    from sklearn.decomposition import PCA
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    x = zarr.open_array(folder / "x.zarr")[:]
    features = Nystroem(gamma=GAMMA, n_components=LANDMARKS, random_state=0)
    pipeline = make_pipeline(features, PCA(COMPONENTS, copy=False, random_state=0))
    with Stopwatch() as watch:
        scores = getattr(pipeline, method)(x)
    if whole:
        write_rows(output / "scores.zarr", scores)
    return Outcome(pipeline[-1].explained_variance_, None, None if whole else watch.seconds)


def in_python(method: str) -> list[Script | Command]:
    return [
        Script("dimpipe, uniform landmarks", partial(dimpipe_api, settings("uniform"), method)),
        Script("dimpipe, k-means landmarks", partial(dimpipe_api, settings("kmeans"), method)),
        Script(
            "dimpipe, 1,000 k-means landmarks",
            partial(dimpipe_api, settings("kmeans", 1000), method),
        ),
        Script("scikit-learn, `Nystroem` then `PCA`", partial(sklearn_pipeline, method)),
    ]


def command(parameters: dict, name: str, answer) -> Command:
    job = {"steps": [{"kernel_pca": parameters}], "memory": "1GB"}
    return Command(name, lambda folder: {"input": str(folder / "x.zarr"), **job}, answer)


def prepare_tall(folder: Path, scale: float):
    from workflows.synthetic import write_dense

    write_dense(folder / "x.zarr", (round(5_000_000 * scale), 64), (65_536, 64))


def bare_products(folder: Path, output: Path) -> Outcome:
    """The time for the job's multiplications at the best rate of a large float32 product."""
    import numpy as np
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
    return Outcome(float("nan"), None, min(seconds) * operations / (2 * 4096**3))


CASES = [
    Case(
        "kernel",
        "Kernel PCA, Fashion-MNIST, `fit_transform` in Python",
        partial(prepare_fashion, 60_000),
        worst_error,
        in_python("fit_transform"),
    ),
    Case(
        "kernel-fit",
        "Kernel PCA, Fashion-MNIST, `fit` in Python",
        None,
        worst_error,
        in_python("fit"),
        data="kernel",
    ),
    Case(
        "kernel-job",
        "Kernel PCA, Fashion-MNIST, the whole process",
        None,
        worst_error,
        [
            command(
                settings("uniform"),
                "dimpipe, uniform landmarks, `memory: 1GB`",
                lambda pipeline: pipeline[-1].explained_variance_,
            ),
            Script(
                "scikit-learn, `Nystroem` then `PCA`",
                partial(sklearn_pipeline, "fit_transform", whole=True),
            ),
        ],
        data="kernel",
    ),
    Case(
        "kernel-small",
        "Kernel PCA, 10,000 rows of Fashion-MNIST, `fit_transform` in Python",
        partial(prepare_fashion, 10_000),
        worst_error,
        in_python("fit_transform"),
    ),
    Case(
        "kernel-tall",
        "Kernel PCA, 5,000,000 x 64",
        prepare_tall,
        lambda folder, error: error,
        [
            command(
                {"n_components": COMPONENTS},
                "dimpipe, `memory: 1GB`",
                lambda pipeline: pipeline[-1].approximation_error_,
            ),
            Script("its multiplications alone, at the machine's best rate", bare_products),
        ],
        measure="Kernel error",
    ),
]
