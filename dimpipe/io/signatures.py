"""What a file holds, by its first bytes, for when its name does not say or is wrong."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_HEAD_BYTES = 512
_SAVE_TABLE = "Save it as Parquet or CSV"
_SAVE_ARRAY = "Save it as Zarr, NetCDF-4 or NPY"
_SAVE_IMAGE = "Save it as PNG or TIFF"
_UNPACK = "Unpack it first"


@dataclass(frozen=True)
class Content:
    """A kind of file. Its signature must not match text: PAR1 and ORC1 are also genes."""

    name: str
    signature: bytes
    extensions: str = ""
    """The names under which a reader takes it, the usual one first."""
    remedy: str = ""
    """What to do, if renaming the file will not help."""

    @property
    def extension(self) -> str:
        """The name of the format that reads it, or "" if its first bytes cannot settle that."""
        return "" if self.remedy else self.extensions.split()[0]

    @property
    def advice(self) -> str:
        return self.remedy or f"Rename it to end in {self.extension}"


_CONTENTS = (
    Content("a Parquet file", rb"PAR1\x15", ".parquet .pq .parq"),
    Content("an NPY file", rb"\x93NUMPY", ".npy"),
    Content("a MATLAB file", rb"MATLAB \d\.\d MAT-file", ".mat"),
    Content("an HDF5 or NetCDF-4 file", rb"\x89HDF\r\n", ".h5 .hdf5 .hdf .he5 .h5ad .nc .nc4 .cdf"),
    Content("a NetCDF file", rb"CDF[\x01\x02\x05]", ".nc .nc4 .cdf"),
    Content("a Matrix Market file", rb"%%MatrixMarket", ".mtx"),
    Content(
        "a LIBSVM file",
        # A label, and then only pairs of index and value, which are not all times of day.
        rb"(#[^\n]*\n)*[-+]?[\d.]+( qid:\d+)?(?!( \d\d?:\d\d)+\s*\n)"
        rb"( \d+:[-+.\de]+)+( *\r?\n| ?\d*:?\Z)",
        ".svm .libsvm .svmlight",
    ),
    Content("a PNG image", rb"\x89PNG\r\n", ".png"),
    Content("a JPEG image", rb"\xff\xd8\xff", ".jpg .jpeg .jfif .jpe"),
    Content("a TIFF image", rb"II[*+]\0|MM\0[*+]", ".tif .tiff"),
    Content("a WebP image", rb"RIFF.{4}WEBP", ".webp"),
    Content("a gzip archive", rb"\x1f\x8b\x08", ".gz", _UNPACK),
    Content("a bzip2 archive", rb"BZh\d1AY&SY", ".bz2", _UNPACK),
    Content("an xz archive", rb"\xfd7zXZ\0", ".xz", _UNPACK),
    Content("a zip archive", rb"PK\x03\x04", ".zip .npz .xlsx .xlsm .ods", _UNPACK),
    Content(
        "a zstd, LZ4 or Snappy archive", rb"\(\xb5/\xfd|\x04\"M\x18|\xff\x06\0\0sNaPpY", "", _UNPACK
    ),
    Content("a tar, 7z or RAR archive", rb".{257}ustar(\0| +\0)|7z\xbc\xaf|Rar!\x1a", "", _UNPACK),
    Content("an encrypted Parquet file", rb"PARE(?=.{0,32}\0)", "", "Decrypt it first"),
    Content("an Arrow or Feather file", rb"ARROW1\0|FEA1(?=.{0,32}\0)", "", _SAVE_TABLE),
    Content("an ORC file", rb"ORC(?=.{0,32}[\0-\x08])", "", _SAVE_TABLE),
    Content("an Avro file", rb"Obj\x01", "", _SAVE_TABLE),
    Content("a SQLite or DuckDB database", rb"SQLite format 3\0|.{8}DUCK.\0", "", _SAVE_TABLE),
    Content("a file of R's", rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]", "", _SAVE_TABLE),
    Content("a SAS file", rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}", "", _SAVE_TABLE),
    Content("a pickle, which could run code", rb"\x80[\x02-\x05]", "", "Save it as Parquet or NPY"),
    Content("an HDF4 file", rb"\x0e\x03\x13\x01", "", 'Convert it with "h4toh5"'),
    Content(
        "a file in NASA's CDF, not NetCDF", rb"\xcd\xf3\0\x01|\xcd\xf2\x60\x02", "", _SAVE_ARRAY
    ),
    Content("a GRIB file", rb"GRIB.{3}[\x01\x02]", "", _SAVE_ARRAY),
    Content("a FITS file", rb"SIMPLE  = {20}T", "", _SAVE_ARRAY),
    Content("a NIfTI file", rb".{344}n\+1\0|.{4}n\+2\0", "", _SAVE_ARRAY),
    Content(
        "a text file of Octave's", rb"# Created by Octave", ".txt .dat .csv", "Save it with -v7"
    ),
    Content("a DICOM image", rb".{128}DICM\x02\0", "", _SAVE_IMAGE),
    Content("a HEIC or AVIF image", rb"\0.{3}ftyp(hei[cx]|mif1|avif)", "", _SAVE_IMAGE),
    Content(
        "a JPEG 2000 or JPEG XL image", rb"\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51", "", _SAVE_IMAGE
    ),
    Content(
        "a Git LFS pointer, not the data",
        rb"version https://git-lfs",
        remedy='Run "git lfs pull"',
    ),
    Content(
        "a web page",
        rb"\s*<(?i:!doctype html|html|table[ >])",
        remedy="Download the file itself, or save the page's table as CSV",
    ),
)

# Instruments save text as .xls, and MATLAB's "save -ascii" as .mat.
_NEVER_TEXT = (".xls", ".xlsx", ".ods", ".parquet", ".mat", ".npy", ".h5", ".nc", ".sav", ".dta")
_LINES = re.compile(rb"[\t -\xff]+[\r\n][\t\r\n -\xff]+")


def head(path: Path) -> bytes:
    """The first bytes of a regular file. A pipe or a broken link has none."""
    if not path.is_file():
        return b""
    with path.open("rb", buffering=0) as file:
        return file.read(_HEAD_BYTES)


def content_of(path: Path) -> Content | None:
    found = _signatures().match(head(path))
    return _CONTENTS[int(str(found.lastgroup)[1:])] if found else None


@cache
def _signatures() -> re.Pattern[bytes]:
    """All in one pattern, since a folder may have thousands of files."""
    named = (b"(?P<_%d>%s)" % (at, one.signature) for at, one in enumerate(_CONTENTS))
    return re.compile(b"|".join(named), re.DOTALL)


def misnamed(path: Path) -> str:
    """What a file holds and what to do, if its name says otherwise; or else nothing."""
    content = content_of(path)
    if content is None and path.suffix.lower() in _NEVER_TEXT and _LINES.fullmatch(head(path)):
        return f"{path} is plain text, whatever its name says. If it is a table, rename it to .csv."
    if content is None or path.suffix.lower() in content.extensions.split():
        return ""
    return f"{path} is {content.name}, whatever its name says. {content.advice}."
