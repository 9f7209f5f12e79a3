"""The formats that can be read, and how a path shows which it is in."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from dimpipe.errors import DataError
from dimpipe.io.files import extension
from dimpipe.units import MB

_ARROW_BYTES, _HDF5_BYTES = 64 * MB, 24 * MB


@dataclass(frozen=True, eq=False)
class Format:
    """Its functions are named as `module.function`, and imported when a file needs them."""

    extensions: str
    reader: str = ""
    """Takes a path and a request, and returns a Dataset."""
    variables: str = ""
    """For a container: takes the same, and returns its arrays."""
    library_bytes: int = 0
    """What its library adds to the process."""


def function(name: str) -> Any:
    module, attribute = name.rsplit(".", 1)
    return getattr(import_module(f"dimpipe.io.{module}"), attribute)


TEXT = Format(".csv .tsv .txt .dat .data .tab .psv", "csv.reader.read_text", "", _ARROW_BYTES)
IMAGE = Format(".png .jpg .jpeg .pgm .ppm .pbm .bmp .tif .tiff .gif .webp", library_bytes=16 * MB)
_MARKET = Format(".mtx", variables="sparse.market.market_variables", library_bytes=64 * MB)
ZARR = Format(".zarr", "arrays.zarr.read_zarr", "arrays.zarr.zarr_variables")
_TEN_X = Format("", "sparse.market.read_10x", library_bytes=64 * MB)
_FILES = [
    TEXT,
    Format(".parquet .pq .parq", "parquet.reader.read_parquet", "", _ARROW_BYTES),
    Format(".xlsx .xlsm", "excel.read_excel", "", _ARROW_BYTES),
    Format(".npy", variables="arrays.numpy.npy_variables"),
    Format(".npz", variables="arrays.numpy.npz_variables"),
    Format(".mat", "", "arrays.matlab.matlab_variables", _HDF5_BYTES),
    Format(".h5 .hdf5 .hdf .he5 .h5ad", "", "arrays.hdf5.hdf5_variables", _HDF5_BYTES),
    Format(".nc .nc4 .cdf", "", "arrays.netcdf.netcdf_variables", _HDF5_BYTES),
    _MARKET,
    IMAGE,
]
_BY_EXTENSION = {name: format for format in _FILES for name in format.extensions.split()}


def format_of_file(file: Path) -> Format | None:
    format = _BY_EXTENSION.get(suffix := extension(file))
    if format not in (None, TEXT, _MARKET) and suffix != file.suffix.lower():
        raise DataError(f"{file} cannot be read while it is compressed. Unpack it first.")
    return format


def find_format(path: Path) -> Format | None:
    """None for an unknown file, and for a folder that only holds other files."""
    if not path.is_dir():
        return format_of_file(path)
    if any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup")):
        return ZARR
    if len(list(path.glob("*matrix.mtx*"))) == 1:
        return _TEN_X
    return ZARR if path.suffix.lower() == ".zarr" else None


def format_of(path: Path) -> Format:
    format = find_format(path)
    if format is None:
        usual = ", ".join(one.extensions.split()[0] for one in (*_FILES, ZARR))
        raise DataError(
            f"{path}: its name does not show a format that dimpipe reads. Save it as, or rename "
            f"it to, one of {usual}."
        )
    return format
