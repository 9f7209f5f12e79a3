"""NMF, factor analysis and ICA."""

from dataclasses import replace
from functools import partial

from workflows.benchmarks.factors import contrast_of
from workflows.survey.inputs import dense_input, generated, word_counts
from workflows.survey.peers import sklearn_peer
from workflows.survey.trial import Fitted, Input, Measure, Peer, Trial


def _counts(rows: int, columns: int, dtype: str):
    """Poisson counts about 30 positive parts of falling size."""
    import numpy as np

    random = np.random.default_rng(0)
    weights = random.gamma(0.5, 4 / np.arange(1, 31) ** 0.5, (rows, 30))
    return random.poisson(weights @ random.gamma(0.5, 1, (30, columns))).astype(dtype)


def _answers(rows: int, columns: int, dtype: str):
    """Forty factors, each with a few strong loadings, and uneven noise."""
    import numpy as np

    random = np.random.default_rng(0)
    loadings = random.standard_t(3, (40, columns)) / np.arange(2, 42)[:, None] ** 0.5
    noise = random.normal(5, random.uniform(0.5, 3, columns), (rows, columns))
    return (random.standard_normal((rows, 40)) @ loadings + noise).astype(dtype)


def _signals(rows: int, columns: int, dtype: str):
    """A mix of as many sources as columns, half with heavy tails and half with light ones."""
    import numpy as np

    random = np.random.default_rng(0)
    heavy = random.laplace(size=(rows, columns // 2))
    light = random.uniform(-2, 2, (rows, columns - columns // 2))
    return (np.hstack([heavy, light]) @ random.normal(0, 100, (columns, columns))).astype(dtype)


counts, answers, signals = (
    partial(dense_input, make=make) for make in (_counts, _answers, _signals)
)
FEW_COUNTS = counts("few-counts", 1500, 70, "float64")
COUNTS = counts("counts", 40_000, 300, "uint16")
MORE_PARTS = counts("more-parts", 12_000, 500, "float64")
WIDE_COUNTS = counts("wide-counts", 600, 25_000, "float32")
TOPICS = generated(
    "topics", "40,000 x 25,000 CSR counts", 40_000, lambda rows: word_counts(rows, 25_000)[0]
)
ANSWERS = answers("answers", 100_000, 150, "float32", (100_000, 1), "a chunk a column")
ITEMS = answers("items", 8000, 400, "float64")
WIDE_ITEMS = answers("wide-items", 400, 15_000, "float64")
SIGNALS = signals("signals", 600_000, 40, "float64")
CHANNELS = signals("channels", 50_000, 100, "float64")
SAMPLES = signals("samples", 2_000_000, 12, "int16", (2000, 12), "chunks of 2,000 rows")


def _objective(fitted: Fitted) -> float:
    """Half the squared error and the penalties, for each row."""
    import numpy as np

    x, model = fitted.x.astype(float), fitted.model
    weights, parts = fitted.rows.astype(float), model.components_.astype(float)
    fit = np.vdot(weights.T @ weights, parts @ parts.T) - 2 * np.vdot(weights, x @ parts.T)
    total = ((x * x).sum() + fit) / 2
    for factor, length in ((weights, x.shape[1]), (parts, x.shape[0])):
        size = model.l1_ratio * factor.sum() + (1 - model.l1_ratio) * np.vdot(factor, factor) / 2
        total += model.alpha_W * length * size
    return total / x.shape[0]


def _misfit(fitted: Fitted) -> float:
    """Minus twice the log-likelihood of a row, without its constant, by Woodbury's identity."""
    import numpy as np

    spread = np.sqrt(fitted.model.noise_variance_.astype(float))
    x = (fitted.x - fitted.x.mean(axis=0, dtype=float)) / spread
    loadings = fitted.model.components_ / spread
    if hasattr(fitted.model, "factor_correlation_"):
        loadings = np.linalg.cholesky(fitted.model.factor_correlation_).T @ loadings
    inner, scores = np.eye(len(loadings)) + loadings @ loadings.T, loadings @ x.T
    distance = (np.vdot(x, x) - np.vdot(scores, np.linalg.solve(inner, scores))) / len(x)
    return distance + np.linalg.slogdet(inner)[1] + 2 * np.log(spread).sum()


OBJECTIVE = Measure("Objective", _objective)
MISFIT = Measure("Misfit", _misfit)
CONTRAST = Measure("Contrast", lambda fitted: contrast_of(fitted.rows))


def _nmf(data: Input, size: int, commands: bool = False, **penalty) -> Trial:
    peer = sklearn_peer("decomposition.NMF", True, n_components=size, random_state=0, **penalty)
    steps = [{"nmf": {"n_components": size, **penalty}}]
    name, title = f"nmf-{data.name}" + "-penalised" * bool(penalty), f"`nmf` {size}"
    title += ", L1 and L2" * bool(penalty)
    return Trial(name, title, data, steps, peer, OBJECTIVE, commands=commands)


def _nmf_on_a_fifth(size: int):
    """The peer where dimpipe starts on a sample. It too finds weights for every row."""
    from sklearn.decomposition import NMF

    class OnAFifth(NMF):
        def fit_transform(self, x, y=None):
            super().fit_transform(x[::5])
            return self.transform(x)

    return OnAFifth(size, random_state=0)


def _factors(data: Input, size: int, rotation: str = "none", commands: bool = False) -> Trial:
    # The peer has no oblique rotation, so it stops at the varimax from which those start.
    theirs = None if rotation == "none" else "varimax"
    peer = sklearn_peer("decomposition.FactorAnalysis", n_components=size, rotation=theirs)
    steps = [{"factor_analysis": {"n_components": size, "rotation": rotation}}]
    name = f"factor_analysis-{data.name}-{rotation}"
    title = f"`factor_analysis` {size}" + f", {rotation}" * (rotation != "none")
    return Trial(name, title, data, steps, peer, MISFIT, from_file=commands, commands=commands)


def _ica(data: Input, fun: str, **options) -> Trial:
    peer = sklearn_peer("decomposition.FastICA", fun=fun, whiten_solver="eigh", random_state=0)
    steps = [{"ica": {"fun": fun}}]
    return Trial(f"ica-{fun}", f"`ica`, {fun}", data, steps, peer, CONTRAST, **options)


TRIALS = [
    _nmf(FEW_COUNTS, 10),
    replace(
        _nmf(COUNTS, 12, commands=True),
        peer=Peer("`NMF` on a fifth", partial(_nmf_on_a_fifth, 12), True),
    ),
    _nmf(MORE_PARTS, 8, alpha_W=0.002, l1_ratio=0.5),
    _nmf(MORE_PARTS, 40),
    _nmf(WIDE_COUNTS, 10),
    _nmf(TOPICS, 20, commands=True),
    _factors(ANSWERS, 10, commands=True),
    _factors(ITEMS, 40, "varimax"),
    _factors(ITEMS, 15, "promax"),
    _factors(ITEMS, 25, "oblimin"),
    _factors(WIDE_ITEMS, 10),
    _ica(SIGNALS, "logcosh"),
    _ica(CHANNELS, "exp", commands=False),
    _ica(SAMPLES, "cube", commands=False, from_file=True),
]
