"""Every format, by a PCA so small that reading the file is most of the work."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workflows.survey.inputs import decaying, word_counts
from workflows.survey.trial import Input, Measure, Peer, Trial

COMPONENTS = 6
VARIANCE = Measure("Variance", lambda fitted: fitted.rows.var(axis=0, dtype=float).sum())


def _pca():
    from sklearn.decomposition import PCA

    return PCA(COMPONENTS, copy=False, random_state=0)


def _trial(
    file: str,
    title: str,
    shape: tuple[int, int],
    make: Callable[[int, int], Any],
    save: Callable[[Path, Any], Any],
    library: str,
    load: Callable[[Path], Any],
    commands: bool = False,
) -> Trial:
    """`save` writes what `make` gives, and `load` is how `library` reads it back most quickly."""
    name, (rows, columns) = f"read-{file.replace('.', '-')}", shape
    data = Input(
        name,
        f"{rows:,} x {columns:,}",
        rows,
        lambda folder, rows: save(folder / file, make(rows, columns)),
        lambda folder: {"path": str(folder / file)},
        lambda folder: (load(folder / file), None),
    )
    steps, peer = (
        [{"pca": {"n_components": COMPONENTS}}],
        Peer(f"{library}, `PCA`", _pca, rows_from_fit=True),
    )
    return Trial(name, title, data, steps, peer, VARIANCE, from_file=True, commands=commands)


SINGLES, BYTES = partial(decaying, dtype="float32"), partial(decaying, dtype="uint8")


def _frame(rows: int, columns: int):
    import pandas as pd

    frame = pd.DataFrame(decaying(rows, columns).round(4)).add_prefix("x")
    frame.insert(0, "sample_id", [f"S{row:07}" for row in range(rows)])
    return frame


def _counts(rows: int, columns: int):
    return word_counts(rows, columns, dtype="float32")[0]


def _save_text(path: Path, frame, separator: str = ",") -> None:
    import pyarrow as pa
    import pyarrow.csv

    with pa.output_stream(path) as stream:
        style = pyarrow.csv.WriteOptions(delimiter=separator, quoting_style="none")
        pyarrow.csv.write_csv(pa.table(frame), stream, style)


def _load_text(path: Path):
    import pandas as pd

    return pd.read_csv(path, engine="pyarrow", index_col=0)


def _load_wide_text(path: Path):
    import numpy as np

    with path.open() as file:
        width = file.readline().count("\t")
        return np.loadtxt(file, delimiter="\t", usecols=range(1, width + 1))


def _save_many(path: Path, frame, height: int = 1_500) -> None:
    path.mkdir(exist_ok=True)
    for top in range(0, len(frame), height):
        _save_text(path / f"{top}.csv", frame[top : top + height])


def _load_many(path: Path):
    import pandas as pd

    return pd.concat(map(_load_text, path.iterdir()))


def _save_aligned(path: Path, x) -> None:
    import numpy as np

    np.savetxt(path, x, "%11.4f")


def _load_aligned(path: Path):
    import numpy as np

    return np.loadtxt(path)


def _save_parts(path: Path, frame, parts: int = 120) -> None:
    path.mkdir(exist_ok=True)
    height = -(-len(frame) // parts)
    for part, top in enumerate(range(0, len(frame), height)):
        frame[top : top + height].to_parquet(path / f"part-{part}.parquet", index=False)


def _load_parquet(path: Path):
    import pandas as pd

    return pd.read_parquet(path).set_index("sample_id")


def _save_vectors(path: Path, x) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    vectors = pa.FixedSizeListArray.from_arrays(x.reshape(-1), x.shape[1])
    pyarrow.parquet.write_table(pa.table({"embedding": vectors}), path)


def _load_vectors(path: Path):
    import pyarrow.parquet

    vectors = pyarrow.parquet.read_table(path)["embedding"].combine_chunks()
    return vectors.flatten().to_numpy().reshape(len(vectors), -1)


def _load_excel(path: Path):
    import pandas as pd

    return pd.read_excel(path, engine="calamine", index_col=0)


def _save_numpy(path: Path, x) -> None:
    import numpy as np

    (np.save if path.suffix == ".npy" else np.savez_compressed)(path, np.asfortranarray(x))


def _load_numpy(path: Path):
    import numpy as np

    return np.load(path) if path.suffix == ".npy" else np.load(path)["arr_0"]


def _save_matlab(path: Path, x) -> None:
    import scipy.io

    scipy.io.savemat(path, {"X": x}, do_compression=True)


def _load_matlab(path: Path):
    import scipy.io

    return scipy.io.loadmat(path)["X"]


def _save_hdf5(path: Path, x) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=x, compression="gzip", compression_opts=1, shuffle=True)


def _load_hdf5(path: Path):
    import h5py

    with h5py.File(path) as file:
        return file["X"][:]


def _save_netcdf(path: Path, x) -> None:
    """Maps of 60 latitudes, packed into 16 bits, with time as the record dimension."""
    import scipy.io

    with scipy.io.netcdf_file(path, "w", version=2) as file:
        for dimension, size in {"time": None, "lat": 60, "lon": x.shape[1] // 60}.items():
            file.createDimension(dimension, size)
        maps = file.createVariable("t", "i2", ("time", "lat", "lon"))
        maps[:], maps.scale_factor = (500 * x).reshape(len(x), 60, -1), 0.002


def _load_netcdf(path: Path):
    import scipy.io

    with scipy.io.netcdf_file(path, mmap=False) as file:
        maps = file.variables["t"]
        return maps.data.reshape(len(maps.data), -1) * float(maps.scale_factor)


def _save_anndata(path: Path, x) -> None:
    import anndata
    import scipy.sparse

    anndata.AnnData(scipy.sparse.csc_matrix(x)).write_h5ad(path, compression="gzip")


def _load_anndata(path: Path):
    import anndata

    return anndata.read_h5ad(path).X


def _save_sparse(path: Path, x) -> None:
    import scipy.io
    import scipy.sparse

    (scipy.io.mmwrite if path.suffix == ".mtx" else scipy.sparse.save_npz)(path, x)


def _load_sparse(path: Path):
    import scipy.io
    import scipy.sparse

    return (scipy.io.mmread if path.suffix == ".mtx" else scipy.sparse.load_npz)(path).tocsr()


def _save_images(path: Path, x) -> None:
    from PIL import Image

    for number, pixels in enumerate(x):
        (folder := path / f"person{number // 100}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.reshape(96, -1)).save(folder / f"{number}.png")


def _load_images(path: Path):
    import numpy as np
    from PIL import Image

    return np.array([np.asarray(Image.open(file)).ravel() for file in path.glob("*/*.png")])


def _save_zarr(path: Path, x, **layout) -> None:
    import zarr

    zarr.create_array(path, data=x, overwrite=True, **layout)


def _load_zarr(path: Path):
    import zarr

    return zarr.open_array(path)[:]


TEXT = _frame, _save_text, "pandas (Arrow)", _load_text
WIDE_TEXT = _frame, partial(_save_text, separator="\t"), "`loadtxt`", _load_wide_text
MANY = _frame, _save_many, "pandas (Arrow)", _load_many
ALIGNED = decaying, _save_aligned, "`loadtxt`", _load_aligned
PARQUET = _frame, lambda path, frame: frame.to_parquet(path), "pandas", _load_parquet
PARTS = _frame, _save_parts, "pandas", _load_parquet
VECTORS = SINGLES, _save_vectors, "Arrow", _load_vectors
EXCEL = _frame, lambda path, frame: frame.to_excel(path, index=False), "pandas", _load_excel
NUMPY = _save_numpy, "NumPy", _load_numpy
SPARSE = _counts, _save_sparse, "SciPy", _load_sparse
MATLAB = decaying, _save_matlab, "SciPy", _load_matlab
HDF5 = SINGLES, _save_hdf5, "h5py", _load_hdf5
NETCDF = SINGLES, _save_netcdf, "SciPy", _load_netcdf
ANNDATA = _counts, _save_anndata, "AnnData", _load_anndata
IMAGES = BYTES, _save_images, "Pillow", _load_images
SHARDS = SINGLES, partial(_save_zarr, chunks=(100, 35), shards=(200_000, 70)), "Zarr", _load_zarr

TRIALS = [
    _trial("x.csv", "CSV", (900_000, 35), *TEXT, commands=True),
    _trial("x.csv.gz", "CSV, gzipped", (550_000, 35), *TEXT),
    _trial("many", "CSV, 400 files", (600_000, 35), *MANY),
    _trial("wide.tsv", "TSV, very wide", (400, 50_000), *WIDE_TEXT),
    _trial("aligned.dat", "Text in aligned columns", (900_000, 30), *ALIGNED),
    _trial("x.parquet", "Parquet file", (900_000, 70), *PARQUET),
    _trial("parts.parquet", "Parquet, 120 files", (900_000, 70), *PARTS, commands=True),
    _trial("vectors.parquet", "Parquet list column", (150_000, 384), *VECTORS),
    _trial("x.xlsx", "Excel", (55_000, 30), *EXCEL),
    _trial("x.npy", "NPY, column-major", (700_000, 150), decaying, *NUMPY),
    _trial("x.npz", "NPZ, compressed", (550_000, 150), SINGLES, *NUMPY),
    _trial("x.mat", "MATLAB 7", (300_000, 150), *MATLAB),
    _trial("x.h5", "HDF5, gzip", (550_000, 150), *HDF5, commands=True),
    _trial("x.nc", "NetCDF, packed", (6_000, 7_200), *NETCDF),
    _trial("x.h5ad", "AnnData, CSC, gzip", (260_000, 9_000), *ANNDATA),
    _trial("x.mtx", "Matrix Market", (260_000, 9_000), *SPARSE),
    _trial("sparse.npz", "SciPy's `.npz`", (260_000, 9_000), *SPARSE),
    _trial("images", "PNG images", (5_000, 9_216), *IMAGES),
    _trial("shards.zarr", "Zarr, small chunks in shards", (400_000, 70), *SHARDS),
]
