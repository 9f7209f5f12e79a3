"""Isomap, LLE and Laplacian eigenmaps from 12 neighbours; UMAP and its graph from 15."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import (
    Command,
    Dimpipe,
    OnSample,
    Peer,
    Script,
    from_steps,
    load_fit_write,
    named,
    sklearn,
    sklearn_peer,
    survey_case,
)
from benchmarks.inputs import (
    dense_input,
    fashion_mnist,
    load_arrays,
    save_arrays,
    words_input,
    write_images,
)
from benchmarks.process import Stopwatch
from benchmarks.synthetic import curved

OPTIONS = {"n_components": 2, "n_neighbors": 12}
# Up to this many rows dimpipe's Isomap is exact too, so both sides do the same work.
SAMPLE = 2000
JUDGED_ROWS = 2000
# Enough rows for every contestant to load or compile the code that it will be timed on.
WARMING_ROWS = 21_000


def _swiss_roll(rows: int, columns: int, dtype: str, noise: float):
    """The roll, turned at random into more dimensions; and each row's position along it."""
    from sklearn.datasets import make_swiss_roll

    points, position = make_swiss_roll(rows, noise=noise, random_state=0)
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((columns, 3)))[0]
    return (points @ axes.T).astype(dtype), position


def _noisy_roll(rows: int, columns: int, dtype: str):
    return _swiss_roll(rows, columns, dtype, noise=0.05)[0]


def _write_long_roll(folder: Path, scale: float):
    x, position = _swiss_roll(round(1_000_000 * scale), 50, "float32", noise=0)
    save_arrays(folder, x, chunks=(32_768, 50))
    np.save(folder / "position.npy", position)


def _rank_correlation(outcome: Outcome, folder: Path) -> float:
    """Spearman's, of the first column that the job wrote with the position along the roll."""
    import zarr
    from scipy.stats import spearmanr

    first = zarr.open_array(folder / "output/result/data.zarr/X")[:, 0]
    return abs(spearmanr(first, np.load(folder / "position.npy")).statistic)


