"""PLINK's `.bed`, read in place, with its variants from `.bim` and its samples from `.fam`."""

import io
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from dimpipe.arrays.core import FLOAT32, Array, Workspace
from dimpipe.data.annotations import Annotation, Annotations
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.genotypes.variants import genotypes, variant_names, variant_table
from dimpipe.io.request import Request, check_memory
from dimpipe.storage.calls import NO_CALL, Calls
from dimpipe.storage.paths import is_remote
from dimpipe.storage.source import Loader, Source, Tile
from dimpipe.storage.stored import RawArray

_MAGIC, _BY_VARIANT = b"\x6c\x1b", b"\x01"
_BIM = "chromosome:O variant_id:O centimorgans:f8 position:f8 allele_1:O allele_2:O"
_FAM = "family:O sample:O father:O mother:O sex:O phenotype:O"
# Memory for each byte of a .bim or .fam, while its cells are Python strings.
_BYTES_PER_BYTE = 12

# A byte holds four calls, the first in its lowest bits.
_SHIFTS = np.array([0, 2, 4, 6], np.uint32)
_CODES = np.arange(256)[:, None] >> _SHIFTS & 3
_COUNTS = np.array([2, NO_CALL, 1, 0], np.int8)[_CODES]
_FLOATS = np.array([2, np.nan, 1, 0], FLOAT32)[_CODES]
_CALLED, _UNCALLED = np.nan_to_num(_FLOATS), np.isnan(_FLOATS).astype(FLOAT32)
# Bytes unpacked at once. NumPy turns each into an index of eight, and these should stay in cache.
_SLAB_BYTES = 2**16
# Up to this length, to read a variant's whole record is quicker than to seek a part of it.
_SHORT_RECORD = 2**13
# Each band of rows is a sweep over the whole file, so a pass by rows makes only about this many.
_SWEEPS, _LOWEST_BAND, _HIGHEST_BAND = 16, 256, 4096


