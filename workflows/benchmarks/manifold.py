"""Manifold learning: two components from 12 neighbours."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome, Script, Stopwatch

OPTIONS = {"n_components": 2, "n_neighbors": 12}
JUDGED = slice(None, None, 5)
# Up to this many rows dimpipe's Isomap is exact too, so both sides do the same work.
SAMPLE = 2000


def prepare_fashion(folder: Path, scale: float):
    import numpy as np

    from workflows.fashion_mnist import load_fashion_mnist

    np.save(folder / "x.npy", load_fashion_mnist()[0][: round(20_000 * scale)])


def trustworthiness(folder: Path, embedded) -> float:
    import numpy as np
    from sklearn import manifold

    return manifold.trustworthiness(np.load(folder / "x.npy")[JUDGED], np.array(embedded))


def embed(module: str, name: str, folder: Path, output: Path, **options) -> Outcome:
    from importlib import import_module

    import numpy as np

    x, step = np.load(folder / "x.npy"), getattr(import_module(module), name)(**OPTIONS, **options)
    with Stopwatch() as watch:
        embedded = step.fit_transform(x)
    return Outcome(embedded[JUDGED], None, watch.seconds)


def sampled_isomap(folder: Path, output: Path) -> Outcome:
    """scikit-learn's exact method on a sample, which then places every row."""
    import numpy as np
    from sklearn.manifold import Isomap

    x, step = np.load(folder / "x.npy"), Isomap(**OPTIONS, eigen_solver="arpack", n_jobs=-1)
    with Stopwatch() as watch:
        drawn = np.random.default_rng(0).permutation(len(x))[:SAMPLE]
        embedded = step.fit(x[drawn]).transform(x)
    return Outcome(embedded[JUDGED], None, watch.seconds)


def fashion_case(name: str, ours: str, theirs: str, solvers: dict[str, bool]) -> Case:
    """`solvers` says of each of the peer's whether it is slow."""
    peer = partial(embed, "sklearn.manifold", theirs, n_jobs=-1)
    peers = [
        Script(f"scikit-learn, {solver}", partial(peer, eigen_solver=solver), slow)
        for solver, slow in solvers.items()
    ]
    return Case(
        name,
        f"`{ours}`, 20,000 rows of Fashion-MNIST, `fit_transform` in Python",
        prepare_fashion,
        trustworthiness,
        [Script("dimpipe", partial(embed, "dimpipe", ours)), *peers],
        measure="Trustworthiness",
        data="isomap",
    )


def prepare_roll(folder: Path, scale: float):
    """The roll is turned at random into 50 dimensions."""
    import numpy as np
    import zarr
    from sklearn.datasets import make_swiss_roll

    points, position = make_swiss_roll(round(1_000_000 * scale), random_state=0)
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((50, 3)))[0]
    x = (points @ axes.T).astype(np.float32)
    zarr.create_array(folder / "x.zarr", data=x, chunks=(32_768, 50), overwrite=True)
    np.save(folder / "position.npy", position)


def rank_correlation(folder: Path, _: None) -> float:
    """Of the first column that the job wrote with the position along the roll, over all rows."""
    import numpy as np
    import zarr
    from scipy.stats import spearmanr

    first = zarr.open_array(folder / "output/result/data.zarr/X")[:, 0]
    return abs(spearmanr(first, np.load(folder / "position.npy")).statistic)


def roll_command(name: str, step: str | dict) -> Command:
    return Command(
        f"dimpipe, {name}",
        lambda folder: {"input": str(folder / "x.zarr"), "steps": [step], "memory": "2GB"},
        lambda pipeline: None,
    )


CASES = [
    Case(
        "isomap",
        "`Isomap`, 20,000 rows of Fashion-MNIST, all placed, in Python",
        prepare_fashion,
        trustworthiness,
        [
            Script(
                "dimpipe, fitted on 2,000", partial(embed, "dimpipe", "Isomap", max_rows=SAMPLE)
            ),
            Script("scikit-learn, fitted on 2,000", sampled_isomap),
            Script(
                "dimpipe, defaults: all rows, 500 landmarks", partial(embed, "dimpipe", "Isomap")
            ),
        ],
        measure="Trustworthiness",
    ),
    fashion_case("lle", "LLE", "LocallyLinearEmbedding", {"arpack": True}),
    fashion_case(
        "eigenmaps",
        "LaplacianEigenmaps",
        "SpectralEmbedding",
        {"amg": False, "lobpcg": False, "arpack": True},
    ),
    Case(
        "roll",
        "A swiss roll of 1,000,000 x 50, `memory: 2GB`",
        prepare_roll,
        rank_correlation,
        [
            roll_command("`isomap`", "isomap"),
            roll_command("`lle`", "lle"),
            roll_command("`lle`, ltsa", {"lle": {"method": "ltsa"}}),
            roll_command("`laplacian_eigenmaps`", "laplacian_eigenmaps"),
        ],
        measure="Rank correlation",
    ),
]
