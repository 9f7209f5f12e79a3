"""Which stored results are out of date because a method's answer has since been corrected."""

from itertools import chain

from dimpipe.base.step import Step
from dimpipe.job.config.job import Job

# Raise a number whenever the same job gives another answer. What is not listed is at 0.
_REVISIONS = {
    "evaluate": 1,
    "select_filter": 1,
    "select_wrapper": 1,
    "select_embedded": 1,
    "factor_analysis": 1,
    "ica": 1,
    "whiten": 1,
    "isomap": 1,
    "lle": 1,
    "laplacian_eigenmaps": 1,
}


def revisions(job: Job) -> dict[str, int]:
    """Of the methods that this job uses."""
    steps: list[Step] = list(chain(*(candidate.steps for candidate in job.candidates)))
    used = {step.name for step in steps}
    if any(getattr(step, "whiten", False) for step in steps):
        used.add("whiten")
    if job.evaluate is not None:
        used.add("evaluate")
    return {name: revision for name, revision in _REVISIONS.items() if name in used}
