"""Every step on an input larger than its budget, and on a tenth of the rows."""

from pathlib import Path

from workflows.survey.inputs import load_stored, stored_section
from workflows.survey.trial import Input, Measure, Trial

MEMORY = "800MB"
COLUMNS = 120
CHUNK_ROWS = 25_000


def write_sheet(folder: Path, rows: int) -> None:
    """A curved sheet in positive float32 columns, with noise, and four classes that lie on it."""
    import numpy as np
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


SHEET = Input("sheet", "2,000,000 x 120", 2_000_000, write_sheet, stored_section, load_stored)
UNJUDGED = Measure("", lambda fitted: 0)


def _growth(name: str, then_pca: bool = False, memory: str = MEMORY, **parameters) -> Trial:
    steps = [{name: parameters}, *[{"pca": {"n_components": 8}}] * then_pca]
    title = f"`{name}`" + ", `pca`" * then_pca
    title += f", `memory: {memory}`" * (memory != MEMORY)
    settings = {"evaluate": False, "memory": memory}
    return Trial(f"growth-{name}", title, SHEET, steps, None, UNJUDGED, settings=settings)


GROWTH = [
    _growth("standardize"),
    _growth("impute", then_pca=True, strategy="median"),
    _growth("normalize", then_pca=True),
    _growth("log1p", then_pca=True),
    _growth("weight", then_pca=True, weights=list(range(1, COLUMNS + 1))),
    _growth("covariance"),
    _growth("pca", n_components=8),
    _growth("svd", n_components=8),
    _growth("kernel_pca", n_components=8, n_landmarks=500),
    _growth("nmf", n_components=6),
    _growth("factor_analysis", n_components=6),
    _growth("ica", n_components=3),
    _growth("isomap"),
    _growth("lle", memory="900MB"),
    _growth("laplacian_eigenmaps"),
    _growth("select_filter", n_features=10),
    _growth("select_wrapper", n_features=6, learner="lda"),
    _growth("select_embedded", n_features=6),
]
