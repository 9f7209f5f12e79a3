"""The formats that can be read, and which of them each file of an input is in."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dimpipe.errors import DataError
from dimpipe.io.files import extension
from dimpipe.io.signatures import content_of, head
from dimpipe.io.sparse.tenx_files import is_sample, matrices_in
from dimpipe.storage.paths import AnyPath, is_remote, zarr_metadata
from dimpipe.storage.zarr.stores import holds_store
from dimpipe.units import MB

_ARROW_BYTES, _HDF5_BYTES, _MARKET_BYTES = 64 * MB, 24 * MB, 64 * MB
# Arrow imports pandas to convert Python's lists.
_PANDAS_BYTES, _SKLEARN_BYTES = 160 * MB, 160 * MB


@dataclass(frozen=True, eq=False)
class Format:
    """A file format. Its functions are given by name, and imported when a file needs them."""

    extensions: str
    library_bytes: int
    """The memory that its library adds to the process."""
    reader: str = ""
    """Takes a path and a request, and returns a Dataset."""
    variables: str = ""
    """For a container of arrays: takes a path and a request, and returns its variables."""
    companions: str = ""
    """Takes a path, and returns the other files that are read with it."""
    streamed: bool = False
    """Whether it is read from start to end, and so may be compressed."""
    ranged: bool = False
    """Whether its reader takes a `RemotePath`. For the others, a file at a URL is copied."""


def resolve(function: str) -> Any:
    return resolve_name(f"dimpipe.io.{function}")


TEXT = Format(
    ".csv .tsv .txt .dat .data .tab .psv",
    _ARROW_BYTES,
    "csv.reader:read_csv",
    streamed=True,
    ranged=True,
)
PARQUET = Format(".parquet .pq .parq", _ARROW_BYTES, "parquet.reader:read_parquet", ranged=True)
IMAGE = Format(
    ".png .jpg .jpeg .jfif .jpe .pgm .ppm .pbm .bmp .tif .tiff .gif .webp", 16 * MB, ranged=True
)
_MARKET = Format(".mtx", _MARKET_BYTES, variables="sparse.market:market_variables", streamed=True)
TEN_X = Format("", _MARKET_BYTES, "sparse.tenx:read_10x", companions="sparse.tenx:name_files")
ZARR = Format(".zarr", 0, "arrays.zarr:read_zarr", "arrays.zarr:zarr_variables")
_LINKED = "arrays.hdf5:linked_files"
_FILES = [
    TEXT,
    PARQUET,
    Format(".xlsx .xlsm .xls .ods", _ARROW_BYTES, "excel:read_excel"),
    Format(".sav .zsav .dta", _PANDAS_BYTES, "readstat:read_statistics"),
    Format(".arff", _PANDAS_BYTES, "arff:read_arff", streamed=True),
    Format(".svm .libsvm .svmlight", _SKLEARN_BYTES, "sparse.libsvm:read_libsvm", streamed=True),
    Format(".gct", _ARROW_BYTES, "gct:read_gct", streamed=True),
    Format(
        ".bed",
        0,
        "genotypes.plink:read_plink",
        companions="genotypes.plink:name_files",
        ranged=True,
    ),
    Format(".npy", 0, variables="arrays.numpy:npy_variables", ranged=True),
    Format(".npz", 0, variables="arrays.numpy:npz_variables"),
    Format(".mat", _HDF5_BYTES, variables="arrays.matlab:matlab_variables", companions=_LINKED),
    Format(
        ".h5 .hdf5 .hdf .he5 .h5ad",
        _HDF5_BYTES,
        variables="arrays.hdf5:hdf5_variables",
        companions=_LINKED,
        ranged=True,
    ),
    Format(
        ".nc .nc4 .cdf",
        _HDF5_BYTES,
        variables="arrays.netcdf:netcdf_variables",
        companions=_LINKED,
        ranged=True,
    ),
    _MARKET,
    IMAGE,
]
_BY_EXTENSION = {name: format for format in _FILES for name in format.extensions.split()}
_PLINK_OPTIONS = {".pgen": "--pfile", ".vcf": "--vcf", ".bcf": "--bcf"}


def companions(path: Path) -> list[Path]:
    """The files that are read with this one, such as those that HDF5 links lead to."""
    format = find_format(path) if path.is_file() else None
    return list(resolve(format.companions)(path)) if format and format.companions else []


def named_format(suffix: str) -> Format | None:
    return _BY_EXTENSION.get(suffix.lower())


def format_of_file(file: Path) -> Format | None:
    format = _BY_EXTENSION.get(suffix := extension(file))
    packed = format is not None and not format.streamed and suffix != file.suffix.lower()
    if format is _MARKET and is_sample(file):
        return TEN_X
    if format and not packed:
        return format
    found = _format_of_contents(file)
    if packed and not found:
        raise DataError(f"{file} cannot be read while it is compressed. Unpack it first.")
    return found


def _format_of_contents(file: Path) -> Format | None:
    """For a name that shows no format, as those of Hive's and Hadoop's parts do not."""
    if file.name.lower().endswith(".zarr.zip") or holds_store(file):
        return ZARR
    content = content_of(file)
    if content is None or (file.suffix and not extension(file)):  # plain or compressed text
        start = head(file) if is_part(file) else b""
        return TEXT if start and (content or b"\0" not in start) else None
    format = _BY_EXTENSION.get(content.extension)
    # Loom is HDF5 and a camera's raw file is TIFF, but their names say that they are more.
    return format if format is PARQUET or not file.suffix else None


def is_part(file: Path) -> bool:
    """Whether it is named as a part of a table with no extension: part-00000, or 000001_0."""
    return not extension(file) and bool(re.match(r"part-|\d", file.name))


def find_format(path: Path) -> Format | None:
    """The format of a file or store, or None for an unknown file or a plain folder."""
    if is_remote(path) and is_store(path):
        return ZARR
    if not path.is_dir():
        return format_of_file(path)
    if zarr_metadata(path):
        return ZARR
    if len(matrices_in(path)) == 1:
        return TEN_X
    return ZARR if path.suffix.lower() == ".zarr" else None


def is_store(url: AnyPath) -> bool:
    """Whether a URL is a Zarr store, which is read where it is."""
    if url.suffix.lower() == ".zarr":
        return True
    return extension(url) not in _BY_EXTENSION and zarr_metadata(url) is not None


def format_of(path: Path) -> Format:
    if (format := find_format(path)) is None:
        raise unknown_format(path)
    return format


def unknown_format(file: Path) -> DataError:
    if option := _PLINK_OPTIONS.get(extension(file)):
        return DataError(
            f"{file}: dimpipe reads genotypes from .bed or VCF Zarr. Convert it first, as with "
            f'"plink2 {option} ... --make-bed".'
        )
    known = " ".join([*_BY_EXTENSION, ".zarr", ".zarr.zip"])
    if content := content_of(file):
        cause = f"{file} is {content.name}. {content.advice}."
    else:
        cause = f"{file}: its name shows no known format. Rename it, or save it as another."
    return DataError(f"{cause} dimpipe reads {known}.")


FRAME = "frames:read_frame"

# Objects in memory that carry names: the package and class of each, and its reader.
_OBJECT_READERS = {
    ("pandas", "DataFrame"): FRAME,
    ("dask.dataframe", "DataFrame"): FRAME,
    ("polars", "DataFrame"): FRAME,
    ("polars", "LazyFrame"): FRAME,
    ("pyarrow", "Table"): FRAME,
    ("pyarrow", "RecordBatch"): FRAME,
    ("anndata", "AnnData"): "arrays.anndata_object:read_anndata",
    ("xarray", "DataArray"): "arrays.xarray:read_xarray",
    ("xarray", "Dataset"): "arrays.xarray:read_xarray",
}


def object_reader(x: Any) -> str | None:
    """The reader of a data frame or the like. If a package is not loaded, `x` is not from it."""
    for (package, name), reader in _OBJECT_READERS.items():
        if isinstance(x, getattr(sys.modules.get(package), name, ())):
            return reader
    return None
