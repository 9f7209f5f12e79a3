"""Readers: the PCA job of 32 components, straight from the files that people have."""

from functools import partial
from pathlib import Path

from workflows.benchmarks.case import Case, Outcome, Script
from workflows.benchmarks.encoding import write_rows
from workflows.benchmarks.pca import (
    COMPONENTS,
    pca_command,
    prepare_dense,
    sparse_variances,
    worst_error,
)


def table_bands(rows: int, width: int, height: int):
    """Data frames of an id and float64 columns, with variances of 1/i on random axes."""
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((width, width)))[0]
    axes /= np.sqrt(np.arange(1, width + 1))[:, None]
    for top in range(0, rows, height):
        values = random.standard_normal((min(height, rows - top), width)) @ axes + 1
        frame = pd.DataFrame(values, columns=[f"x{at}" for at in range(width)])
        frame.insert(0, "id", np.arange(top, top + len(frame)))
        yield frame


def save_variances(folder: Path, frames) -> None:
    """The oracle: the float64 covariance of values whose mean is near 1."""
    import numpy as np

    count = total = square = 0
    for frame in frames:
        values = frame.to_numpy()[:, 1:] - 1
        count, total = count + len(values), total + values.sum(axis=0)
        square += values.T @ values
    spectrum = np.linalg.eigvalsh(square - np.outer(total, total / count)) / (count - 1)
    np.save(folder / "variances.npy", spectrum[::-1][:COMPONENTS])


def prepare_csv(folder: Path, scale: float):
    import pyarrow as pa
    import pyarrow.csv

    def written():
        with (folder / "x.csv").open("wb") as file:
            for frame in table_bands(round(1_120_000 * scale), 100, 100_000):
                frame = frame.round(6)
                style = pyarrow.csv.WriteOptions(include_header=not file.tell())
                pyarrow.csv.write_csv(pa.table(frame), file, style)
                yield frame

    save_variances(folder, written())


def prepare_parquet(folder: Path, scale: float):
    def written():
        (folder / "x.parquet").mkdir(exist_ok=True)
        for part, frame in enumerate(table_bands(round(1_000_000 * scale), 200, 62_500)):
            frame.to_parquet(folder / f"x.parquet/part-{part}.parquet", index=False)
            yield frame

    save_variances(folder, written())


def prepare_h5ad(folder: Path, scale: float):
    import anndata
    import numpy as np
    import scipy.sparse

    from workflows.synthetic import sparse_counts

    x = sparse_counts((round(310_000 * scale), 20_000), 0.02)
    anndata.AnnData(scipy.sparse.csr_matrix(x)).write_h5ad(folder / "x.h5ad")
    np.save(folder / "variances.npy", sparse_variances(x))


def prepare_arrays(folder: Path, scale: float):
    import h5py
    import numpy as np
    import zarr

    prepare_dense((500_000, 512), (16_384, 512), folder, scale)
    x = zarr.open_array(folder / "x.zarr")[:]
    np.save(folder / "x.npy", x)
    chunks = (min(len(x), 16_384), 512)
    for name, options in {"x.h5": {}, "chunked.h5": {"chunks": chunks}}.items():
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("X", data=x, **options)


def pandas_and_sklearn(folder: Path, output: Path, file: str, **options) -> Outcome:
    import pandas as pd
    import zarr
    from sklearn.decomposition import PCA

    read = pd.read_csv if file.endswith(".csv") else pd.read_parquet
    frame = read(folder / file, **options)
    ids = frame.pop("id")
    pca = PCA(COMPONENTS, copy=False)
    scores = pca.fit_transform(frame)
    write_rows(output / "scores.zarr", scores)
    zarr.create_array(output / "ids.zarr", data=ids.to_numpy())
    return Outcome(pca.explained_variance_, 1)


def scanpy_pca(folder: Path, output: Path) -> Outcome:
    import scanpy

    cells = scanpy.read_h5ad(folder / "x.h5ad")
    scanpy.pp.pca(cells, n_comps=COMPONENTS)
    write_rows(output / "scores.zarr", cells.obsm["X_pca"])
    return Outcome(cells.uns["pca"]["variance"])


CASES = [
    Case(
        "csv",
        "PCA from a CSV file, 1,120,000 x 100 (1 GB)",
        prepare_csv,
        worst_error,
        [
            pca_command("x.csv"),
            Script("pandas and scikit-learn", partial(pandas_and_sklearn, file="x.csv")),
            Script(
                'pandas with `engine="pyarrow"`, and scikit-learn',
                partial(pandas_and_sklearn, file="x.csv", engine="pyarrow"),
            ),
        ],
    ),
    Case(
        "parquet",
        "PCA from a Parquet folder, 1,000,000 x 200 (2 GB)",
        prepare_parquet,
        worst_error,
        [
            pca_command("x.parquet"),
            Script("pandas and scikit-learn", partial(pandas_and_sklearn, file="x.parquet")),
        ],
    ),
    Case(
        "h5ad",
        "PCA from a sparse `.h5ad`, 310,000 x 20,000 (1 GB)",
        prepare_h5ad,
        worst_error,
        [pca_command("x.h5ad"), Script("Scanpy's `pp.pca`", scanpy_pca, slow=True)],
    ),
    Case(
        "arrays",
        "PCA from each kind of array file, 500,000 x 512 (1 GB)",
        prepare_arrays,
        worst_error,
        [
            pca_command("x.zarr", "dimpipe, Zarr"),
            pca_command("x.npy", "dimpipe, NPY"),
            pca_command("x.h5", "dimpipe, HDF5"),
            pca_command("chunked.h5", "dimpipe, HDF5 in chunks"),
        ],
    ),
]
