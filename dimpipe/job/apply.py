"""Transforms new rows with a fitted result."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.io.dispatch import PathLike, input_paths
from dimpipe.io.options import Input
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config.document import Document
from dimpipe.job.config.job import ClusterFile, use_cluster_file
from dimpipe.job.config.overrides import overridden
from dimpipe.job.context import Recording
from dimpipe.job.new_gaps import count_gaps
from dimpipe.job.resources import budgeted
from dimpipe.job.reuse import open_like
from dimpipe.params import ABSOLUTE_PATHS, Location, Section, Size
from dimpipe.preprocessing.impute import Impute, describe_gaps
from dimpipe.preprocessing.log1p import Log1p
from dimpipe.preprocessing.normalize import Normalize
from dimpipe.preprocessing.weight import Weight
from dimpipe.result.atomic import check_free, table_format
from dimpipe.result.manifest import MANIFEST, find_manifest, read_manifest
from dimpipe.result.model import MODEL, load_steps
from dimpipe.result.rows import DATA, save_rows
from dimpipe.result.summary import Result
from dimpipe.storage.paths import AnyPath, as_path

_OF_TRAINING = "in training: "


class Application(Section, title="apply"):
    model: Location
    input: Input
    output: Location
    memory: Size | None = None
    cluster: Cluster = None

    @property
    def sources(self) -> list[AnyPath]:
        """Not the model's whole folder, in which users keep files of their own."""
        folder = as_path(self.model)
        return [folder / MODEL, folder / MANIFEST, *input_paths(self.input)]


def apply(
    result: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> Result:
    """Write the transformed rows to `output/data.zarr`, or to a file that `export` can write.

    `overrides` set `memory` and `input.*`.
    """
    document = Document("apply", {"model": result, "input": {"path": data}, "output": output})
    use_cluster_file(document, cluster)
    task = overridden(document, overrides, ["input", "memory", "cluster"]).validated(Application)
    return (_apply_to_file if table_format(task.output) else _apply)(task, overwrite)


def _apply_to_file(task: Application, overwrite: bool) -> Result:
    """By way of a hidden result, so that the work is spread and resumed as for any other."""
    from dimpipe.result.export import export

    path = Path(task.output)
    entries = [as_path(task.model) / one for one in read_manifest(as_path(task.model))["entries"]]
    check_free(path, entries + task.sources, overwrite=overwrite)
    folder = path.with_name(f".{path.name}.dimpipe-unfinished")
    # Only a finished one needs replacing: an unfinished one is left to be resumed.
    finished = find_manifest(folder) is not None
    result = _apply(task.model_copy(update={"output": str(folder)}), finished)
    with budgeted(task.memory):
        export(folder, path, overwrite=overwrite)
    shutil.rmtree(folder)
    return Result(path, result.manifest | {"entries": []})


def _apply(task: Application, overwrite: bool) -> Result:
    pipeline = load_steps(task.model)
    training = read_manifest(as_path(task.model))["job"]["input"]
    work = task.model_dump(
        mode="json", exclude={"memory", "cluster", "output"}, context=ABSOLUTE_PATHS
    )
    recording = Recording(task.output, task.sources, work)
    if earlier := recording.earlier_result(overwrite=overwrite):
        return earlier
    with recording.writing(task.memory, task.cluster) as draft:
        new = open_like(task.input, training, pipeline[0].features)
        recording.start_workers()
        with reserving(pipeline.model_bytes):
            rows, findings = _transformed(pipeline, new)
            save_rows(rows, draft / DATA)
        record = recording.describe(task.model_dump(mode="json"), new, pipeline, rows)
        for step, lines in zip(record["steps"], findings, strict=True):
            step["findings"] = lines
        record["notices"] = [*new.notices, *(_OF_TRAINING + one for one in pipeline.notices())]
        return recording.finish(record)


def _transformed(pipeline: Pipeline, data: Dataset) -> tuple[Dataset, list[list[str]]]:
    """The rows, and each step's findings: of these rows, or else marked as those of training."""
    findings = []
    for position, step in enumerate(pipeline):
        lines, given = step.findings(), data
        data = step.transform_dataset(given)
        if isinstance(step, Impute):
            lines = [describe_gaps(count_gaps(step, given, pipeline.steps[position + 1 :]))]
        elif lines and not isinstance(step, Log1p | Normalize | Weight):
            lines = [_OF_TRAINING + lines[0], *lines[1:]]
        findings.append(lines)
    return data, findings
