"""Parses an input once into a Zarr store that later jobs read quickly."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dimpipe.engine.session import using
from dimpipe.errors import JobError
from dimpipe.io.changes import Snapshot, check_unmatched
from dimpipe.io.dispatch import PathLike, open_request
from dimpipe.io.files import input_paths
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.job.config.document import Document
from dimpipe.job.config.overrides import overridden
from dimpipe.job.resources import job_session
from dimpipe.params import Location, Section, Size
from dimpipe.result.atomic import atomic_path, check_free
from dimpipe.result.manifest import labelled_lines
from dimpipe.result.rows import save_rows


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
        raise JobError(f"{path}: convert writes Zarr. End the name with .zarr.")
    check_free(path, inputs := input_paths(task.input), overwrite=overwrite, store=True)
    check_unmatched(task.input.paths, path)
    snapshot = Snapshot(inputs)
    with atomic_path(path) as draft, job_session(task.memory), using(scratch=draft.parent):
        rows = open_request(Request(task.input, once=True))
        if (weights := task.input.weights) in rows.source_obs:
            rows = replace(rows, own_obs=(*rows.own_obs, str(weights)))
        save_rows(rows, draft)
        snapshot.check()
    lines = [("output", f"{path}: {rows.describe()}")]
    return labelled_lines(lines + [("notice", notice) for notice in rows.notices])