def _trustworthiness(outcome: Outcome, folder: Path, every: int | None = None) -> float:
    """Judges one row in `every`, or by default about `JUDGED_ROWS`."""
    from sklearn.manifold import trustworthiness

    every = every or max(len(outcome.rows) // JUDGED_ROWS, 1)
    return trustworthiness(load_arrays(folder)[0][::every].astype(float), outcome.rows[::every])


TRUSTWORTHINESS = Measure("Trustworthiness", _trustworthiness)
ON_A_FIFTH = Measure("Trustworthiness", partial(_trustworthiness, every=5))


def _ours(step: str, name: str = "dimpipe", **parameters) -> Dimpipe:
    return Dimpipe(name, from_steps({step: OPTIONS | parameters}), rows_from_fit=True)


def _theirs(kind: str, solver: str) -> Peer:
    build = sklearn(f"manifold.{kind}", **OPTIONS, eigen_solver=solver, n_jobs=-1)
    return Peer(f"scikit-learn, {solver}", build, rows_from_fit=True)


def _on_images(name: str, *contestants) -> Case:
    return Case(name, "`fit_transform`", IMAGES, ON_A_FIFTH, list(contestants))


def _sampled_isomap() -> OnSample:
    build = sklearn("manifold.Isomap", **OPTIONS, eigen_solver="arpack", n_jobs=-1)
    return OnSample(build, lambda x: x[np.random.default_rng(0).permutation(len(x))[:SAMPLE]])


def _roll_command(name: str, step: str | dict) -> Command:
    return Command(f"dimpipe, {name}", {"steps": [step], "memory": "2GB"})


class _OnNeighbors:
    """Given the sparse rows themselves, `SpectralEmbedding` would use a dense kernel."""

    def __init__(self) -> None:
        from sklearn.manifold import SpectralEmbedding
        from sklearn.neighbors import kneighbors_graph

        self.graph = partial(kneighbors_graph, n_neighbors=12, include_self=True, n_jobs=-1)
        self.step = SpectralEmbedding(affinity="precomputed", eigen_solver="lobpcg", random_state=0)

    def fit_transform(self, x, y=None):
        graph = self.graph(x)
        return self.step.fit_transform((graph + graph.T) / 2)


def _peer(kind: str, solver: str, **options) -> Peer:
    options |= {"n_neighbors": 12, "eigen_solver": solver, "n_jobs": -1}
    return sklearn_peer(f"manifold.{kind}", True, **options)


def _survey(step: str, data: Input, peer: Peer, commands: bool = False, **parameters) -> Case:
    name = "-".join([step, *map(str, parameters.values()), Path(data.name).name])
    steps = [{step: parameters}]
    return survey_case(name, f"`{step}`", data, steps, peer, TRUSTWORTHINESS, commands=commands)


def _write_scores(folder: Path, scale: float) -> None:
    """Fashion-MNIST's training and then its test images, on their 50 principal axes."""
    parts = fashion_mnist(round(60_000 * scale)), fashion_mnist(round(10_000 * scale), "t10k")
    x, classes = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    x -= x.mean(axis=0)
    save_arrays(folder, x @ np.linalg.eigh(x.T @ x)[1][:, :-51:-1])
    np.save(folder / "classes.npy", classes)


def _write_topics(rows: int, folder: Path, scale: float) -> None:
    """200 topics in 50 columns. Each spreads along eight axes of its own, over noise."""
    import zarr

    random, rows, band = np.random.default_rng(0), round(rows * scale), 32_768
    centers, axes = random.normal(size=(200, 50)), random.normal(0, 0.3, (200, 8, 50))
    classes = random.integers(200, size=rows, dtype=np.uint8)
    x = zarr.create_array(folder / "x.zarr", shape=(rows, 50), chunks=(band, 50), dtype="float32")
    for top in range(0, rows, band):
        topics = classes[top : top + band]
        values = centers[topics] + random.normal(0, 0.1, (len(topics), 50))
        for topic in range(200):
            members = np.flatnonzero(topics == topic)
            values[members] += random.normal(size=(len(members), 8)) @ axes[topic]
        x[top : top + band] = values
    np.save(folder / "classes.npy", classes)


def _our_umap():
    return named("dimpipe.UMAP")()


def _their_umap():
    """Its quickest settings. With a `random_state` it would keep to one thread."""
    options = {"compatibility_layout": False, "nearest_neighbor_backend": "rinnd"}
    return named("umap.UMAP")(**options, low_memory=False)


def _warm_umap(build, places: bool, folder: Path, output: Path) -> Outcome:
    """Times a second fit of the process; or, if it `places`, a transform of the last seventh."""
    x = load_arrays(folder)[0]
    fitted, new = np.split(x, [len(x) * 6 // 7 if places else len(x)])
    model = build().fit(fitted if places else fitted[:WARMING_ROWS])
    if places:
        model.transform(new + 0.01)
    with Stopwatch() as watch:
        rows = model.transform(new) if places else build().fit_transform(fitted)
    rows = np.vstack([model.embedding_, rows]) if places else rows
    return Outcome(model, {"transform" if places else "fit": watch.seconds}, rows=rows)


def _accuracy(outcome: Outcome, folder: Path) -> float:
    """Of ten neighbours' votes in the embedding: the last seventh of the rows, by the others."""
    from sklearn.neighbors import KNeighborsClassifier

    rows, classes = outcome.rows, np.load(folder / "classes.npy")
    if rows is None:
        import zarr

        rows = zarr.open_array(folder / "output/result/data.zarr/X")[:]
    every = max(len(rows) // 70_000, 1)
    rows, classes = rows[::every], classes[::every]
    split = len(rows) * 6 // 7
    voters = KNeighborsClassifier(10).fit(rows[:split], classes[:split])
    return voters.score(rows[split:], classes[split:])


def _umap_case(name: str, title: str, places: bool) -> Case:
    builds = {"dimpipe": _our_umap, "umap-learn": _their_umap}
    sides = [Script(side, partial(_warm_umap, build, places)) for side, build in builds.items()]
    return Case(name, title, SCORES, ACCURACY, [sides[0], replace(sides[1])])


def _our_graph(x):
    from dimpipe.neighbors import build_index, kneighbors

    return _with_own(kneighbors(build_index(x, approximate_for=14), 14).rows)


def _with_own(others):
    return np.column_stack([np.arange(len(others)), others])


def _rinnd_graph(x):
    """Unlike PyNNDescent, it does not list a row among its own neighbours."""
    return _with_own(named("rinnd.RINND")(x, n_neighbors=14, graph_only=True).neighbor_graph[0])


def _pynndescent_graph(x):
    return named("pynndescent.NNDescent")(x, n_neighbors=15, low_memory=False).neighbor_graph[0]


def _warm_graph(graph, folder: Path, output: Path) -> Outcome:
    x = load_arrays(folder)[0]
    graph(x[:WARMING_ROWS])
    with Stopwatch() as watch:
        rows = graph(x)
    return Outcome(rows, {"fit": watch.seconds})


def _recall(outcome: Outcome, folder: Path) -> float:
    from sklearn.neighbors import NearestNeighbors

    x = load_arrays(folder)[0]
    judged = slice(None, None, max(len(x) // JUDGED_ROWS, 1))
    true = NearestNeighbors(n_neighbors=15).fit(x).kneighbors(x[judged], return_distance=False)
    return (true[:, :, None] == outcome.answer[judged, None]).any(axis=2).mean()


def _graph_case(name: str, data: Input, **peers) -> Case:
    graphs = {"dimpipe": _our_graph, "rinnd": _rinnd_graph, **peers}
    sides = [Script(side, partial(_warm_graph, graph)) for side, graph in graphs.items()]
    return Case(name, "15 neighbours, with the row itself", data, Measure("Recall", _recall), sides)


ACCURACY = Measure("10-neighbour accuracy", _accuracy)
SCORES = Input("scores", "Fashion-MNIST after PCA, 70,000 x 50", _write_scores)
TOPICS = Input("topics", "200 topics, 500,000 x 50", partial(_write_topics, 500_000))
LONG_TOPICS = Input("long-topics", "200 topics, 10,000,000 x 50", partial(_write_topics, 10**7))
IMAGES = Input("isomap", "20,000 rows of Fashion-MNIST", partial(write_images, 20_000))
ROLLED = dense_input("rolled", 10_000, 10, "float64", make=_noisy_roll)
SOLID = dense_input("solid", 4000, 200, "float32", (4000, 1), curved)
LONG_SOLID = dense_input("long-solid", 18_000, 150, "float64", make=curved)
VERY_LONG = dense_input("very-long", 110_000, 32, "float32", make=curved)
ISOMAP = _peer("Isomap", "arpack", path_method="D")
ON_NEIGHBORS = Peer("`kneighbors_graph`, `SpectralEmbedding`", _OnNeighbors, rows_from_fit=True)
_lle = partial(_peer, "LocallyLinearEmbedding", "arpack", random_state=0)
_spectral = partial(_peer, "SpectralEmbedding", random_state=0)

CASES = [
    _on_images(
        "isomap",
        _ours("isomap", "dimpipe, fitted on 2,000", max_rows=SAMPLE),
        Peer("scikit-learn, fitted on 2,000", _sampled_isomap, rows_from_fit=True),
        _ours("isomap", "dimpipe, defaults: all rows, 500 landmarks"),
    ),
    _on_images("lle", _ours("lle"), _theirs("LocallyLinearEmbedding", "arpack")),
    _on_images(
        "eigenmaps",
        _ours("laplacian_eigenmaps"),
        *(_theirs("SpectralEmbedding", solver) for solver in ("amg", "lobpcg", "arpack")),
    ),
    Case(
        "roll",
        "Whole jobs, `memory: 2GB`",
        Input("roll", "a swiss roll of 1,000,000 x 50", _write_long_roll),
        Measure("Rank correlation", _rank_correlation),
        [
            _roll_command("`isomap`", "isomap"),
            _roll_command("`lle`", "lle"),
            _roll_command("`lle`, ltsa", {"lle": {"method": "ltsa"}}),
            _roll_command("`laplacian_eigenmaps`", "laplacian_eigenmaps"),
        ],
    ),
    _umap_case("umap", "`fit_transform`, warm", places=False),
    _umap_case("umap-place", "Placing 10,000 rows among 60,000, warm", places=True),
    Case(
        "umap-process",
        "Whole processes",
        SCORES,
        None,
        [
            Command("dimpipe", {"steps": ["umap"]}, judged=False),
            Script("umap-learn", partial(load_fit_write, _their_umap)),
        ],
    ),
    Case(
        "umap-long",
        "A whole job, `memory: 2GB`",
        LONG_TOPICS,
        ACCURACY,
        [Command("dimpipe", {"steps": ["umap"], "memory": "2GB"})],
    ),
    _graph_case("graph", SCORES, PyNNDescent=_pynndescent_graph),
    _graph_case("graph-long", TOPICS),
    _survey("umap", LONG_SOLID, Peer("umap-learn", _their_umap, rows_from_fit=True)),
    _survey("isomap", dense_input("few-rolled", 1900, 3, "float64", make=_noisy_roll), ISOMAP),
    # Every row is a landmark, as it is for the peer.
    _survey("isomap", SOLID, ISOMAP, commands=True, n_landmarks=4000),
    _survey("lle", ROLLED, _lle(), commands=True),
    _survey("lle", dense_input("cloud", 4000, 300, "uint8"), _lle()),
    _survey("lle", ROLLED, _lle(method="ltsa"), method="ltsa"),
    _survey("laplacian_eigenmaps", LONG_SOLID, _spectral("amg"), commands=True),
    # The peer has no heat weights on a graph of neighbours, so it keeps its usual ones.
    _survey("laplacian_eigenmaps", ROLLED, _spectral("arpack"), weights="heat"),
    _survey("laplacian_eigenmaps", words_input("texts", 10_000, 50_000), ON_NEIGHBORS),
    _survey("laplacian_eigenmaps", VERY_LONG, _spectral("lobpcg"), max_rows=110_000),
]
