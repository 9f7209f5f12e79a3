"""Parses an input once into a Zarr store that later jobs read quickly."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dimpipe.errors import JobError
from dimpipe.io.changes import Snapshot, check_unmatched
from dimpipe.io.dispatch import PathLike, open_request
from dimpipe.io.files import input_paths
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.job.arguments import Arguments
from dimpipe.job.config.job import ClusterFile
from dimpipe.params import Location
from dimpipe.result.atomic import check_free
from dimpipe.result.manifest import labelled_lines
from dimpipe.result.rows import save_rows
from dimpipe.storage.paths import as_path


class _Conversion(Arguments, title="convert"):
    input: Input
    output: Location


def convert(
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> str:
    """Write a store laid out as `data.zarr` is, and describe it. Missing values are kept."""
    task = _Conversion.of({"input": {"path": data}, "output": output}, overrides, cluster)
    path = as_path(task.output)
    if path.suffix.lower() != ".zarr":
        raise JobError(f"{path}: convert writes Zarr. End the name with .zarr.")
    check_free(path, inputs := input_paths(task.input), overwrite=overwrite, store=True)
    check_unmatched(task.input.paths, path)
    snapshot = Snapshot(inputs)
    with task.writing(path, inputs) as draft:
        rows = open_request(Request(task.input, once=True))
        if (weights := task.input.weights) in rows.source_obs:
            rows = replace(rows, own_obs=(*rows.own_obs, str(weights)))
        save_rows(rows, draft)
        snapshot.check()
    lines = [("output", f"{path}: {rows.describe()}")]
    return labelled_lines(lines + [("notice", notice) for notice in rows.notices])
