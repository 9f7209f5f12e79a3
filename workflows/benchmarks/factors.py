"""NMF, factor analysis and ICA of Fashion-MNIST, in Python; and each on a store beyond memory."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome, Script, Stopwatch

COMPONENTS = {"nmf": 16, "factor_analysis": 16, "ica": 32}
# The mean of log cosh over a standard Gaussian.
GAUSSIAN_LOG_COSH = 0.3745672075
# Copies of the images in the large store, which make it ten times the budget.
COPIES, MEMORY = 32, "600MB"


def prepare_images(folder: Path, scale: float):
    import numpy as np

    from workflows.fashion_mnist import load_fashion_mnist

    images, _ = load_fashion_mnist()
    np.save(folder / "x.npy", images[: round(len(images) * scale)])


def prepare_store(folder: Path, scale: float):
    """Copies of the images, so that the same judges serve."""
    import numpy as np
    import zarr

    prepare_images(folder, scale)
    x = np.load(folder / "x.npy")
    shape = (COPIES * len(x), x.shape[1])
    store = zarr.create_array(folder / "x.zarr", shape=shape, chunks=(4000, 784), dtype=x.dtype)
    for copy in range(COPIES):
        store[copy * len(x) : (copy + 1) * len(x)] = x


def answer_of(model) -> dict:
    noise = getattr(model, "noise_variance_", [])
    return {"components": model.components_, "noise": noise}


def ours(step: str, folder: Path, output: Path) -> Outcome:
    import numpy as np

    import dimpipe
    from dimpipe.base.estimators import estimator_class

    x, model = np.load(folder / "x.npy"), estimator_class(step)(COMPONENTS[step])
    with Stopwatch() as watch, dimpipe.settings() as session:
        model.fit(x)
    return Outcome(answer_of(model), len(session.passes), watch.seconds)


def sklearn(step: str, folder: Path, output: Path, every: int = 1, **options) -> Outcome:
    """Fits on one row in `every`. The judge sees them all."""
    import numpy as np
    from sklearn.decomposition import NMF, FactorAnalysis, FastICA

    kind = {"nmf": NMF, "factor_analysis": FactorAnalysis, "ica": FastICA}[step]
    x, model = np.load(folder / "x.npy"), kind(COMPONENTS[step], random_state=0, **options)
    with Stopwatch() as watch:
        model.fit(x[::every])
    return Outcome(answer_of(model), None, watch.seconds)


def images(folder: Path):
    import numpy as np

    return np.load(folder / "x.npy").astype(float)


def excess_error(folder: Path, answer: dict) -> float:
    """The Frobenius error with SciPy's best weights, less that of an SVD of the same rank."""
    import numpy as np
    from scipy.optimize import nnls

    x, (basis, triangle) = images(folder), np.linalg.qr(np.transpose(answer["components"]))
    inside = x @ basis
    squares = sum(nnls(triangle, row)[1] ** 2 for row in inside)
    least = np.linalg.eigvalsh(x.T @ x)[: -len(triangle)].sum()
    return np.sqrt(squares + np.vdot(x, x) - np.vdot(inside, inside)) - np.sqrt(least)


def discrepancy(folder: Path, answer: dict) -> float:
    """Twice the log-likelihood that the model loses on each row, beside a free covariance."""
    import numpy as np

    components = np.array(answer["components"])
    model = components.T @ components + np.diag(answer["noise"])
    ratio = np.linalg.solve(model, np.cov(images(folder), rowvar=False))
    return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(ratio)


def contrast(folder: Path, answer: dict) -> float:
    import numpy as np

    return contrast_of(images(folder) @ np.transpose(answer["components"]))


def contrast_of(sources) -> float:
    """What symmetric FastICA raises: the sources' summed distances from a Gaussian's log cosh."""
    import numpy as np

    sources = (sources - sources.mean(axis=0, dtype=float)) / sources.std(axis=0, dtype=float)
    log_cosh = np.logaddexp(sources, -sources) - np.log(2)
    return np.abs(log_cosh.mean(axis=0) - GAUSSIAN_LOG_COSH).sum()


def cases(step: str, title: str, judge, measure: str, *tuned: Script) -> list[Case]:
    title, first = f"{title}, {COMPONENTS[step]} components", step == "nmf"
    steps = [{step: {"n_components": COMPONENTS[step]}}]
    command = Command(
        f"dimpipe, `memory: {MEMORY}`",
        lambda folder: {"input": str(folder / "x.zarr"), "steps": steps, "memory": MEMORY},
        lambda pipeline: answer_of(pipeline[-1]),
        slow=True,
    )
    contestants = [
        Script("dimpipe", partial(ours, step)),
        Script("scikit-learn, defaults", partial(sklearn, step)),
        *tuned,
    ]
    return [
        Case(
            step,
            f"{title}, Fashion-MNIST, the fit in Python",
            prepare_images,
            judge,
            contestants,
            measure,
            data="" if first else "nmf",
        ),
        Case(
            f"{step}-store",
            f"{title}, {COPIES} copies of Fashion-MNIST (6 GB)",
            prepare_store,
            judge,
            [command],
            measure,
            data="" if first else "nmf-store",
        ),
    ]


CASES = [
    *cases(
        "nmf",
        "NMF",
        excess_error,
        "Error above the SVD's",
        Script("scikit-learn, a fifth of the rows", partial(sklearn, "nmf", every=5)),
    ),
    *cases("factor_analysis", "Factor analysis", discrepancy, "Discrepancy"),
    *cases(
        "ica",
        "ICA",
        contrast,
        "Contrast (higher is better)",
        Script("scikit-learn, whitening by `eigh`", partial(sklearn, "ica", whiten_solver="eigh")),
    ),
]
