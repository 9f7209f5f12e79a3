"""Transforms new rows with a fitted result."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Step
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, listing
from dimpipe.io.dispatch import PathLike, open_request
from dimpipe.io.files import extension, input_paths
from dimpipe.io.options import Input
from dimpipe.io.request import Request
from dimpipe.job.cluster.config import Cluster
from dimpipe.job.config.document import Document
from dimpipe.job.config.job import ClusterFile, use_cluster_file
from dimpipe.job.config.overrides import overridden
from dimpipe.job.context import RunContext
from dimpipe.job.resources import budgeted
from dimpipe.params import ABSOLUTE_PATHS, Location, Section, Size
from dimpipe.preprocessing.impute import Impute, describe_gaps
from dimpipe.preprocessing.rowwise import Log1p, Normalize
from dimpipe.preprocessing.weight import Weight
from dimpipe.result.atomic import check_free, table_format
from dimpipe.result.manifest import MANIFEST, Result, find_manifest, read_manifest
from dimpipe.result.model import MODEL, load_steps
from dimpipe.result.rows import DATA, save_rows
from dimpipe.stats.column_stats import missing_counts
from dimpipe.storage.paths import AnyPath, as_path
from dimpipe.units import counted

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
    recording = RunContext(task.output, task.sources, work)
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


_OF_THE_DATA = ("array", "missing_values", "drop_incomplete_rows", "id", "target", "groups")
_OF_THE_FORMAT = ("transpose",)
# The wrong one of these could misread a file that is plain without them.
_OF_ONE_FILE = ("encoding", "separator", "decimal", "skip_rows", "header")


def open_like(options: Input, training: Mapping[str, Any], features: Features) -> Dataset:
    """`options` that were set win over those of `training`. The model chooses the columns."""
    trained = Input.model_validate(training)
    same_format = extension(Path(trained.paths[0])) == extension(Path(options.paths[0]))

    def borrowed(names: tuple[str, ...]) -> dict[str, Any]:
        unset = (name for name in names if name not in options.model_fields_set)
        # A file of labels is about the rows of training.
        return {
            name: getattr(trained, name)
            for name in unset
            if not isinstance(training.get(name), dict)
        }

    reused = borrowed(_OF_THE_DATA + _OF_THE_FORMAT * same_format)
    optional = {"ids" if name == "id" else name for name in reused}
    optional -= {"array"} if same_format else set()

    def opened(more: dict[str, Any]) -> Dataset:
        chosen = {"columns", "exclude"} & options.model_fields_set
        merged = options.model_copy(update=reused | more)
        return open_request(
            Request(merged, None if chosen else features, frozenset(optional), once=True)
        )

    try:
        return opened({})
    except DataError:
        spelling = borrowed(_OF_ONE_FILE)
        if same_format and any(value != getattr(options, name) for name, value in spelling.items()):
            with suppress(DataError):
                return opened(spelling)
        raise


# In fewer rows, a column may well be empty by chance.
_FEWEST_ROWS = 20


def count_gaps(step: Impute, data: Dataset, later: Sequence[Step]) -> Array:
    """Each column's gaps. Refuses to make up the whole of a column that the output depends on."""
    data = step.features.taken_from(data)
    rows, width = data.shape
    gaps = missing_counts(data)
    had_values = step.n_missing_ < step.n_samples_seen_
    invented = (gaps == rows) & had_values & _used_columns(later, width)
    if rows < _FEWEST_ROWS or not invented.any():
        return gaps
    known = step.features.names if data.columns is None else data.columns
    names = np.arange(width).astype(str) if known is None else known
    raise DataError(
        f"{data.name}: {counted(int(invented.sum()), 'column')} that the model uses had values in "
        f"training, but none in these {rows:,} rows: {listing(names[invented].tolist())}. impute "
        'would make up every one. Supply the values, or fit again with them under "exclude".'
    )


def _used_columns(steps: Sequence[Step], width: int) -> Array:
    """Which of the columns that go into these steps can change what comes out."""
    used = np.ones(len(steps[-1].get_feature_names_out()) if steps else width, bool)
    for step in reversed(steps):
        used = step.inputs_used(used)
    return used
