"""Runs a job from its input to its result."""

from collections.abc import Mapping
from typing import Any

from dimpipe.core.dataset import Dataset
from dimpipe.core.pipeline import Pipeline
from dimpipe.core.session import reserving
from dimpipe.declare import ABSOLUTE_PATHS
from dimpipe.evaluation.evaluate import evaluate
from dimpipe.evaluation.table import Evaluation
from dimpipe.job.config import ClusterFile, Job, JobSource, load_job
from dimpipe.job.plan import examiner_for, job_paths, plan_job
from dimpipe.job.record import Recording, Result
from dimpipe.readers.dispatch import open_input
from dimpipe.result.model import MODEL, save_model
from dimpipe.result.rows import DATA, save_rows
from dimpipe.store.places import Place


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
    recording = Recording(loaded.output.path, job_paths(loaded), _work(loaded))
    if earlier := recording.earlier_result(overwrite=overwrite):
        return earlier
    with recording.writing(loaded.memory, loaded.cluster) as draft:
        data = open_input(loaded.input)
        plan_job(loaded, data)
        recording.start_workers()
        evaluation = _evaluated(loaded, data, draft)
        pipeline = Pipeline(loaded.steps)
        rows = pipeline.fit_dataset(data, transform=loaded.writes_rows)
        save_model(pipeline, draft / MODEL)
        if loaded.writes_rows:
            with reserving(pipeline.model_bytes):
                save_rows(rows, draft / DATA)
        resolved = loaded.model_dump(mode="json", by_alias=True)
        written = rows if loaded.writes_rows else None
        return recording.finish(resolved, data, pipeline, written, evaluation)


def _evaluated(job: Job, data: Dataset, draft: Place) -> Evaluation | None:
    if (examiner := examiner_for(job, data)) is None:
        return None
    evaluation = evaluate(examiner, job.steps)
    evaluation.write(draft)
    return evaluation


def _work(job: Job) -> dict[str, Any]:
    """The parts of a job that decide its answer, spelled the same from any working directory."""
    left_out: Any = {"memory": True, "cluster": True, "output": {"path"}}
    return job.model_dump(mode="json", exclude=left_out, context=ABSOLUTE_PATHS)
