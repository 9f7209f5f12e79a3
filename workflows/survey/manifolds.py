"""Isomap, LLE and Laplacian eigenmaps, with each kind of neighbour search."""

from functools import partial

from workflows.survey.inputs import curved, dense_input, generated, word_counts
from workflows.survey.peers import sklearn_peer
from workflows.survey.trial import Fitted, Input, Measure, Peer, Trial

JUDGED_ROWS = 2000


def _roll(rows: int, columns: int, dtype: str):
    import numpy as np
    from sklearn.datasets import make_swiss_roll

    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((columns, 3)))[0]
    return (make_swiss_roll(rows, noise=0.05, random_state=0)[0] @ axes.T).astype(dtype)


FEW = dense_input("few-rolled", 1900, 3, "float64", make=_roll)
ROLLED = dense_input("rolled", 10_000, 10, "float64", make=_roll)
SOLID = dense_input("solid", 4000, 200, "float32", (4000, 1), "a chunk a column", make=curved)
LONG_SOLID = dense_input("long-solid", 18_000, 150, "float64", make=curved)
VERY_LONG = dense_input("very-long", 110_000, 32, "float32", make=curved)
CLOUD = dense_input("cloud", 4000, 300, "uint8")
TEXTS = generated(
    "texts", "10,000 x 50,000 CSR counts", 10_000, lambda rows: word_counts(rows, 50_000)[0]
)


def _trustworthiness(fitted: Fitted) -> float:
    from sklearn.manifold import trustworthiness

    judged = slice(None, None, max(len(fitted.rows) // JUDGED_ROWS, 1))
    return trustworthiness(fitted.x[judged].astype(float), fitted.rows[judged])


TRUSTWORTHINESS = Measure("Trustworthiness", _trustworthiness)


def _peer(name: str, **options) -> Peer:
    return sklearn_peer(f"manifold.{name}", True, n_neighbors=12, n_jobs=-1, **options)


ISOMAP = _peer("Isomap", eigen_solver="arpack", path_method="D")
_lle = partial(_peer, "LocallyLinearEmbedding", eigen_solver="arpack", random_state=0)
# It has no heat weights on a graph of neighbours, so those too are set beside this.
_spectral = partial(_peer, "SpectralEmbedding", random_state=0)


class _OnNeighbours:
    """Given the sparse rows themselves, `SpectralEmbedding` would use a dense kernel."""

    def __init__(self) -> None:
        from sklearn.manifold import SpectralEmbedding
        from sklearn.neighbors import kneighbors_graph

        self.graph = partial(kneighbors_graph, n_neighbors=12, include_self=True, n_jobs=-1)
        self.step = SpectralEmbedding(affinity="precomputed", eigen_solver="lobpcg", random_state=0)

    def fit_transform(self, x, y=None):
        graph = self.graph(x)
        return self.step.fit_transform((graph + graph.T) / 2)


ON_NEIGHBOURS = Peer("`kneighbors_graph`, `SpectralEmbedding`", _OnNeighbours, True)


def _trial(step: str, data: Input, peer: Peer, commands: bool = False, **parameters) -> Trial:
    title = ", ".join([f"`{step}`", *(one for one in parameters.values() if isinstance(one, str))])
    name = "-".join([step, *map(str, parameters.values()), data.name])
    return Trial(name, title, data, [{step: parameters}], peer, TRUSTWORTHINESS, commands=commands)


TRIALS = [
    _trial("isomap", FEW, ISOMAP),
    # Every row is a landmark, as it is for the peer.
    _trial("isomap", SOLID, ISOMAP, commands=True, n_landmarks=4000),
    _trial("lle", ROLLED, _lle(), commands=True),
    _trial("lle", CLOUD, _lle()),
    _trial("lle", ROLLED, _lle(method="ltsa"), method="ltsa"),
    _trial("laplacian_eigenmaps", LONG_SOLID, _spectral(eigen_solver="amg"), commands=True),
    _trial("laplacian_eigenmaps", ROLLED, _spectral(eigen_solver="arpack"), weights="heat"),
    _trial("laplacian_eigenmaps", TEXTS, ON_NEIGHBOURS),
    _trial("laplacian_eigenmaps", VERY_LONG, _spectral(eigen_solver="lobpcg"), max_rows=110_000),
]
