"""PCA straight from the files that people have.

A tuned case is the fit, or the whole job, of 32 components. The survey's PCA is so small that
reading the file is most of the work.
"""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Outcome
from benchmarks.cases import formats
from benchmarks.cases.pca import (
    COMPONENTS,
    ERROR,
    STEP,
    VARIANCE,
    eigenpairs_of,
    pca_command,
    scatter_of,
    sparse_variances,
    write_store,
)
from benchmarks.contestants import (
    Dimpipe,
    Peer,
    Script,
    from_steps,
    sklearn,
    survey_case,
    write_rows,
)
from benchmarks.inputs import survey_input
from benchmarks.process import Stopwatch
from benchmarks.synthetic import sparse_counts

SURVEY_COMPONENTS = 6
POLARS = "Polars with BLAS"


def _table_bands(rows: int, width: int, height: int):
    """Data frames of an id and float64 columns, with variances of 1/i on random axes."""
    import pandas as pd

    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((width, width)))[0]
    axes /= np.sqrt(np.arange(1, width + 1))[:, None]
    for top in range(0, rows, height):
        values = random.standard_normal((min(height, rows - top), width)) @ axes + 1
        frame = pd.DataFrame(values, columns=[f"x{at}" for at in range(width)])
        frame.insert(0, "id", np.arange(top, top + len(frame)))
        yield frame


def _save_variances(folder: Path, frames) -> None:
    """The oracle: the float64 covariance of values whose mean is near 1."""
    count = total = square = 0
    for frame in frames:
        values = frame.to_numpy()[:, 1:] - 1
        count, total = count + len(values), total + values.sum(axis=0)
        square += values.T @ values
    spectrum = np.linalg.eigvalsh(square - np.outer(total, total / count)) / (count - 1)
    np.save(folder / "variances.npy", spectrum[::-1][:COMPONENTS])


