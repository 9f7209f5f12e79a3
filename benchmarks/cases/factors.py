"""NMF, factor analysis and ICA."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import (
    Command,
    Dimpipe,
    OnSample,
    Peer,
    from_steps,
    sklearn,
    sklearn_peer,
    survey_case,
)
from benchmarks.inputs import dense_input, load_arrays, words_input, write_images

# The mean of log cosh over a standard Gaussian.
GAUSSIAN_LOG_COSH = 0.3745672075
# Copies of the images in the large store, which make it ten times the budget.
COPIES, MEMORY = 32, "600MB"


def _write_copies(folder: Path, scale: float):
    """One copy of the images is kept beside the store, so that the same measures serve."""
    import zarr

    write_images(60_000, folder, scale)
    x = np.load(folder / "x.npy")
    shape = (COPIES * len(x), x.shape[1])
    store = zarr.create_array(folder / "x.zarr", shape=shape, chunks=(4000, 784), dtype=x.dtype)
    for copy in range(COPIES):
        store[copy * len(x) : (copy + 1) * len(x)] = x


def _counts(rows: int, columns: int, dtype: str):
    """Poisson counts about 30 positive parts of falling size."""
    random = np.random.default_rng(0)
    weights = random.gamma(0.5, 4 / np.arange(1, 31) ** 0.5, (rows, 30))
    return random.poisson(weights @ random.gamma(0.5, 1, (30, columns))).astype(dtype)


def _answers(rows: int, columns: int, dtype: str):
    """Forty factors, each with a few strong loadings, and uneven noise."""
    random = np.random.default_rng(0)
    loadings = random.standard_t(3, (40, columns)) / np.arange(2, 42)[:, None] ** 0.5
    noise = random.normal(5, random.uniform(0.5, 3, columns), (rows, columns))
    return (random.standard_normal((rows, 40)) @ loadings + noise).astype(dtype)


def _signals(rows: int, columns: int, dtype: str):
    """A mix of as many sources as columns, half with heavy tails and half with light ones."""
    random = np.random.default_rng(0)
    heavy = random.laplace(size=(rows, columns // 2))
    light = random.uniform(-2, 2, (rows, columns - columns // 2))
    return (np.hstack([heavy, light]) @ random.normal(0, 100, (columns, columns))).astype(dtype)


def _float64(folder: Path):
    return load_arrays(folder)[0].astype(float)


def _excess_error(outcome: Outcome, folder: Path) -> float:
    """The Frobenius error with SciPy's best weights, less that of an SVD of the same rank."""
    from scipy.optimize import nnls

    x = _float64(folder)
    basis, triangle = np.linalg.qr(outcome.answer.components_.T.astype(float))
    inside = x @ basis
    squares = sum(nnls(triangle, row)[1] ** 2 for row in inside)
    least = np.linalg.eigvalsh(x.T @ x)[: -len(triangle)].sum()
    return np.sqrt(squares + np.vdot(x, x) - np.vdot(inside, inside)) - np.sqrt(least)


def _objective(outcome: Outcome, folder: Path) -> float:
    """Half of NMF's squared error, and its penalties, for each row."""
    x, model = _float64(folder), outcome.answer
    weights, parts = outcome.rows.astype(float), model.components_.astype(float)
    fit = np.vdot(weights.T @ weights, parts @ parts.T) - 2 * np.vdot(weights, x @ parts.T)
    total = ((x * x).sum() + fit) / 2
    for factor, length in ((weights, x.shape[1]), (parts, x.shape[0])):
        size = model.l1_ratio * factor.sum() + (1 - model.l1_ratio) * np.vdot(factor, factor) / 2
        total += model.alpha_W * length * size
    return total / x.shape[0]


def _discrepancy(outcome: Outcome, folder: Path) -> float:
    """Twice the log-likelihood that the model loses on each row, beside a free covariance."""
    components = outcome.answer.components_.astype(float)
    model = components.T @ components + np.diag(outcome.answer.noise_variance_)
    ratio = np.linalg.solve(model, np.cov(_float64(folder), rowvar=False))
    return np.trace(ratio) - np.linalg.slogdet(ratio)[1] - len(ratio)


def _misfit(outcome: Outcome, folder: Path) -> float:
    """Minus twice the log-likelihood of a row, without its constant, by Woodbury's identity."""
    x, model = _float64(folder), outcome.answer
    spread = np.sqrt(model.noise_variance_.astype(float))
    x = (x - x.mean(axis=0)) / spread
    loadings = model.components_ / spread
    if hasattr(model, "factor_correlation_"):
        loadings = np.linalg.cholesky(model.factor_correlation_).T @ loadings
    inner, scores = np.eye(len(loadings)) + loadings @ loadings.T, loadings @ x.T
    distance = (np.vdot(x, x) - np.vdot(scores, np.linalg.solve(inner, scores))) / len(x)
    return distance + np.linalg.slogdet(inner)[1] + 2 * np.log(spread).sum()


def _contrast(outcome: Outcome, folder: Path) -> float:
    """What symmetric FastICA raises: the sources' summed distances from a Gaussian's log cosh."""
    sources = outcome.rows
    if sources is None:
        sources = _float64(folder) @ outcome.answer.components_.T
    sources = (sources - sources.mean(axis=0, dtype=float)) / sources.std(axis=0, dtype=float)
    log_cosh = np.logaddexp(sources, -sources) - np.log(2)
    return np.abs(log_cosh.mean(axis=0) - GAUSSIAN_LOG_COSH).sum()


