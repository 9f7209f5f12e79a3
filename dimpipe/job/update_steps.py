"""Merges new rows into a chain of fitted steps, in one pass.

An updated `standardize` gives the old rows other values than it did. Those differ by a shift and
a scale of each column, the drift, so a later step's saved moments can be corrected without them.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.arrays.moments import Moments
from dimpipe.base.pipeline import Pipeline
from dimpipe.base.step import Role, Step, StepPlan
from dimpipe.data.dataset import Dataset
from dimpipe.data.edits import View
from dimpipe.errors import JobError
from dimpipe.stats.updatable import Updatable
from dimpipe.storage.source import MemorySource

_REMEDY = "Fit the job again on all the rows"
_STALE_SCORES = "later steps were fitted on scores that would all change"


def updatable_steps(pipeline: Pipeline) -> list[Updatable]:
    return [step for step in pipeline if isinstance(step, Updatable)]


def step_with_most_moments(pipeline: Pipeline) -> Updatable:
    """One pass for its moments serves the other steps too."""
    return max(updatable_steps(pipeline), key=lambda step: step.squares_to_update)


def check_steps(model: str, pipeline: Pipeline) -> None:
    """Refuse whatever the steps alone show cannot be updated exactly."""
    reduced = ""
    for name, step in pipeline.named_steps.items():
        if isinstance(step, Updatable):
            step.check_updatable(f"{model}: ")
        elif step.role is not Role.PREPARES:
            raise _refusal(model, name, "only standardize, covariance and pca merge moments")
        if reduced and step.role is not Role.PREPARES:
            raise _refusal(model, reduced, _STALE_SCORES)
        reduced = name if step.role is Role.REDUCES else reduced
    if not updatable_steps(pipeline):
        raise JobError(f"{model} has no standardize, covariance or pca to update. {_REMEDY}.")


def check_fixed_steps(model: str, pipeline: Pipeline, data: Dataset) -> None:
    """Refuse other steps if they learn from values, or lose the moments. This reads nothing."""
    merging = ""
    for position, (name, step) in enumerate(pipeline.named_steps.items()):
        if step.role is Role.REDUCES:
            _check_later_steps(model, name, list(pipeline)[position:], data)
            return
        data = step.features.taken_from(data)
        if isinstance(step, Updatable):
            output, merging = step.transform_dataset(data), name
        else:
            plan = step.planned_for(data)
            output = plan.output
            if _learns(step, plan):
                raise _refusal(model, name, "it learns from the rows, and keeps no moments")
        linear = len(output.stages) == len(data.stages) and output.shape == data.shape
        if merging and (step.drops_rows or not linear):
            why = f"it follows {merging}, and does more than shift and scale the columns"
            raise _refusal(model, name, why)
        data = output


def _check_later_steps(model: str, name: str, steps: list[Step], data: Dataset) -> None:
    """Refuse steps that learn from the scores of `name`, which is the first of `steps`."""
    for earlier, step in pairwise(steps):
        data = earlier.transform_dataset(data)
        if isinstance(step, Updatable) or _learns(step, step.planned_for(data)):
            raise _refusal(model, name, _STALE_SCORES)


def _learns(step: Step, plan: StepPlan) -> bool:
    return plan.passes > step.transforming_passes()


def _refusal(model: str, name: str, reason: str) -> JobError:
    return JobError(f"{model}: {name} cannot be updated exactly: {reason}. {_REMEDY}.")


@dataclass(frozen=True, eq=False)
class Update:
    pipeline: Pipeline
    added: Moments
    """Those of the new rows, as they reach the first step that merges."""


def update_steps(pipeline: Pipeline, data: Dataset) -> Update:
    """New steps that have learned from these rows too."""
    steps: list[Step] = []
    added, drift = None, None
    for old in pipeline:
        data, new = old._aligned(data).counted_rows(), old
        if isinstance(old, Updatable):
            if added is None:
                data = step_with_most_moments(pipeline).with_new_moments(data)
                added = data.moments
            earlier = old.seen_rows()
            if drift is not None:
                moments = earlier.moments.rescaled(drift.shift, drift.scale)
                earlier = replace(earlier, moments=moments)
            new = old.updated(data, earlier)
        steps.append(new)
        if new.role is Role.REDUCES:
            break
        if new.role is Role.PREPARES and (drift is not None or new is not old):
            drift = _drift_after(old, new, drift)
        data = new.transform_dataset(data)
    for old in list(pipeline)[len(steps) :]:
        # These learn nothing from values, but the number of components may have changed.
        data = steps[-1].transform_dataset(data)
        steps.append(old.unfitted())
        steps[-1].fit_dataset(data)
    assert added is not None
    return Update(Pipeline(steps), added)


@dataclass(frozen=True, eq=False)
class _Rescaling:
    """The map `(x - shift) / scale`."""

    shift: Array
    scale: Array

    @classmethod
    def of(cls, step: Step) -> "_Rescaling":
        width = step.n_features_in_
        same = View(shift=np.zeros(width), scale=np.ones(width))
        view = step.transform_dataset(Dataset(MemorySource(np.zeros((1, width))), view=same)).view
        assert view.shift is not None and view.scale is not None
        return cls(view.shift, view.scale)


def _drift_after(old: Step, new: Step, drift: _Rescaling | None) -> _Rescaling:
    """The map from what `old` gave for a row to what `new` does, given that of their inputs."""
    then, now = _Rescaling.of(old), _Rescaling.of(new)
    if drift is not None:
        now = _Rescaling(drift.shift + drift.scale * now.shift, drift.scale * now.scale)
    return _Rescaling((now.shift - then.shift) / then.scale, now.scale / then.scale)
