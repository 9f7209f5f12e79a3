"""Transforms new rows with a fitted result."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.lineage import passed_columns, used_columns
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Role, Step
from dimpipe.data.dataset import Dataset, held_bytes
from dimpipe.decomposition.least_squares import transform_with_gaps
from dimpipe.decomposition.pca import PCA, SVD
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError, listing
from dimpipe.io.changes import check_unmatched
from dimpipe.io.dispatch import PathLike
from dimpipe.io.writers import Export, ExportOptions, Writer, ending_of, find_writer
from dimpipe.job.arguments import ModelArguments
from dimpipe.job.config.job import ClusterFile
from dimpipe.job.context import RunContext
from dimpipe.job.new_rows import open_like_training
from dimpipe.preprocessing.impute import Impute, describe_gaps
from dimpipe.preprocessing.rowwise import Log1p, Normalize
from dimpipe.preprocessing.weight import Weight
from dimpipe.result.atomic import atomic_path, check_free
from dimpipe.result.manifest import MANIFEST, Result, find_manifest, read_manifest
from dimpipe.result.model import load_steps
from dimpipe.result.rows import DATA, open_rows, save_rows
from dimpipe.stats.column_stats import count_gaps
from dimpipe.storage.paths import AnyPath, as_path, remove
from dimpipe.units import counted

_IN_TRAINING = "in training: "

# In fewer rows, a column may well be empty by chance.
_FEWEST_ROWS = 20


class _Application(ModelArguments, title="apply"):
    original: bool = False
    least_squares: bool = False


def apply(
    result: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    original: bool = False,
    least_squares: bool = False,
    vector: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> Result:
    """Write the transformed rows to `output/data.zarr`, or to a file that `export` can write.

    `overrides` set `memory` and `input.*`. `vector` and `dtype` are as for `export`. With
    `original`, the selected columns are written as the input has them, whatever prepared them.
    With `least_squares`, gaps are not filled: a row is fitted on the columns that it has.
    """
    given: dict[str, Any] = {"model": result, "input": {"path": data}, "output": output}
    given |= {"original": original, "least_squares": least_squares}
    task = _Application.of(given, overrides, cluster)
    name, options = os.fspath(output), ExportOptions(vector=vector, dtype=dtype)
    if ending_of(name) or ending_of(task.output) or options != ExportOptions():
        check_unmatched(task.input.paths, as_path(task.output))
        return _apply_to_file(task, find_writer(name, options), options, overwrite)
    check_unmatched(task.input.paths, as_path(task.output), [MANIFEST, DATA])
    return _apply(task, overwrite)


def _apply_to_file(
    task: _Application, writer: Writer, options: ExportOptions, overwrite: bool
) -> Result:
    """Write a hidden result and export it, so that the work can be resumed."""

    def export(stored: AnyPath, pipeline: Pipeline) -> None:
        rows = open_rows(stored, list(pipeline.named_steps))
        with (
            atomic_path(path, shards=writer.writes_folder) as draft,
            reserving(held_bytes(*rows.values())),
        ):
            applied = Export(task.model, rows, pipeline.named_steps, options, new_rows=True)
            shape = writer.write(applied, draft)
        written["output_shape"] = list(shape)  # a table has a category as one column

    written: dict[str, Any] = {"entries": []}
    path = as_path(task.output)
    entries = [as_path(task.model) / one for one in read_manifest(as_path(task.model))["entries"]]
    check_free(path, entries + task.sources, overwrite=overwrite, store=writer.writes_folder)
    folder = path.with_name(f".{path.name}.dimpipe-unfinished")
    # Only a finished one needs replacing: an unfinished one is left to be resumed.
    finished = find_manifest(folder) is not None
    check = partial(writer.check, path.name, options)
    hidden = task.model_copy(update={"output": str(folder)})
    result = _apply(hidden, finished, export, check, earlier_rows=writer.writes_earlier_rows)
    remove(folder)
    return Result(path, result.manifest | written)


def _apply(
    task: _Application,
    overwrite: bool,
    export: Callable[[AnyPath, Pipeline], None] | None = None,
    check_shape: Callable[[tuple[int, int]], None] | None = None,
    *,
    earlier_rows: bool = False,
) -> Result:
    """Write a result. `export` is given its rows while the budget and the workers are still there.

    `check_shape` is given their largest possible shape, before any pass. With `earlier_rows`, those
    of the steps in the job's `output.rows` are written too.
    """
    pipeline = load_steps(task.model)
    if task.original:
        _check_selects(task.model, pipeline)
    if task.least_squares and (obstacle := _obstacle_to_least_squares(pipeline)):
        raise JobError(f"{task.model}: {obstacle}. Leave out --least-squares.")
    job = read_manifest(as_path(task.model))["job"]
    kept = _earlier_steps(job["output"].get("rows"), pipeline, task) if earlier_rows else {}
    context = RunContext(task.output, task.sources, task.input.paths, task.work)
    if earlier := context.earlier_result(overwrite=overwrite):
        return earlier
    with context.writing(task.memory, task.cluster) as draft:
        used = used_columns(pipeline.steps, pipeline[0].n_features_in_)
        for steps in kept.values():
            used = used | used_columns(steps, len(used))
        for_steps = [name for step in pipeline for name in step.annotations_used()]
        new = open_like_training(task.input, job["input"], pipeline[0].features, used, for_steps)
        if check_shape is not None:
            with reserving(pipeline.model_bytes + new.held_bytes):
                check_shape((new.shape[0], len(pipeline[-1].get_feature_names_out())))
        context.start_workers()
        with reserving(pipeline.model_bytes):
            savers = {name: partial(save_rows, path=draft / DATA, step=name) for name in kept}
            rows, findings, notices = _transformed(pipeline, new, task, savers)
            save_rows(rows, draft / DATA)
            context.check_input()
            if export is not None:
                with reserving(new.held_bytes):
                    export(draft / DATA, pipeline)
        record = context.record(task.model_dump(mode="json"), new, pipeline, rows)
        for step, lines in zip(record["steps"], findings, strict=True):
            step["findings"] = lines
        notices += [_IN_TRAINING + one for one in pipeline.notices()]
        record["notices"] = [*new.notices, *notices]
        return context.finish(record)


def _earlier_steps(listed: Any, pipeline: Pipeline, task: _Application) -> dict[str, list[Step]]:
    """The steps up to each listed one that is applied as in training and has the last's rows."""
    if not isinstance(listed, list) or task.original or task.least_squares:
        return {}
    return {
        name: pipeline.steps[:end]
        for end, name in enumerate(list(pipeline.named_steps)[:-1], 1)
        if name in listed and not any(step.drops_rows for step in pipeline.steps[end:])
    }