def read_plink(path: Path, request: Request) -> Dataset:
    """Counts of each variant's first allele, as PLINK's `--recode A` gives them."""
    _check_magic(path)
    bim, fam = _table(path, ".bim", _BIM, request), _table(path, ".fam", _FAM, request)
    if not (np.abs(bim["position"]) < 2**53).all():
        raise DataError(f"{path.with_suffix('.bim')}: a position is out of range. Correct it.")
    packed = RawArray(path, 3, (len(bim), -(-len(fam) // 4)), np.dtype(np.uint8))
    if path.stat().st_size != 3 + packed.nbytes:
        raise DataError(
            f"{path} has {path.stat().st_size:,} bytes, but the {len(bim):,} variants of its .bim "
            f"and the {len(fam):,} samples of its .fam take {3 + packed.nbytes:,}. Copy the three "
            "files again, from one set."
        )
    source = Calls(_Bed(packed, len(fam), _COUNTS), direct=_Bed(packed, len(fam), _FLOATS))
    var = variant_table(
        bim["variant_id"], bim["chromosome"], bim["position"], bim["allele_1"], bim["allele_2"]
    )
    var |= Annotations({"centimorgans": Annotation(bim["centimorgans"].copy())})
    ids, obs = fam["sample"].copy(), _samples(fam)
    if len(set(ids)) < len(ids):  # they need differ only within a family
        ids, obs = fam["family"] + "_" + ids, obs | Annotations({"sample": Annotation(ids)})
    return genotypes(source, ids, variant_names(var), obs, var, request)


def name_files(path: Path) -> list[Path]:
    return [file for file in map(path.with_suffix, (".bim", ".fam")) if file.is_file()]


def _check_magic(path: Path) -> None:
    with path.open("rb") as file:
        magic, order = file.read(2), file.read(1)
    if magic != _MAGIC:
        raise DataError(
            f"{path} does not begin as PLINK's genotypes do. If it is a table of genomic regions, "
            "rename it to .tsv; otherwise copy it again."
        )
    if order != _BY_VARIANT:
        raise DataError(f'{path} is not stored by variant. Rewrite it with "plink --make-bed".')


def _table(bed: Path, suffix: str, fields: str, request: Request) -> Array:
    path = bed.with_suffix(suffix)
    if not path.is_file():
        raise DataError(f"{bed} cannot be read without {path.name}. Put that beside it.")
    check_memory(f"{path}: loading it", _BYTES_PER_BYTE * path.stat().st_size)
    dtype = [tuple(field.split(":")) for field in fields.split()]
    try:
        with (
            io.TextIOWrapper(path.open("rb"), request.options.encoding) as lines,
            warnings.catch_warnings(action="ignore"),  # of an empty file
        ):
            table = np.loadtxt(lines, dtype, None, usecols=range(6), ndmin=1)
    except ValueError as error:
        names = ", ".join(name for name, _ in dtype)
        raise DataError(
            f"{path}: {str(error).rstrip('.')}. Each line should hold {names}. Correct it."
        ) from None
    if not len(table):
        raise DataError(f"{path} is empty. Copy it again.")
    return table


def _samples(fam: Array) -> Annotations:
    obs = {"family": Annotation(fam["family"].copy())}
    for parent in ("father", "mother"):
        obs[parent] = Annotation(np.where(fam[parent] == "0", np.array(None), fam[parent]))
    sex = np.select([fam["sex"] == "1", fam["sex"] == "2"], [0, 1], -1).astype(np.int8)
    obs["sex"] = Annotation(sex, np.array(["male", "female"], object))
    obs["phenotype"] = _phenotype(fam["phenotype"])
    return Annotations(obs)


def _phenotype(texts: Array) -> Annotation:
    """Missing is -9; and 0 too, beside controls (1) and cases (2)."""
    absent = np.isin(texts, ["-9", "NA", "na", "nan", "NONE", "."])
    try:
        values = np.where(absent, "nan", texts).astype(float)
    except ValueError:  # PLINK 2 allows named categories
        return Annotation(np.where(absent, np.array(None), texts))
    values[values == -9] = np.nan
    if 2 in values and np.isin(values[~np.isnan(values)], (0, 1, 2)).all():
        values[values == 0] = np.nan
    return Annotation(values)


class _Bed(Source):
    """Packed calls, as the values that a `table` gives for each byte."""

    def __init__(self, packed: RawArray, samples: int, table: Array) -> None:
        self.packed, self.table, self.name, self.dtype = packed, table, packed.name, table.dtype
        self.shape, self.read_rate = (samples, packed.shape[0]), 1.5e9 * table.itemsize
        height = min(max(samples // _SWEEPS // 4 * 4, _LOWEST_BAND), _HIGHEST_BAND)
        self.chunk_shape = height, max(_SLAB_BYTES // packed.shape[1], 1)

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        """Whole rows come in row-major order, and other tiles in column-major, as blocks do."""
        (height, width), skipped = tile.shape, tile.rows.start % 4
        fours = -(-(skipped + height) // 4)
        if width == self.shape[1]:
            values = self._by_sample(tile, fours, workspace)
        else:
            by_variant = workspace.array("tile", (width, fours, 4), self.dtype)
            for variants, slab in self._slabs(tile, workspace):
                self._unpack(slab, by_variant[variants])
            values = by_variant.reshape(width, -1).T
        return values[skipped : skipped + height, :width]

    def _by_sample(self, tile: Tile, fours: int, workspace: Workspace) -> Array:
        """Transposes the calls while they are still packed, and so sixteen times smaller."""
        words = workspace.array("packed", (fours, 1, -(-tile.shape[1] // 4)), "<u4")
        for variants, slab in self._slabs(tile, workspace):
            words.view(np.uint8)[:, 0, variants] = slab.T
        values = workspace.array("tile", (fours, 4, words.shape[2], 4), self.dtype)
        step = max(_SLAB_BYTES // tile.shape[1], 1)
        for start in range(0, fours, step):
            # A word has a byte for each of four variants. The product moves one sample's two bits
            # from each of those into the top byte.
            codes = words[start : start + step] >> _SHIFTS[:, None] & 0x03030303
            self._unpack(codes * 0x01041040 >> 24, values[start : start + step])
        return values.reshape(4 * fours, -1)

    def _slabs(self, tile: Tile, workspace: Workspace) -> Iterator[tuple[slice, Array]]:
        """Some of the tile's variants at a time, with the bytes that hold its samples."""
        record, width = self.packed.shape[1], tile.shape[1]
        first, last = tile.rows.start // 4, -(-tile.rows.stop // 4)
        span = slice(0, record) if record <= _SHORT_RECORD else slice(first, last)
        longest = _SWEEPS * _SLAB_BYTES // (span.stop - span.start)
        step = max(min(_SLAB_BYTES // (last - first), longest), 1)
        if is_remote(self.packed.path):  # where each slab is a request
            step = width
        for start in range(0, width, step):
            stop = min(start + step, width)
            variants = slice(tile.columns.start + start, tile.columns.start + stop)
            slab = self.packed.read((variants, span), workspace.inner(-1))
            yield slice(start, stop), slab[:, first - span.start : last - span.start]

    def _unpack(self, packed: Array, out: Array) -> None:
        self.table.take(packed, axis=0, out=out, mode="clip")  # "raise" would copy `out`

    def filled(self, columns: Array, fill: Array) -> Source | None:
        worth_tables = self.shape[0] >= _FLOATS.size and (np.diff(columns) > 0).all()
        with np.errstate(over="ignore"):
            fill = fill.astype(FLOAT32)
        return _FilledBed(self, columns, fill) if worth_tables and np.isfinite(fill).all() else None

    def tile_bytes(self, rows: int, columns: int) -> int:
        unpacking = _SWEEPS * _SLAB_BYTES + 20 * max(_SLAB_BYTES, rows, columns)
        return super().tile_bytes(rows + 6, columns + 3) + rows * columns // 4 + unpacking

    def describe_row(self, row: int) -> str:
        return f"sample {row:,}"


class _FilledBed(Source):
    """Some whole variants, in the file's order. Each has its own table, which fills its gaps."""

    dtype, finite = FLOAT32, True

    def __init__(self, bed: _Bed, variants: Array, fill: Array) -> None:
        self.bed, self.name, self.variants, self.fill = bed, bed.name, variants, fill
        self.shape, self.chunk_shape = (bed.shape[0], len(variants)), (bed.shape[0], 1)

    def loader(self, tile: Tile) -> Loader:
        """A worker is sent only the tile's own variants."""
        part = _FilledBed(self.bed, self.variants[tile.columns], self.fill[tile.columns])
        return partial(part.read, Tile(tile.rows, slice(0, tile.shape[1])))

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        variants, fill = self.variants[tile.columns], self.fill[tile.columns]
        record, stored = self.bed.packed.shape[1], self.bed.packed
        values = workspace.array("tile", (len(variants), record, 4), FLOAT32)
        step = max(2 * _SLAB_BYTES // record, 1)
        edges = np.flatnonzero(np.diff((variants - variants[0]) // step, prepend=-1, append=-1))
        for start, stop in pairwise(edges.tolist()):
            own = variants[start:stop]
            span = slice(int(own[0]), int(own[-1]) + 1), slice(0, record)
            packed = stored.read(span, workspace.inner(-1))[own - own[0]]
            tables = workspace.array("tables", (len(own), *_FLOATS.shape), FLOAT32)
            np.multiply(fill[start:stop, None, None], _UNCALLED, out=tables)
            tables += _CALLED
            index = workspace.array("index", packed.shape, np.intp)
            np.add(packed, len(_FLOATS) * np.arange(len(own))[:, None], out=index)
            tables.reshape(-1, 4).take(index, axis=0, out=values[start:stop], mode="clip")
        return values.reshape(len(variants), -1).T[tile.rows]

    def tile_bytes(self, rows: int, columns: int) -> int:
        # For each byte of a slab: itself twice, its index, and at most 16 of the tables.
        return super().tile_bytes(rows + 3, columns) + 26 * max(2 * _SLAB_BYTES, rows // 4 + 1)
