"""Runs a job from its input to its result."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.session import reserving
from dimpipe.evaluation.results import Evaluation
from dimpipe.job.config.job import ClusterFile, Job, JobSource, load_job
from dimpipe.job.context import RunContext
from dimpipe.job.plan import (
    contest_for,
    job_paths,
    open_job_input,
    open_test,
    plan_before_prescan,
    plan_job,
    prescan_for,
)
from dimpipe.job.revisions import revisions
from dimpipe.params import ABSOLUTE_PATHS
from dimpipe.report.page import write_report
from dimpipe.result.manifest import Result
from dimpipe.result.model import MODEL, save_model
from dimpipe.result.rows import DATA, save_rows

# On so little, BLAS's threads gain nothing, and their waiting starves the rest of the run.
_SMALL_ROWS, _SMALL_CELLS = 1000, 500_000


def run(
    job: JobSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    cluster: ClusterFile = None,
) -> Result:
    """Run a job, given as a YAML file or a mapping. `overrides` are as for `--set`.

    `cluster` names a file whose cluster section takes the place of the job's.
    """
    loaded = load_job(job, overrides, cluster)
    recording = RunContext(loaded.output.path, job_paths(loaded), _work(loaded), revisions(loaded))
    if earlier := recording.earlier_result(overwrite=overwrite):
        return earlier
    with recording.writing(loaded.memory, loaded.cluster) as draft, ExitStack() as limits:
        data = open_job_input(loaded)
        if data.shape[0] <= _SMALL_ROWS and math.prod(data.shape) <= _SMALL_CELLS:
            limits.enter_context(blas_threads(1))
        data, evaluation = _planned_and_evaluated(loaded, data, recording)
        chosen = evaluation.chosen.candidate if evaluation else loaded.candidates[0]
        pipeline, writes_rows = Pipeline(chosen.steps), loaded.writes_rows(chosen)
        rows = pipeline.fit_dataset(data, transform=writes_rows)
        save_model(pipeline, draft / MODEL)
        if writes_rows:
            with reserving(pipeline.model_bytes):
                save_rows(rows, draft / DATA)
        if evaluation:
            evaluation.write(draft)
        resolved = loaded.with_steps_of(chosen).model_dump(mode="json", by_alias=True)
        written = rows if writes_rows else None
        record = recording.describe(resolved, data, pipeline, written, evaluation)
        write_report(draft, record, pipeline, written, evaluation)
        return recording.finish(record)


def _planned_and_evaluated(
    job: Job, data: Dataset, recording: RunContext
) -> tuple[Dataset, Evaluation | None]:
    """The prescanned input and its scores. A separate test input is let go before the last fit."""
    test = open_test(job, data)
    planned, contest = plan_before_prescan(job, data, test)
    recording.start_workers()
    with reserving(test.held_bytes if test else 0):
        data = prescan_for(job, data).run(data)
    if data.duplicates is not None or data.task != planned.data.task:
        del contest, planned
        contest = contest_for(job, data, test)
        plan_job(job, data, contest)
    return data, contest.run() if contest else None


def _work(job: Job) -> dict[str, Any]:
    """The parts of a job that decide its answer, spelled the same from any working directory."""
    left_out: Any = {"memory": True, "cluster": True, "output": {"path"}}
    return job.model_dump(mode="json", exclude=left_out, context=ABSOLUTE_PATHS)
