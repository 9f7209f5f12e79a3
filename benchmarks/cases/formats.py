"""How each file format is written, and the quickest way that a peer has to read it back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.synthetic import decaying, word_counts


@dataclass(frozen=True)
class Format:
    make: Callable[[int, int], Any]
    """Gives the values for a number of rows and columns."""
    save: Callable[[Path, Any], Any]
    library: str
    load: Callable[[Path], Any]


def _frame(rows: int, columns: int):
    import pandas as pd

    frame = pd.DataFrame(decaying(rows, columns).round(4)).add_prefix("x")
    frame.insert(0, "sample_id", [f"S{row:07}" for row in range(rows)])
    return frame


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
    from PIL import Image

    return np.array([np.asarray(Image.open(file)).ravel() for file in path.glob("*/*.png")])


def _save_zarr(path: Path, x) -> None:
    import zarr

    zarr.create_array(path, data=x, overwrite=True, chunks=(100, 35), shards=(200_000, 70))


def _load_zarr(path: Path):
    import zarr

    return zarr.open_array(path)[:]


_singles, _bytes = partial(decaying, dtype="float32"), partial(decaying, dtype="uint8")
_counts = partial(word_counts, dtype="float32")

CSV = Format(_frame, _save_text, "pandas (Arrow)", _load_text)
WIDE_TSV = Format(_frame, partial(_save_text, separator="\t"), "`loadtxt`", _load_wide_text)
MANY_CSV = Format(_frame, _save_many, "pandas (Arrow)", _load_many)
ALIGNED = Format(decaying, partial(np.savetxt, fmt="%11.4f"), "`loadtxt`", np.loadtxt)
PARQUET = Format(_frame, lambda path, frame: frame.to_parquet(path), "pandas", _load_parquet)
PARTS = Format(_frame, _save_parts, "pandas", _load_parquet)
VECTORS = Format(_singles, _save_vectors, "Arrow", _load_vectors)
EXCEL = Format(_frame, lambda path, frame: frame.to_excel(path, index=False), "pandas", _load_excel)
NPY = Format(decaying, lambda path, x: np.save(path, np.asfortranarray(x)), "NumPy", np.load)
NPZ = Format(
    _singles,
    lambda path, x: np.savez_compressed(path, np.asfortranarray(x)),
    "NumPy",
    lambda path: np.load(path)["arr_0"],
)
MATLAB = Format(decaying, _save_matlab, "SciPy", _load_matlab)
HDF5 = Format(_singles, _save_hdf5, "h5py", _load_hdf5)
NETCDF = Format(_singles, _save_netcdf, "SciPy", _load_netcdf)
ANNDATA = Format(_counts, _save_anndata, "AnnData", _load_anndata)
SPARSE = Format(_counts, _save_sparse, "SciPy", _load_sparse)
IMAGES = Format(_bytes, _save_images, "Pillow", _load_images)
SHARDS = Format(_singles, _save_zarr, "Zarr", _load_zarr)
