"""Parses an input once into a Zarr store that later jobs read quickly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from dimpipe.data.dataset import Dataset
from dimpipe.engine.progress import Silent
from dimpipe.engine.rows import collect
from dimpipe.engine.session import using
from dimpipe.errors import JobError
from dimpipe.io.dispatch import PathLike, open_request
from dimpipe.io.files import input_paths
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.io.sparse.sorting import ENTRIES_AT_ONCE
from dimpipe.job.config.document import Document
from dimpipe.job.config.overrides import overridden
from dimpipe.job.resources import job_session
from dimpipe.params import Location, Section, Size
from dimpipe.result.atomic import atomic_path, check_free
from dimpipe.result.manifest import labelled_lines
from dimpipe.result.rows import save_labels, save_rows
from dimpipe.storage.zarr.writing import create_array, save_array


class _Conversion(Section, title="convert"):
    input: Input
    output: Location
    memory: Size | None = None


def convert(
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
) -> str:
    """Write a store laid out as `data.zarr` is, and describe it. Missing values are kept."""
    document = Document("convert", {"input": {"path": data}, "output": output})
    task = overridden(document, overrides, ["input", "memory"]).validated(_Conversion)
    path = Path(task.output)
    if path.suffix.lower() != ".zarr":
        raise JobError(f"{path}: convert writes Zarr. Leaf the name with .zarr.")
    check_free(path, input_paths(task.input), overwrite=overwrite, store=True)
    with atomic_path(path) as draft, job_session(task.memory), using(scratch=draft.parent):
        rows = open_request(Request(task.input, once=True)).allowing_missing()
        save = _save_sparse if rows.sparse else save_rows
        save(rows, draft)
    lines = [("output", f"{path}: {rows.describe()}")]
    return labelled_lines(lines + [("notice", notice) for notice in rows.notices])


def _save_sparse(data: Dataset, path: Path) -> None:
    """Write CSR rows as AnnData does: a group of `data`, `indices` and `indptr`."""
    root = zarr.create_group(path)
    rows, width = data.shape
    about = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [rows, width]}
    group = root.create_group("X", attributes=about)
    index_dtype = np.min_scalar_type(-max(width, 2**30))  # int32, or int64 if need be
    chunks = (ENTRIES_AT_ONCE // 4,)
    values = create_array(group, "data", (0,), data.dtype, chunks, ("entry",), compress=True)
    indices = create_array(group, "indices", (0,), index_dtype, chunks, ("entry",), compress=True)
    indptr = np.zeros(rows + 1, np.int64)
    stored_per_row = data.source.shape[1] * (data.density or 0)
    height = max(round(2 * ENTRIES_AT_ONCE / (stored_per_row + 1)), 1)
    for top in range(0, rows, height):
        inside = np.zeros(rows, bool)
        inside[top : top + height] = True
        with using(progress=Silent()):
            band = collect(data.select_rows(inside))
        indptr[top : top + height + 1] = indptr[top] + band.indptr
        values.append(band.data)
        indices.append(band.indices)
    save_array(group, "indptr", indptr, ("edge",))
    save_labels(data, root)
