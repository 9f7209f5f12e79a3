"""Every step on a tenth of the rows, and on all of them, which are more than its budget."""

from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input
from benchmarks.contestants import Command
from benchmarks.inputs import FEWEST_ROWS

ROWS, COLUMNS = 2_000_000, 120
CHUNK_ROWS = 25_000
SHARES = {"tenth": 0.1, "all": 1}


def _write_sheet(folder: Path, rows: int) -> None:
    """A curved sheet in positive float32 columns, with noise, and four classes that lie on it."""
    import zarr

    random = np.random.default_rng(0)
    waves, phases = random.normal(0, 2, (3, COLUMNS)), random.uniform(0, 6, COLUMNS)
    chunks = (min(rows, CHUNK_ROWS), COLUMNS)
    x = zarr.create_array(
        folder / "x.zarr", shape=(rows, COLUMNS), chunks=chunks, dtype="f4", overwrite=True
    )
    place = random.random((rows, 3)) * [1.5, 1, 0.3]
    for top in range(0, rows, CHUNK_ROWS):
        values = np.sin((place[top : top + CHUNK_ROWS] @ waves + phases).astype(np.float32))
        x[top : top + CHUNK_ROWS] = 1 + values + 0.1 * random.random(values.shape, np.float32)
    np.save(folder / "y.npy", 2 * (place[:, 0] > 0.75) + (place[:, 1] > 0.5))


def _write_sheets(folder: Path, scale: float) -> None:
    for name, share in SHARES.items():
        _write_sheet(folder / name, max(round(ROWS * scale * share), FEWEST_ROWS))


SHEETS = Input("survey/sheet", f"{ROWS:,} x {COLUMNS} float32", _write_sheets)


def _growth(step: str, then_pca: bool = False, memory: str = "800MB", **parameters) -> Case:
    steps, title = [{step: parameters}], f"`{step}`"
    if then_pca:
        steps.append({"pca": {"n_components": 8}})
        title += ", `pca`"
    job = {"steps": steps, "evaluate": False, "memory": memory}
    contestants = [
        Command(f"dimpipe, {name}", job, f"{name}/x.zarr", judged=False, count_imports=False)
        for name in SHARES
    ]
    return Case(f"growth-{step}", f"{title}, `memory: {memory}`", SHEETS, None, contestants, job)


CASES = [
    _growth("standardize"),
    _growth("impute", then_pca=True, strategy="median"),
    _growth("normalize", then_pca=True),
    _growth("log1p", then_pca=True),
    _growth("weight", then_pca=True, weights=list(range(1, COLUMNS + 1))),
    _growth("regress_out", then_pca=True, covariates="0"),
    _growth("filter_rows", then_pca=True, min_sum=COLUMNS),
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
    _growth("isomap"),
    _growth("umap", max_rows=100_000),
    _growth("lle", memory="900MB"),
    _growth("laplacian_eigenmaps"),
    _growth("select_filter", n_features=10),
    _growth("select_wrapper", n_features=6, learner="lda"),
    _growth("select_embedded", n_features=6),
]