EXCESS_ERROR = Measure("Error above the SVD's", _excess_error)
OBJECTIVE = Measure("Objective", _objective)
DISCREPANCY = Measure("Discrepancy", _discrepancy)
MISFIT = Measure("Misfit", _misfit)
CONTRAST = Measure("Contrast (higher is better)", _contrast)


def _nmf_on_a_fifth(size: int):
    """The fair peer where dimpipe does most of its iterations on a sample."""
    return partial(OnSample, sklearn("decomposition.NMF", size, random_state=0), lambda x: x[::5])


def _on_images(step: str, size: int, theirs: str, measure: Measure, *peers: Peer) -> list[Case]:
    """The fit in Python, and the whole job on a store beyond memory."""
    title, steps = f"`{step}` {size}", [{step: {"n_components": size}}]
    ours = Dimpipe("dimpipe", from_steps(*steps))
    peer = Peer("scikit-learn, defaults", sklearn(f"decomposition.{theirs}", size, random_state=0))
    command = Command(f"dimpipe, `memory: {MEMORY}`", {"steps": steps, "memory": MEMORY})
    return [
        Case(step, title, IMAGES, measure, [ours, peer, *peers]),
        Case(f"{step}-store", title, STORE, measure, [command]),
    ]


def _nmf(data: Input, size: int, peer: Peer | None = None, commands=False, **penalty) -> Case:
    parameters = {"n_components": size, **penalty}
    peer = peer or sklearn_peer("decomposition.NMF", True, random_state=0, **parameters)
    name, title = f"nmf-{Path(data.name).name}", f"`nmf` {size}"
    if penalty:
        name, title = f"{name}-penalised", f"{title}, L1 and L2"
    return survey_case(name, title, data, [{"nmf": parameters}], peer, OBJECTIVE, commands=commands)


def _factors(data: Input, size: int, rotation: str = "none", **options) -> Case:
    # The peer has no oblique rotation, so it stops at the varimax from which those start.
    theirs = None if rotation == "none" else "varimax"
    peer = sklearn_peer("decomposition.FactorAnalysis", n_components=size, rotation=theirs)
    steps = [{"factor_analysis": {"n_components": size, "rotation": rotation}}]
    name = f"factor_analysis-{Path(data.name).name}-{rotation}"
    return survey_case(name, f"`factor_analysis` {size}", data, steps, peer, MISFIT, **options)


def _ica(data: Input, fun: str, **options) -> Case:
    peer = sklearn_peer("decomposition.FastICA", fun=fun, whiten_solver="eigh", random_state=0)
    steps = [{"ica": {"fun": fun}}]
    return survey_case(f"ica-{fun}", f"`ica`, {fun}", data, steps, peer, CONTRAST, **options)


IMAGES = Input("nmf", "Fashion-MNIST", partial(write_images, 60_000))
STORE = Input("nmf-store", f"{COPIES} copies of Fashion-MNIST (6 GB)", _write_copies)
MORE_PARTS = dense_input("more-parts", 12_000, 500, "float64", make=_counts)
ANSWERS = dense_input("answers", 100_000, 150, "float32", (100_000, 1), _answers)
ITEMS = dense_input("items", 8000, 400, "float64", make=_answers)
SAMPLES = dense_input("samples", 2_000_000, 12, "int16", (2000, 12), _signals)
NMF_ON_A_FIFTH = Peer("scikit-learn, a fifth of the rows", _nmf_on_a_fifth(16))
ICA_BY_EIGH = Peer(
    "scikit-learn, whitening by `eigh`",
    sklearn("decomposition.FastICA", 32, whiten_solver="eigh", random_state=0),
)

CASES = [
    *_on_images("nmf", 16, "NMF", EXCESS_ERROR, NMF_ON_A_FIFTH),
    *_on_images("factor_analysis", 16, "FactorAnalysis", DISCREPANCY),
    *_on_images("ica", 32, "FastICA", CONTRAST, ICA_BY_EIGH),
    _nmf(dense_input("few-counts", 1500, 70, "float64", make=_counts), 10),
    _nmf(
        dense_input("counts", 40_000, 300, "uint16", make=_counts),
        12,
        Peer("`NMF` on a fifth", _nmf_on_a_fifth(12), rows_from_fit=True),
        commands=True,
    ),
    _nmf(MORE_PARTS, 8, alpha_W=0.002, l1_ratio=0.5),
    _nmf(MORE_PARTS, 40),
    _nmf(dense_input("wide-counts", 600, 25_000, "float32", make=_counts), 10),
    _nmf(words_input("topics", 40_000, 25_000), 20, commands=True),
    _factors(ANSWERS, 10, from_file=True, commands=True),
    _factors(ITEMS, 40, "varimax"),
    _factors(ITEMS, 15, "promax"),
    _factors(ITEMS, 25, "oblimin"),
    _factors(dense_input("wide-items", 400, 15_000, "float64", make=_answers), 10),
    _ica(dense_input("signals", 600_000, 40, "float64", make=_signals), "logcosh", commands=True),
    _ica(dense_input("channels", 50_000, 100, "float64", make=_signals), "exp"),
    _ica(SAMPLES, "cube", from_file=True),
]
