"""Steps in sequence, fitted so that neighbours share a pass where they can."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any, Self

import numpy as np
from scipy.sparse import sparray

from dimpipe.arrays.core import Array
from dimpipe.arrays.points import matrix_bytes
from dimpipe.base.inputs import as_dataset, like, with_labels
from dimpipe.base.step import Scan, Step, StepPlan, warn
from dimpipe.base.wording import in_python_terms
from dimpipe.data.dataset import Dataset
from dimpipe.data.density import with_measured_density
from dimpipe.engine.persist import uncached
from dimpipe.engine.session import reserving
from dimpipe.errors import BudgetError, JobError
from dimpipe.registry import unique_names


@dataclass(frozen=True)
class Effort:
    """What fitting one step took."""

    passes: int
    seconds: float


class Pipeline:
    """Index it by position or by name: `pipeline[-1]`, `pipeline["pca"]`, `pipeline["pca_2"]`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = list(steps)
        if not all(isinstance(step, Step) for step in self.steps):
            raise JobError(
                "dimpipe.Pipeline takes a list of dimpipe's steps, with no names, such as "
                "[Standardize(), PCA(2)]. To mix in other estimators, use scikit-learn's Pipeline."
            )
        self.efforts: list[Effort] = []

    def __repr__(self) -> str:
        return f"Pipeline({self.steps})"

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __getitem__(self, key: int | str) -> Step:
        return self.named_steps[key] if isinstance(key, str) else self.steps[key]

    @property
    def named_steps(self) -> dict[str, Step]:
        return dict(zip(unique_names([step.name for step in self]), self.steps, strict=True))

    @property
    def model_bytes(self) -> int:
        return sum(map(_model_bytes, self.steps))

    def plan(self, data: Dataset) -> list[StepPlan]:
        """What each step will do; raises whatever can be known to fail before data is read."""
        scanning = None
        if (scan := self.prescan()) is not None:
            data = scan.with_named_task(data)
            scanning = scan.plan(data)
            data = scanning.output if scanning else data
        plans: list[StepPlan] = []
        while len(plans) < len(self):
            with reserving(sum(plan.model_bytes for plan in plans)):
                plans += _plan_together(self.steps[len(plans) :], data)
            data = plans[-1].output
        if scanning is not None:
            access = max(plans[0].access, scanning.access, key=lambda way: way.peak)
            plans[0] = replace(plans[0], passes=plans[0].passes + scanning.passes, access=access)
        return plans

    def prescan(self) -> Scan | None:
        """The steps' scans as one, so that they agree. Its passes count as the first step's."""
        scans = [scan for step in self.steps if (scan := step.prescan())]
        return reduce(or_, scans) if scans else None

    @in_python_terms()
    def fit(self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None) -> Self:
        self._fit_input(X, y, groups, sample_weight, transform=False)
        return self

    @in_python_terms()
    def fit_transform(
        self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Any:
        rows = self._fit_input(X, y, groups, sample_weight, transform=True)
        return like(X, rows, gaps=self._passes_gaps)

    @in_python_terms()
    def transform(self, X: Any) -> Any:
        data = as_dataset(X, self.steps[0].features if self.steps else None)
        with reserving(self.model_bytes):
            for step in self.steps:
                data = step.transform_dataset(data)
            return like(X, data, gaps=self._passes_gaps)

    @property
    def _passes_gaps(self) -> bool:
        return all(step.passes_missing for step in self.steps)

    def inverse_transform(self, X: Any) -> Any:
        data = as_dataset(X)
        step: Any
        for step in reversed(self.steps):
            if not step.invertible:
                raise JobError(f"{step.name} has no inverse, so neither has this pipeline.")
            data = step.inverse_transform(data)
        return like(X, data)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        names = self.steps[0].get_feature_names_out(input_features)
        for step in self.steps[1:]:
            names = step.get_feature_names_out(names)
        return names

    def notices(self) -> list[str]:
        named = self.named_steps.items()
        return [f"{name}: {notice}" for name, step in named for notice in step.notices()]

    def fit_dataset(
        self,
        data: Dataset,
        plans: Sequence[StepPlan] = (),
        *,
        transform: bool = True,
        after: Mapping[str, Callable[[Dataset], None]] | None = None,
        later_peak: int = 0,
    ) -> Dataset:
        """Fit every step, and return the training rows as the last one leaves them.

        Each step follows its plan, if there are `plans` and its input turns out as planned.
        Without `transform`, the last step's input is returned instead. The functions in `after`
        are given the rows that the step of their name leaves. `later_peak` is the memory that was
        planned for the use of those rows.
        """
        self.efforts = []
        learned_bytes, pending, given = 0, list(plans), data.source
        for position, (name, step) in enumerate(self.named_steps.items()):
            with reserving(learned_bytes) as session:
                started, passes = time.perf_counter(), len(session.passes)
                if position == 0 and (scan := self.prescan()):
                    data = scan.run(data)
                data = with_measured_density(data)
                if not (pending and pending[0].suits(data)):
                    try:
                        replanned = _plan_together(self.steps[position:], data)
                    except BudgetError:  # an earlier solver's cache may have taken the room
                        data = uncached(data, given)
                        replanned = _plan_together(self.steps[position:], data)
                    pending[: len(replanned)] = replanned
                    del replanned  # a plan refers to its input, which may be rows in memory
                rows = step.fit_dataset(data, pending.pop(0))
                learned_bytes += _model_bytes(step)
                if transform or position < len(self) - 1:
                    with reserving(_model_bytes(step)):
                        data = step.transform_dataset(data) if rows is None else rows
                del rows
                data = uncached(data, given, later_peak)
                # The scatter matrix is large, so it is kept only for a step that shares the pass.
                wants_scatter = step.shares_moments and pending and pending[0].scatter is not None
                if data.moments is not None and not wants_scatter:
                    data = replace(data, moments=data.moments.diagonal())
                seconds = time.perf_counter() - started
                self.efforts.append(Effort(len(session.passes) - passes, seconds))
            if after and name in after:
                with reserving(learned_bytes):
                    after[name](data)
        return data

    def _fit_input(self, x: Any, y: Any, groups: Any, weights: Any, *, transform: bool) -> Dataset:
        data = with_labels(as_dataset(x), y, weights, groups)
        rows = self.fit_dataset(data, self.plan(data), transform=transform)
        warn(x, data, self.notices())
        return rows


def _plan_together(steps: Sequence[Step], data: Dataset) -> list[StepPlan]:
    """Plans for the first of these steps, and for those after it that could share its pass."""
    step, *later = steps
    plan = step.planned_for(data)
    if not (step.shares_moments and later):
        return [plan]
    with reserving(plan.model_bytes):
        following, *rest = _plan_together(later, plan.output)
    if following.scatter is not None:
        plan = step.plan_with_scatter(data, plan, following.scatter)
        following = replace(following, passes=following.passes - 1)
    return [plan, following, *rest]


def _model_bytes(step: Step) -> int:
    learned = step.learned().values()
    return sum(matrix_bytes(value) for value in learned if isinstance(value, np.ndarray | sparray))
