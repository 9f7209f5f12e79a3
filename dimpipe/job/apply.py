"""Transforms new rows with a fitted result."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dimpipe.core.session import reserving
from dimpipe.declare import ABSOLUTE_PATHS, Location, Section, Size
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config import ClusterFile, use_cluster_file
from dimpipe.job.document import Document
from dimpipe.job.overrides import override
from dimpipe.job.record import Recording, Result
from dimpipe.job.reuse import open_like
from dimpipe.readers.dispatch import input_paths
from dimpipe.readers.options import Input
from dimpipe.result.files import check_free
from dimpipe.result.manifest import find_manifest, read_manifest
from dimpipe.result.model import load_steps
from dimpipe.result.rows import DATA, save_rows
from dimpipe.store.places import place

PathLike = str | os.PathLike[str]


class Application(Section, title="apply"):
    model: Location
    input: Input
    output: Location
    memory: Size | None = None
    cluster: Cluster = None


def apply(
    result: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> Result:
    """Write the transformed rows to `output/data.zarr`, or to `output` if it ends in `.parquet`.

    `overrides` set `memory` and `input.*`.
    """
    document = Document("apply", {"model": result, "input": {"path": data}, "output": output})
    use_cluster_file(document, cluster)
    for address, value in (overrides or {}).items():
        override(document, address, value, ["input", "memory", "cluster"])
    task = document.validated(Application)
    if Path(task.output).suffix.lower() == ".parquet":
        return _apply_to_parquet(task, overwrite)
    return _apply(task, overwrite)


def _apply_to_parquet(task: Application, overwrite: bool) -> Result:
    """By way of a hidden result, so that the work is spread and resumed as for any other."""
    from dimpipe.result.export import export

    path = Path(task.output)
    check_free(path, [Path(task.model), *input_paths(task.input)], overwrite=overwrite)
    folder = path.with_name(f".{path.name}.dimpipe-unfinished")
    # Only a finished one needs replacing: an unfinished one is left to be resumed.
    finished = find_manifest(folder) is not None
    result = _apply(task.model_copy(update={"output": str(folder)}), finished)
    export(folder, path, overwrite=overwrite)
    shutil.rmtree(folder)
    return Result(path, result.manifest | {"entries": ["Parquet"]})


def _apply(task: Application, overwrite: bool) -> Result:
    pipeline = load_steps(task.model)
    training = read_manifest(place(task.model))["job"]["input"]
    work = task.model_dump(
        mode="json", exclude={"memory", "cluster", "output"}, context=ABSOLUTE_PATHS
    )
    recording = Recording(task.output, [place(task.model), *input_paths(task.input)], work)
    if earlier := recording.earlier_result(overwrite=overwrite):
        return earlier
    with recording.writing(task.memory, task.cluster) as draft:
        new = open_like(task.input, training, pipeline[0].features)
        recording.start_workers()
        rows = pipeline.transform(new)
        with reserving(pipeline.model_bytes):
            save_rows(rows, draft / DATA)
        return recording.finish(
            recording.describe(task.model_dump(mode="json"), new, pipeline, rows)
        )