def _write_table(folder: Path, scale: float):
    """One table, as CSV and as Parquet."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    frames = [frame.round(6) for frame in _table_bands(round(1_000_000 * scale), 100, 100_000)]
    table = pa.concat_tables(map(pa.table, frames))
    pyarrow.csv.write_csv(table, folder / "x.csv")
    pyarrow.parquet.write_table(table, folder / "x.parquet", row_group_size=100_000)
    _save_variances(folder, frames)


def _write_parquet(folder: Path, scale: float):
    def written():
        (folder / "x.parquet").mkdir(exist_ok=True)
        for part, frame in enumerate(_table_bands(round(1_000_000 * scale), 200, 62_500)):
            frame.to_parquet(folder / f"x.parquet/part-{part}.parquet", index=False)
            yield frame

    _save_variances(folder, written())


def _write_h5ad(folder: Path, scale: float):
    import anndata
    import scipy.sparse

    x = sparse_counts((round(310_000 * scale), 20_000), 0.02)
    anndata.AnnData(scipy.sparse.csr_matrix(x)).write_h5ad(folder / "x.h5ad")
    np.save(folder / "variances.npy", sparse_variances(x))


def _write_arrays(folder: Path, scale: float):
    import h5py
    import zarr

    write_store((500_000, 512), (16_384, 512), folder, scale)
    x = zarr.open_array(folder / "x.zarr")[:]
    np.save(folder / "x.npy", x)
    chunks = (min(len(x), 16_384), 512)
    for name, options in {"x.h5": {}, "chunked.h5": {"chunks": chunks}}.items():
        with h5py.File(folder / name, "w") as file:
            file.create_dataset("X", data=x, **options)


def _polars(folder: Path, output: Path, file: str, write: bool = False) -> Outcome:
    """The fit alone, on a stream of batches; or with `write`, the whole job on all of them."""
    import polars
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)  # Polars' threads already fill the cores
    with Stopwatch() as watch:
        scan = (polars.scan_csv if file.endswith(".csv") else polars.scan_parquet)(folder / file)
        batches = (scan if write else scan.drop("id")).collect_batches()
        batches = list(batches) if write else batches
        blocks = (batch.drop("id", strict=False).to_numpy() for batch in batches)
        mean, variances, axes = eigenpairs_of(map(scatter_of, blocks))
    if not write:
        return Outcome(variances, {"fit": watch.seconds}, passes=1)
    import zarr

    axes = axes.copy()
    scores = [batch.drop("id").to_numpy() @ axes - mean @ axes for batch in batches]
    write_rows(output, np.concatenate(scores))
    zarr.create_array(output / "ids.zarr", data=polars.concat(batches)["id"].to_numpy())
    return Outcome(variances, passes=1)


def _scanpy(folder: Path, output: Path) -> Outcome:
    import scanpy

    cells = scanpy.read_h5ad(folder / "x.h5ad")
    scanpy.pp.pca(cells, n_comps=COMPONENTS)
    write_rows(output, cells.obsm["X_pca"])
    return Outcome(cells.uns["pca"]["variance"])


def _tuned(data: Input, *contestants) -> Case:
    return Case(data.name, "PCA from a file", data, ERROR, list(contestants))


def _fit_of_table(kind: str, title: str) -> Case:
    ours = Dimpipe("dimpipe", from_steps(STEP), from_file=True, file=f"x.{kind}")
    peer = Script(POLARS, partial(_polars, file=ours.file))
    return Case(f"{kind}-fit", f"PCA fit from {title}", TABLE, ERROR, [ours, peer])


def _survey(
    file: str, title: str, rows: int, columns: int, kind: formats.Format, commands: bool = False
) -> Case:
    def write(folder: Path, rows: int) -> None:
        kind.save(folder / file, kind.make(rows, columns))

    name = f"read-{file.replace('.', '-')}"
    data = survey_input(name, f"{rows:,} x {columns:,}", rows, write)
    peer = Peer(
        f"{kind.library}, `PCA`",
        sklearn("decomposition.PCA", SURVEY_COMPONENTS, copy=False, random_state=0),
        rows_from_fit=True,
        load=lambda folder: (kind.load(folder / file), None),
    )
    steps = [{"pca": {"n_components": SURVEY_COMPONENTS}}]
    return survey_case(
        name, title, data, steps, peer, VARIANCE, file=file, from_file=True, commands=commands
    )


TABLE = Input("csv", "1,000,000 x 100, which is 0.9 GB as CSV", _write_table)

CASES = [
    _fit_of_table("csv", "CSV"),
    _fit_of_table("parquet", "Parquet"),
    _tuned(TABLE, pca_command("x.csv"), Script(POLARS, partial(_polars, file="x.csv", write=True))),
    _tuned(
        Input("parquet", "a Parquet folder, 1,000,000 x 200 (2 GB)", _write_parquet),
        pca_command("x.parquet"),
        Script(POLARS, partial(_polars, file="x.parquet", write=True)),
    ),
    _tuned(
        Input("h5ad", "sparse `.h5ad`, 310,000 x 20,000 (1 GB)", _write_h5ad),
        pca_command("x.h5ad"),
        Script("Scanpy's `pp.pca`", _scanpy),
    ),
    _tuned(
        Input("arrays", "each kind of array file, 500,000 x 512 (1 GB)", _write_arrays),
        pca_command("x.zarr", "dimpipe, Zarr"),
        pca_command("x.npy", "dimpipe, NPY"),
        pca_command("x.h5", "dimpipe, HDF5"),
        pca_command("chunked.h5", "dimpipe, HDF5 in chunks"),
    ),
    _survey("x.csv", "CSV", 900_000, 35, formats.CSV, commands=True),
    _survey("x.csv.gz", "CSV, gzipped", 550_000, 35, formats.CSV),
    _survey("many", "CSV, 400 files", 600_000, 35, formats.MANY_CSV),
    _survey("wide.tsv", "TSV, very wide", 400, 50_000, formats.WIDE_TSV),
    _survey("aligned.dat", "Text in aligned columns", 900_000, 30, formats.ALIGNED),
    _survey("x.parquet", "Parquet file", 900_000, 70, formats.PARQUET),
    _survey("parts.parquet", "Parquet, 120 files", 900_000, 70, formats.PARTS, commands=True),
    _survey("vectors.parquet", "Parquet list column", 150_000, 384, formats.VECTORS),
    _survey("x.xlsx", "Excel", 55_000, 30, formats.EXCEL),
    _survey("x.npy", "NPY, column-major", 700_000, 150, formats.NPY),
    _survey("x.npz", "NPZ, compressed", 550_000, 150, formats.NPZ),
    _survey("x.mat", "MATLAB 7", 300_000, 150, formats.MATLAB),
    _survey("x.h5", "HDF5, gzip", 550_000, 150, formats.HDF5, commands=True),
    _survey("x.nc", "NetCDF, packed", 6_000, 7_200, formats.NETCDF),
    _survey("x.h5ad", "AnnData, CSC, gzip", 260_000, 9_000, formats.ANNDATA),
    _survey("x.mtx", "Matrix Market", 260_000, 9_000, formats.SPARSE),
    _survey("sparse.npz", "SciPy's `.npz`", 260_000, 9_000, formats.SPARSE),
    _survey("images", "PNG images", 5_000, 9_216, formats.IMAGES),
    _survey("shards.zarr", "Zarr, small chunks in shards", 400_000, 70, formats.SHARDS),
]
