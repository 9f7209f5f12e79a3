"""VCF Zarr, as bio2zarr and sgkit write it. Its arrays have a row for each variant."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array, Workspace
from dimpipe.data.annotations import Annotation, Annotations, Kind
from dimpipe.data.dataset import Dataset
from dimpipe.data.variants import UNKNOWN
from dimpipe.errors import DataError
from dimpipe.io.arrays.variable import Variables
from dimpipe.io.genotypes.variants import BYTES_PER_VARIANT, genotypes, variant_names, variant_table
from dimpipe.io.request import Request, check_memory
from dimpipe.storage.calls import NO_CALL, Calls
from dimpipe.storage.flat import Coding, Transposed, decoded, flat_source
from dimpipe.storage.labels import as_text
from dimpipe.storage.source import Source, Tile, check_matrix
from dimpipe.storage.stored import Stored
from dimpipe.storage.zarr.source import read_whole
from dimpipe.storage.zarr.stores import open_zarr
from dimpipe.units import counted

CALLS = "call_genotype"
_DOSAGES = ("call_dosage", "call_DS")
_REQUIRED = ("sample_id", "variant_contig", "variant_position", "variant_allele")
_IN_VARIANT_TABLE = (*_REQUIRED, "variant_id", "variant_id_mask")
_MISSING, _FILL = -1, -2
_MOST_PLOIDY = 127
# Calls counted at once, so that the temporary arrays stay in cache.
_SLAB_CALLS = 2**16


def call_array(variables: Variables, request: Request) -> str | None:
    """The array of calls to read, or None if the store or the chosen array is something else."""
    key = (request.array(variables) or CALLS).strip("/")
    if key not in variables or not key.startswith("call_") or "sample_id" not in variables:
        return None
    return key if len(variables[key].shape) == (3 if key == CALLS else 2) else None


def read_vcf_zarr(path: Path, variables: Variables, key: str, request: Request) -> Dataset:
    """Counts of the alternate alleles; or another field with one value for each call."""
    name, calls, root = f"{path}/{key}", variables[key], open_zarr(path)
    _check_arrays(path, variables, key)
    check_memory(f"{path}: reading its variants", BYTES_PER_VARIANT * calls.shape[0])
    stored = request.for_many_passes(calls.open())
    var = _variants(path, root, variables)
    several = sum("," in alleles for alleles in var["counted_allele"].decoded())
    ploidy = variables[CALLS].shape[-1] if CALLS in variables else 2
    if ploidy != 2:
        var |= Annotations({"ploidy": Annotation(np.full(calls.shape[0], ploidy))})
    var = _fields(path, variables, "variant_", calls.shape[0]) | var
    obs = _fields(path, variables, "sample_", calls.shape[1])
    ids = as_text(np.asarray(variables["sample_id"].values()))
    if key == CALLS:
        source: Source = Calls(_Counts(stored, name))
    else:
        gaps = (_MISSING, _FILL) if stored.dtype.kind == "i" else ()
        source = decoded(Transposed(flat_source(stored, name)), Coding(gaps))
    names = variant_names(var)
    if key not in (CALLS, *_DOSAGES):  # a depth, say, belongs to no allele and is never flipped
        var = var.only([field for field in var if field != "counted_allele"])
    data = genotypes(source, ids, names, obs, var, request)
    if not several or key != CALLS:
        return data
    notice = f"{name}: at {counted(several, 'variant')}, several alternate alleles count as one."
    return data.with_notices(notice)


def _check_arrays(path: Path, variables: Variables, key: str) -> None:
    calls = variables[key]
    for needed in (*_REQUIRED, *{"variant_id"} & variables.keys()):
        length = calls.shape[1 if needed == "sample_id" else 0]
        shape = variables[needed].shape if needed in variables else ()
        if shape[:1] != (length,) or len(shape) != (2 if needed == "variant_allele" else 1):
            raise DataError(
                f'{path}: VCF Zarr needs "{needed}", with {length:,} entries to go with "{key}". '
                "Write the store again."
            )
    alleles = calls.dtype.kind == "i" and 0 < calls.shape[-1] <= _MOST_PLOIDY
    if calls.stored is None or (key == CALLS and not alleles):
        raise DataError(
            f'{path}: "{key}" holds {calls.dtype} {calls.shape}. Choose another "array".'
        )


def _variants(path: Path, root: Any, variables: Variables) -> Annotations:
    def whole(key: str) -> Array:
        # bio2zarr stores no chunk of zeros, and all of the first contig is zeros.
        if (stored := variables[key].stored) and key != "variant_contig":
            return stored().whole()
        values = read_whole(root[key], f"{path}/{key}")
        return values if stored else as_text(values)

    alleles, contigs = whole("variant_allele"), whole("variant_contig")
    names = whole("contig_id") if "contig_id" in variables else root.attrs.get("contigs", [])
    if contigs.dtype.kind not in "iu" or ((contigs < 0) | (contigs >= len(names))).any():
        raise DataError(f'{path}: "contig_id" lacks some of its contigs. Write the store again.')
    # Sorted, so that another store matches if it has the same alleles in another order.
    alternates = [",".join(sorted(filter(None, row))) for row in alleles[:, 1:].tolist()]
    ids = whole("variant_id") if "variant_id" in variables else np.full(len(contigs), UNKNOWN)
    return variant_table(
        as_text(ids),
        np.array(names, object)[contigs],
        whole("variant_position"),
        np.array(alternates, object),
        alleles[:, 0],
    )


def _fields(path: Path, variables: Variables, prefix: str, length: int) -> Annotations:
    """The other vectors about the variants or the samples, under their own names."""
    by_type: dict[str, Kind] = {"b": "category", "i": "number", "u": "number", "f": "number"}
    kinds = {
        key: by_type.get(variable.dtype.kind, "text")
        for key, variable in sorted(variables.items())
        if key.startswith(prefix) and key not in _IN_VARIANT_TABLE and variable.shape == (length,)
    }
    return Annotations.lazy(kinds, partial(_opened, path))


def _opened(path: Path, keys: Sequence[str]) -> dict[str, Annotation]:
    root: Any = open_zarr(path)
    fields = {}
    for key in keys:
        values = read_whole(root[key], f"{path}/{key}")
        if values.dtype.kind not in "biuf":
            texts = as_text(values)
            values = np.where(np.isin(texts, (UNKNOWN, "")), np.array(None), texts)
        elif values.dtype.kind == "i" and key.startswith("variant_"):
            values = np.ma.masked_where(np.isin(values, (_MISSING, _FILL)), values)
        fields[key] = Annotation.of(values)
    return fields


class _Counts(Source):
    """How many of each call's alleles are not the reference."""

    dtype = np.dtype(np.int8)

    def __init__(self, calls: Stored, name: str) -> None:
        self.calls, self.name, self.ploidy = calls, name, calls.shape[2]
        self.shape = check_matrix(name, (calls.shape[1], calls.shape[0]), self.dtype)
        self.chunk_shape = calls.chunks[1], calls.chunks[0]
        self.read_rate = calls.read_rate / (2 * self.ploidy)

    def read(self, tile: Tile, workspace: Workspace) -> Array:
        counts = workspace.array("counts", tile.shape[::-1], self.dtype)
        first, length = tile.columns.start, self.chunk_shape[1]
        for start in range(first - first % length, tile.columns.stop, length):
            variants = slice(max(start, first), min(start + length, tile.columns.stop))
            calls = self.calls.read((variants, tile.rows, slice(0, self.ploidy)), workspace)
            _count(calls, counts[variants.start - first : variants.stop - first])
        return counts.T

    def tile_bytes(self, rows: int, columns: int) -> int:
        calls = rows * min(columns, self.chunk_shape[1]) * self.ploidy * self.calls.dtype.itemsize
        return rows * columns + calls + self.calls.decoding_bytes + 32 * max(_SLAB_CALLS, rows)

    def describe_row(self, row: int) -> str:
        return f"sample {row:,}"


def _count(calls: Array, out: Array) -> None:
    step = max(_SLAB_CALLS // calls.shape[1], 1)
    for start in range(0, len(calls), step):
        slab, target = np.ascontiguousarray(calls[start : start + step]), out[start : start + step]
        if slab.itemsize == 1 and slab.shape[2] == 2:
            _diploid_counts().take(slab.view(np.uint16)[..., 0], out=target, mode="clip")
        else:
            target[...] = _counts(slab)


def _counts(calls: Array) -> Array:
    """A call with fewer alleles than the rest is scaled up, as PLINK does a male's X."""
    alternate, called = (calls > 0).sum(axis=-1), (calls >= 0).sum(axis=-1)
    counts, remainder = np.divmod(alternate * calls.shape[-1], np.maximum(called, 1))
    missing = (calls == _MISSING).any(axis=-1) | (called == 0) | (remainder > 0)
    return np.where(missing, NO_CALL, counts).astype(np.int8)


@cache
def _diploid_counts() -> Array:
    """The count for every pair of one-byte alleles: a look-up is far quicker than `_counts`."""
    return _counts(np.arange(2**16, dtype=np.uint16).view(np.int8).reshape(-1, 2))
