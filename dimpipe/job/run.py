"""Runs a job from its input to its result."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from dimpipe.base.pipeline import Pipeline
from dimpipe.data.dataset import Dataset
from dimpipe.engine.executor import blas_threads
from dimpipe.engine.session import holding, reserving
from dimpipe.evaluation.cross_validate import cross_validate
from dimpipe.job.config.job import ClusterFile, Job, JobSource, load_job
from dimpipe.job.context import RunContext
from dimpipe.job.merged_inputs import FILES, file_digests
from dimpipe.job.plan import Plan, job_paths, open_job_input, open_test, plan_job, prescan_for
from dimpipe.job.versions import revisions
from dimpipe.params import ABSOLUTE_PATHS
from dimpipe.report.page import write_report
from dimpipe.result.manifest import Result
from dimpipe.result.model import MODEL, save_model
from dimpipe.result.rows import DATA, save_rows
from dimpipe.stats.updatable import Updatable

# On data this small, BLAS's threads gain nothing, and their spin-waiting slows everything else.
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
    revised = revisions(loaded.all_steps, evaluates=loaded.evaluate is not None)
    context = RunContext(
        loaded.output.path, job_paths(loaded), loaded.patterns, _work(loaded), revised
    )
    if earlier := context.earlier_result(overwrite=overwrite):
        return earlier
    early_plan = partial(_plan_from_first_rows, loaded)
    with context.writing(loaded.memory, loaded.cluster, early_plan) as draft, ExitStack() as limits:
        data = open_job_input(loaded)
        if data.shape[0] <= _SMALL_ROWS and math.prod(data.shape) <= _SMALL_CELLS:
            limits.enter_context(blas_threads(1))
        plan = _plan_and_prescan(loaded, data, context)
        data, chosen, evaluation = plan.data, plan.candidate, None
        if plan.cross_validation is not None:
            evaluation = cross_validate(plan.cross_validation)
            chosen = evaluation.chosen.candidate
        # Of several candidates, only the largest one's plans were kept.
        step_plans = list(plan.steps.values()) if chosen.steps is plan.candidate.steps else []
        writing = plan.writing.peak if plan.writing else 0
        del plan  # it holds the folds and any test input, which the last fit has no room for

        pipeline, writes_rows = Pipeline(chosen.steps), loaded.writes_rows(chosen)
        kept = loaded.earlier_rows(chosen)
        savers = {name: partial(save_rows, path=draft / DATA, step=name) for name in kept}
        rows = pipeline.fit_dataset(
            data, step_plans, transform=writes_rows, after=savers, later_peak=writing
        )
        save_model(pipeline, draft / MODEL)
        if writes_rows:
            with reserving(pipeline.model_bytes):
                save_rows(rows, draft / DATA)
        if evaluation:
            evaluation.write(draft)
        resolved = loaded.with_steps_of(chosen).model_dump(mode="json", by_alias=True)
        written = rows if writes_rows else None
        record = context.record(resolved, data, pipeline, written, evaluation)
        if any(isinstance(step, Updatable) for step in pipeline):
            record[FILES] = list(file_digests(loaded.input))
        write_report(draft, record, data, pipeline, written, evaluation)
        return context.finish(record)


def _plan_from_first_rows(job: Job) -> None:
    data = open_job_input(job, planning=True)
    plan_job(job, data, open_test(job, data, planning=True))


def _plan_and_prescan(job: Job, data: Dataset, context: RunContext) -> Plan:
    """The plan for the prescanned input.

    Planning comes first, so that a faulty job starts no worker and makes no pass. It is repeated
    only if the prescan finds what no plan supposed.
    """
    test = open_test(job, data)
    plans = plan_job(job, data, test)
    context.start_workers()
    with holding(test or data):
        data = prescan_for(job, data).run(data)
    plans = [plan for plan in plans if plan.data.task == data.task and data.duplicates is None]
    [plan] = plans or plan_job(job, data, test)
    return plan


def _work(job: Job) -> dict[str, Any]:
    """The parts of a job that decide its answer, spelled the same from any working directory."""
    left_out: Any = {"memory": True, "cluster": True, "output": {"path"}}
    return job.model_dump(mode="json", exclude=left_out, context=ABSOLUTE_PATHS)
