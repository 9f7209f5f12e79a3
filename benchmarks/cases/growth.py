"""Every step on a matrix, and on ten times its rows or columns, inside a budget."""

from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input
from benchmarks.contestants import Command
from benchmarks.inputs import FEWEST_ROWS

ROWS, COLUMNS = 200_000, 120
CHUNK_CELLS = 3_000_000
SHAPES = {"small": (ROWS, COLUMNS), "tall": (10 * ROWS, COLUMNS), "wide": (ROWS, 10 * COLUMNS)}


def _write_sheet(folder: Path, rows: int, columns: int) -> None:
    """A curved sheet in positive float32 columns, with noise, and four classes that lie on it."""
    import zarr

    random = np.random.default_rng(0)
    waves, phases = random.normal(0, 2, (3, columns)), random.uniform(0, 6, columns)
    height = min(rows, CHUNK_CELLS // columns)
    x = zarr.create_array(
        folder / "x.zarr",
        shape=(rows, columns),
        chunks=(height, columns),
        dtype="f4",
        overwrite=True,
    )
    place = random.random((rows, 3)) * [1.5, 1, 0.3]
    for top in range(0, rows, height):
        values = np.sin((place[top : top + height] @ waves + phases).astype(np.float32))
        x[top : top + height] = 1 + values + 0.1 * random.random(values.shape, np.float32)
    np.save(folder / "y.npy", 2 * (place[:, 0] > 0.75) + (place[:, 1] > 0.5))


def _write_sheets(folder: Path, scale: float) -> None:
    for name, (rows, columns) in SHAPES.items():
        _write_sheet(folder / name, max(round(rows * scale), FEWEST_ROWS), columns)


SHEETS = Input("survey/sheets", f"{ROWS:,} x {COLUMNS} float32, and ten times that", _write_sheets)


def _growth(step: str, then_pca: bool = False, memory: str = "800MB", **parameters) -> Case:
    """A parameter may be a function of the number of columns."""

    def job(columns: int) -> dict:
        own = {name: one(columns) if callable(one) else one for name, one in parameters.items()}
        steps = [{step: own}, {"pca": {"n_components": 8}}] if then_pca else [{step: own}]
        return {"steps": steps, "evaluate": False, "memory": memory}

    options = {"judged": False, "count_imports": False}
    contestants = [
        Command(f"dimpipe, {name}", job(columns), f"{name}/x.zarr", **options)
        for name, (_, columns) in SHAPES.items()
    ]
    title = f"`{step}`, {'`pca`, ' * then_pca}`memory: {memory}`"
    return Case(f"growth-{step}", title, SHEETS, None, contestants, job(COLUMNS))


CASES = [
    _growth("standardize"),
    _growth("impute", then_pca=True, strategy="median"),
    _growth("normalize", then_pca=True),
    _growth("log1p", then_pca=True),
    _growth("weight", then_pca=True, weights=lambda columns: list(range(1, columns + 1))),
    _growth("regress_out", then_pca=True, covariates="0"),
    _growth("filter_rows", then_pca=True, min_sum=lambda columns: columns),
    _growth("filter_columns", then_pca=True, max_correlation=0.99),
    _growth("covariance"),
    _growth("pca", n_components=8),
    _growth("svd", n_components=8),
    _growth("kernel_pca", n_components=8, n_landmarks=500),
    _growth("nmf", n_components=6),
    _growth("factor_analysis", n_components=6),
    _growth("ica", n_components=3),
    _growth("lda"),
    _growth("pls", n_components=8),
    _growth("isomap", memory="1.2GB"),
    _growth("umap", memory="1.2GB", max_rows=20_000),
    _growth("lle", memory="1.2GB"),
    _growth("laplacian_eigenmaps", memory="1.2GB"),
    _growth("select_filter", n_features=10),
    _growth("select_wrapper", n_features=6, learner="lda"),
    _growth("select_embedded", n_features=6),
]
