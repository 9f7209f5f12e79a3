"""Writes the model of a result's rows and some new ones, without reading the old."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dimpipe.base.pipeline import Pipeline
from dimpipe.engine.session import reserving
from dimpipe.errors import JobError
from dimpipe.io.changes import check_unmatched
from dimpipe.io.dispatch import PathLike
from dimpipe.job.arguments import ModelArguments
from dimpipe.job.config.job import ClusterFile
from dimpipe.job.context import RunContext
from dimpipe.job.merged_inputs import (
    FILES,
    SIGNATURES,
    check_new_files,
    check_new_rows,
    file_digests,
    signature,
)
from dimpipe.job.new_rows import open_like_training
from dimpipe.job.update_steps import (
    check_fixed_steps,
    check_steps,
    step_with_most_moments,
    updatable_steps,
    update_steps,
)
from dimpipe.report.page import write_report
from dimpipe.result.manifest import MANIFEST, Result, read_manifest
from dimpipe.result.model import MODEL, load_steps, save_model
from dimpipe.stats.updatable import check_same_levels
from dimpipe.storage.paths import as_path


class _Update(ModelArguments, title="update"):
    pass


def update(
    result: PathLike,
    data: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> Result:
    """Write to `output` the model that a fit on the result's rows and those of `data` would give.

    `overrides` set `memory` and `input.*`. The job's `where` and `weights` hold for the new rows.
    """
    pipeline, manifest = load_steps(result), read_manifest(as_path(result))
    training = manifest["job"]["input"]
    inherited = {name: training[name] for name in ("where", "weights") if training.get(name)}
    if isinstance(inherited.get("weights"), dict):  # that file belongs to the old rows
        del inherited["weights"]
    given = {"model": result, "input": {"path": data, **inherited}, "output": output}
    task = _Update.of(given, overrides, cluster)
    check_steps(task.model, pipeline)
    if training.get("weights") and "weights" not in task.input.model_fields_set:
        raise JobError(
            f"{task.model} was fitted with weights from a file of their own. Give those of the "
            "new rows with --set input.weights."
        )
    check_unmatched(task.input.paths, as_path(task.output), [MANIFEST, MODEL])
    files = file_digests(task.input)
    check_new_files(task.model, manifest, files)

    work = {"update": task.work}
    context = RunContext(task.output, task.sources, task.input.paths, work, manifest["revisions"])
    if earlier := context.earlier_result(overwrite=overwrite):
        return earlier
    with context.writing(task.memory, task.cluster) as draft, reserving(pipeline.model_bytes):
        first = pipeline[0]
        every = np.ones(first.n_features_in_, bool)
        new = open_like_training(task.input, training, first.features, every)
        check_fixed_steps(task.model, pipeline, new)
        check_same_levels(first, new)
        context.start_workers()
        updated = update_steps(pipeline, new)
        held, added = _signature(pipeline), signature(updated.added, updated.added)
        merged = manifest.get(SIGNATURES, [held])
        check_new_rows(task.model, new.name, [*merged, held], added)
        save_model(updated.pipeline, draft / MODEL)
        job = manifest["job"] | {"output": {"path": task.output, "rows": False}}
        record = context.record(job, new, updated.pipeline, None)
        record |= {FILES: [*manifest.get(FILES, ()), *files], SIGNATURES: [*merged, added]}
        record["update"] = task.model_dump(mode="json")
        _describe(record, task.model, manifest, updated.pipeline)
        write_report(draft, record, new, updated.pipeline, None, None)
        return context.finish(record)


def _signature(pipeline: Pipeline) -> list[float]:
    """That of all the rows in a model."""
    columns = updatable_steps(pipeline)[0].seen_rows().moments.diagonal()
    return signature(columns, step_with_most_moments(pipeline).seen_rows().moments)


def _describe(
    record: dict[str, Any], model: str, earlier: dict[str, Any], pipeline: Pipeline
) -> None:
    """Make the summary say what was merged, and what still describes only the old rows."""
    rows = updatable_steps(pipeline)[0].seen_rows().totals.rows
    record["input"]["description"] += f", merged with {model} to make {rows:,} rows"
    for step, about in zip(pipeline, record["steps"], strict=True):
        if step.drops_rows:
            about["findings"] = [f"in the first fit: {line}" for line in about["findings"]]
    if earlier["evaluation"]:
        record["notices"].append(
            f"the evaluation of {model} is not repeated, and whatever it chose is kept."
        )