def _check_selects(model: str, pipeline: Pipeline) -> None:
    for name, step in pipeline.named_steps.items():
        if step.role is Role.REDUCES:
            raise JobError(
                f"{model}: {name} makes new columns, so there are no original ones to write. "
                "Leave out --original."
            )


def _obstacle_to_least_squares(pipeline: Pipeline) -> str:
    """Why --least-squares cannot be used with these steps, or "" if it can."""
    reducing = next((step for step in pipeline if step.role is Role.REDUCES), None)
    filled = False
    if not isinstance(reducing, PCA | SVD):
        return "least squares needs pca or svd as the first step that makes new columns"
    for step in pipeline.steps[: pipeline.steps.index(reducing)]:
        if isinstance(step, Normalize) or (filled and step.drops_rows):
            return f"{step.name} needs whole rows, so their gaps must be filled"
        filled |= isinstance(step, Impute)
    return ""


def _transformed(
    pipeline: Pipeline,
    new: Dataset,
    task: _Application,
    after: Mapping[str, Callable[[Dataset], None]],
) -> tuple[Dataset, list[list[str]], list[str]]:
    """The transformed rows, each step's findings, and notices. Those of training are marked so."""
    data, findings, notices, original = new, [], [], task.original
    keeps_gaps = task.least_squares
    for position, (name, step) in enumerate(pipeline.named_steps.items()):
        lines, given = step.findings(), data
        if not keeps_gaps:
            data = step.transform_dataset(given)
        elif isinstance(step, PCA | SVD):
            data, keeps_gaps = transform_with_gaps(step, given), False
        elif isinstance(step, Impute):
            data = step.features.taken_from(given)
        else:
            data = step.transform_dataset(given.allowing_missing())
        if step.drops_rows:
            lines = [data.notices[-1].removeprefix(f"{step.name}: ").removesuffix(".")]
        elif original and step.role is Role.PREPARES and data.shape == given.shape:
            lines = ["not applied to the original columns"]
        elif isinstance(step, Impute):
            given, later = step.features.taken_from(given), pipeline.steps[position + 1 :]
            missing, gappy = count_gaps(given, used_columns(later, given.shape[1]))
            # An outer join says that whole columns may be absent.
            if task.input.join != "outer" and not keeps_gaps:
                _refuse_empty_columns(step, given, missing)
            lines = [describe_gaps(missing, "left to least squares" if keeps_gaps else "filled")]
            if gappy:
                notices.append(_mostly_gaps(gappy, given, pipeline, filled=not keeps_gaps))
        elif lines and not isinstance(step, Log1p | Normalize | Weight):
            lines = [_IN_TRAINING + lines[0], *lines[1:]]
        findings.append(lines)
        if name in after:
            after[name](data)
    return _originals(pipeline, new, data) if original else data, findings, notices


def _mostly_gaps(count: int, data: Dataset, pipeline: Pipeline, *, filled: bool) -> str:
    notice = f"{data.name}: over half of the values are missing in {count:,} of "
    notice += f"{counted(data.shape[0], 'row')}."
    if not filled or _obstacle_to_least_squares(pipeline):
        return notice
    return f"{notice} Filling gaps draws a row towards the centre; --least-squares does not."


def _originals(pipeline: Pipeline, new: Dataset, transformed: Dataset) -> Dataset:
    """The rows and columns that come out of the steps, with the values that went in."""
    rows = pipeline[0].features.taken_from(new).select_columns(passed_columns(pipeline.steps))
    if (keep := transformed.keep) is not None and keep is not rows.keep:
        rows = rows.select_rows(rows.kept(keep))
    return replace(rows, columns=transformed.columns)


def _refuse_empty_columns(step: Impute, data: Dataset, missing: Array) -> None:
    """Refuse to impute the whole of a column that the output depends on."""
    rows, width = data.shape
    had_values = step.n_missing_ < step.n_samples_seen_
    empty = (missing == rows) & had_values
    if rows < _FEWEST_ROWS or not empty.any():
        return
    known = step.features.names if data.columns is None else data.columns
    names = np.arange(width).astype(str) if known is None else known
    raise DataError(
        f"{data.name}: {counted(int(empty.sum()), 'column')} that the model uses had values in "
        f"training, but none in these {rows:,} rows: {listing(names[empty].tolist())}. impute "
        'would make up every one. Supply the values, or fit again with them under "exclude". To '
        "fill them in all the same, add --set input.join=outer."
    )
