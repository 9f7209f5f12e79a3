"""The part of the budget's allowance for libraries that a job is known to leave unused.

Every budget keeps room for scikit-learn and SciPy's solvers, which many steps load as they go. The
commonest jobs load neither, and a projection that counted them would be far too high.
"""

import math

from dimpipe.data.dataset import Dataset
from dimpipe.data.fusing import is_fused
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.engine.session import LIBRARY_BYTES, current
from dimpipe.job.config.job import Job
from dimpipe.job.resources import resident_memory
from dimpipe.units import MB

# What such a job loads after it is planned, as for its report.
_LATER_BYTES = 12 * MB
_STEP_BYTES = 8 * MB
_CORE_STEPS = {
    *("filter_rows", "filter_columns", "standardize", "impute", "normalize", "log1p", "weight"),
    *("covariance", "pca", "svd", "select_filter"),
}
_UNCOMPILED_STEPS = {"filter_rows", "normalize", "log1p"}
_CORE_LEARNERS = {"linear", "ridge", "lda", "qda", "gaussian_nb"}
# With fewer rows than this for each column, those learners may be refitted by scikit-learn.
_ROWS_PER_COLUMN = 10


def unused_allowance(job: Job, data: Dataset) -> int:
    """It is 0 unless this process is the job's alone, and its input need not be parsed first."""
    alone = current().whole_process and job.cluster is None
    if not alone or not data.source.readable or not _uses_core_alone(job, data):
        return 0
    used = math.ceil((resident_memory() + _LATER_BYTES) / _STEP_BYTES) * _STEP_BYTES
    return max(LIBRARY_BYTES - used, 0) + NUMBA_BYTES * _spares_numba(job, data)


def _spares_numba(job: Job, data: Dataset) -> bool:
    """Every budget for sparse data has room for Numba, but on small data these steps need none."""
    names = {step.name for step in job.all_steps}
    return (
        data.sparse and not is_fused(data) and job.evaluate is None and names <= _UNCOMPILED_STEPS
    )


def _uses_core_alone(job: Job, data: Dataset) -> bool:
    for step in job.all_steps:
        criterion = getattr(step.checked(), "criterion", None)
        if step.name not in _CORE_STEPS or (criterion and criterion.name == "tree"):
            return False
    if job.evaluate is None:
        return True
    learners = [one.learner or job.evaluate.learner_for(data) for one in job.candidates]
    plain = job.evaluate.scoring is None and job.evaluate.max_rows is None
    tall = data.shape[0] >= _ROWS_PER_COLUMN * data.shape[1] and not job.evaluate.test
    return plain and tall and all(one and one.name in {*_CORE_LEARNERS, "auto"} for one in learners)
