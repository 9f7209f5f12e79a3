"""Counts from 10x Genomics: a Matrix Market file with its lists of names, or one HDF5 file."""

import io
import posixpath
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np

from dimpipe.data.annotations import Annotation
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.io.arrays.container import read_container
from dimpipe.io.arrays.variable import Variable
from dimpipe.io.files import open_stream
from dimpipe.io.request import Request
from dimpipe.io.sparse.tenx_files import matrices_in, names_beside

# Scanpy's names for the columns of features.tsv, and where Cell Ranger 3 and 2 keep them in HDF5.
_VAR = {
    "gene_ids": ("features/id", "genes"),
    "gene_symbols": ("features/name", "gene_names"),
    "feature_types": ("features/feature_type",),
}


def read_10x(path: Path, request: Request) -> Dataset:
    """A sample's folder or matrix, with a row for each cell. The file has one for each gene."""
    from dimpipe.io.sparse.market import market_variable

    matrix = matrices_in(path)[0] if path.is_dir() else path
    files = names_beside(matrix)
    if lacking := [role for role in ("barcodes", "features") if role not in files]:
        raise DataError(f"{matrix} has no {lacking[0]}.tsv beside it. Put it there.")
    counts = market_variable(matrix, flipped=True)
    cells, features = counts.shape
    variables = {"barcodes": _columns(files["barcodes"], cells)[0]}
    var = dict(zip(_VAR, _columns(files["features"], features), strict=False))
    variables |= var
    keys = {name: name for name in var}
    _describe(variables, "", counts, "barcodes", keys)
    data = read_container(str(path), variables, request)
    if request.options.transpose:
        notice = f'{path}: 10x data has cells as rows, so "transpose" makes them columns.'
        return data.with_notices(notice)
    return data


def name_files(matrix: Path) -> list[Path]:
    return list(names_beside(matrix).values())


def describe_hdf5_counts(variables: dict[str, Variable], key: str) -> None:
    """Give the matrix that a group stands for the names and annotations that lie in the group."""
    places = {name: [posixpath.join(key, at) for at in where] for name, where in _VAR.items()}
    var = {name: at for name, where in places.items() for at in where if at in variables}
    features = posixpath.join(key, "features")
    for other, variable in variables.items():  # such as the genome, or an antibody's sequence
        folder, name = posixpath.split(other)
        tag = folder == features and not name.startswith("_") and other not in var.values()
        if tag and variable.length == variables[key].shape[1]:
            var[name] = other
    _describe(variables, key, variables[key], posixpath.join(key, "barcodes"), var)


def _describe(
    variables: dict[str, Variable], key: str, counts: Variable, barcodes: str, var: dict[str, str]
) -> None:
    names = {"ids": barcodes} | ({"columns": var["gene_ids"]} if "gene_ids" in var else {})
    usual = {}
    if at := var.get("feature_types"):
        variables[at] = replace(variables[at], annotation=partial(_category, variables[at]))
        usual = {"feature_types": "Gene Expression"}
    variables[key] = replace(counts, label_keys=names, var=var, usual=usual, is_main=True)


def _category(texts: Variable) -> Annotation:
    values = np.asarray(texts.values()).tolist()
    return Annotation.category(values, sorted(set(values)))


def _columns(path: Path, count: int) -> list[Variable]:
    """The columns of a file of barcodes or features."""
    with open_stream(path) as (stream, _):
        rows = list(filter(str.strip, io.TextIOWrapper(stream, "utf-8-sig", "replace")))
    if len(rows) != count:
        raise DataError(
            f"{path} has {len(rows):,} lines, but the matrix beside it needs {count:,} names. "
            "Remove any header, and check that both files are of one sample."
        )
    tabs = set(map(methodcaller("count", "\t"), rows))
    width = min(tabs, default=0) + 1
    if len(tabs) > 1:  # as when only peaks are followed by their places in the genome
        rows = ["\t".join(row.split("\t")[:width]) for row in rows]
    cells = "\t".join(rows).split("\t")
    columns = (np.array(list(map(str.strip, cells[at::width])), object) for at in range(width))
    return list(map(Variable.of, columns))
