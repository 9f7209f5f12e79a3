"""What the three selection steps share: their sizes, forced columns, sample and result."""

from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator

from dimpipe.arrays.core import Array
from dimpipe.base.step import Role, Step, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError, listing, suggestion
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.splitters import Ordered
from dimpipe.learners.target import Target, TaskParameter, sample_mask
from dimpipe.learners.uses_target import UsesTarget
from dimpipe.params import Count, Natural, Range, Seed, doc, expecting
from dimpipe.stats.columns import Subset
from dimpipe.units import counted

# A rare class keeps this many rows in a sample: enough to learn from in every fold.
_ROWS_OF_A_RARE_CLASS = 200

FeatureCount = Annotated[
    Count | Range | Literal["auto"],
    expecting('a whole number from 1, a range such as {from: 5, to: 20}, or "auto"'),
    doc(
        "How many columns to keep; a range {from: a, to: b}, for the best size in it; or auto, "
        "for as many as the data supports."
    ),
]
_Columns = Annotated[
    list[str | Natural],
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value),
]


class Selector(Step):
    """The base of selection steps. The kept columns come out unchanged, in their input order."""

    role = Role.SELECTS
    scored_by: ClassVar[str] = "learner"
    """The name of the parameter that holds its learner or criterion."""
    dimensions = {"support": ("feature",), "scores": ("feature",), "selected": ("selected",)}

    _: KW_ONLY
    include: Annotated[
        _Columns, doc("Columns that are always kept, by name, or by number from 0.")
    ] = ()  # type: ignore[assignment]
    max_rows: Annotated[
        Count | None, doc("Choose on a sample of this many rows, drawn from them all.")
    ] = None
    task: TaskParameter = "auto"
    random_state: Seed = None

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        getattr(parameters, cls.scored_by).check(_scoring(parameters), parameters.task)
        return parameters

    def get_support(self, indices: bool = False) -> Array:
        self.require_fitted()
        return np.flatnonzero(self.support_) if indices else self.support_

    def honours_weights(self) -> bool:
        return self._target_user().honours_weights()

    def check_weights(self, data: Dataset) -> None:
        if data.weights is not None:
            self._target_user().check_weights(data.name)

    def prescan(self) -> Prescan:
        parameters, user = self.checked(), self._target_user()
        task = user.wanted_task(_scoring(parameters), parameters.task)
        shuffles = hasattr(parameters, "cv") and parameters.cv.shuffles
        return Prescan(frozenset([task] if user.supervised else []), shuffles)

    def fit_dataset(self, data: Dataset, plan: StepPlan | None = None) -> Dataset | None:
        prescan = self.prescan()
        data = prescan.with_quick_answers(data)
        if (scanning := prescan.plan(data)) and not prescan.reads_task(data):
            # Planned first, so that what cannot fit is refused before any pass.
            plan = self.planned_for(scanning.output)
        return super().fit_dataset(prescan.run(data), plan)

    def settled_for(self, data: Dataset) -> Self:
        data = replace(self.prescan(), shuffles=False).run(data)
        target = self._target(data, data)
        return self if target is None else self.unfitted(task=target.task)

    def _target(self, data: Dataset, sample: Dataset) -> Target | None:
        """The sample's target, if the step uses one."""
        parameters = self.checked()
        return self._target_user().target(data, _scoring(parameters), parameters.task, sample)

    def _target_user(self) -> UsesTarget:
        return getattr(self.checked(), self.scored_by)

    def evaluation_defaults(self) -> dict[str, Any]:
        parameters, defaults = self.checked(), {}
        if parameters.task != "auto" and self._target_user().supervised:
            defaults["task"] = parameters.task
        if isinstance(getattr(parameters, "cv", None), Ordered):
            defaults["cv"] = parameters.cv
        return defaults

    def _transform(self, data: Dataset) -> Dataset:
        chosen = data.select_columns(np.flatnonzero(self.support_))
        return replace(chosen, columns=self.selected_)

    def _names_out(self, names_in: Array) -> Array:
        return names_in[self.support_]

    def _sample(self, data: Dataset) -> Dataset:
        """The rows to choose on."""
        require_rows(data, self.name)
        parameters = self.checked()
        most = parameters.max_rows or self._target_user().default_max_rows or data.shape[0]
        if most >= data.shape[0]:
            return data
        target, seed = self._target(data, data), parameters.random_state or 0
        mask = sample_mask(data.shape[0], target, most, seed, _ROWS_OF_A_RARE_CLASS)
        return data.select_rows(mask)

    def _forced(self, data: Dataset) -> Subset:
        names = _names(data).tolist() if self.checked().include else []
        forced = set()
        for column in self.checked().include:
            if column in names:
                forced.add(names.index(column))
            elif str(column).isdecimal() and int(column) < data.shape[1]:
                forced.add(int(column))
            else:
                raise DataError(
                    f'{data.name}: {self.name} has no column "{column}" to include. '
                    f"{suggestion(str(column), names)} An earlier selection must include it too."
                )
        return tuple(sorted(forced))

    def _sizes(self, data: Dataset) -> tuple[int, int]:
        """The fewest and the most columns that may be kept."""
        wanted, width, forced = self.checked().n_features, data.shape[1], len(self._forced(data))
        if isinstance(wanted, Range):
            smallest, largest = wanted.first, wanted.last
        else:
            smallest, largest = (1, width) if wanted == "auto" else (wanted, wanted)
        if smallest > width:
            raise DataError(
                f"{data.name}: {self.name} was asked for {smallest:,} columns, but has "
                f"{width:,} feature(s) to choose from. Lower n_features."
            )
        if largest < max(forced, 1):
            raise JobError(
                f"{self.name}: n_features allows {counted(largest, 'column')}, but at least "
                f"{max(forced, 1):,} must be kept. Raise n_features."
            )
        return max(smallest, forced, 1), min(largest, width)

    def _output_meta(self, data: Dataset) -> Dataset:
        """The widest output that it may give, for planning later steps."""
        forced = np.array(self._forced(data), np.intp)
        order = np.concatenate([forced, np.setdiff1d(np.arange(data.shape[1]), forced)])
        chosen = np.sort(order[: self._sizes(data)[1]])
        return replace(data.select_columns(chosen), columns=_names(data, chosen))

    def _keep(self, data: Dataset, sample: Dataset, subset: Subset | Array) -> None:
        self.support_ = np.zeros(data.shape[1], bool)
        self.support_[list(subset)] = True
        chosen = np.flatnonzero(self.support_)
        self.selected_, self.n_features_ = _names(data, chosen), len(chosen)
        self.n_samples_, self.n_samples_used_ = data.shape[0], sample.shape[0]
        if hasattr(parameters := self.checked(), "cv") and (
            findings := parameters.cv.findings(sample)
        ):
            [self.duplicates_] = findings

    def _sampled(self, data: Dataset, sample: Dataset) -> str:
        """Words for `dimpipe plan`, if a sample is used."""
        return "" if sample is data else f", on a sample of {sample.shape[0]:,} rows"

    def _for_target(self) -> str:
        """How the target was read, since whole numbers could have been either."""
        if not hasattr(self, "n_classes_"):
            return ""
        return f" for {self.n_classes_:,} classes" if self.n_classes_ else " for a numeric target"

    def inputs_used(self, outputs: Array) -> Array:
        used = np.array(self.support_, bool)
        used[used] = outputs
        return used

    def _kept_by_score(self, scores: Array) -> Array:
        kept = np.flatnonzero(self.support_)
        return kept[np.argsort(-scores[kept], kind="stable")]

    def findings(self) -> list[str]:
        kept = f"{self.n_features_:,} of {counted(len(self.support_), 'column')}"
        lines = [f"{kept}: {listing(self.selected_, 10)}"]
        return [*lines, self.duplicates_] if hasattr(self, "duplicates_") else lines

    def notices(self) -> list[str]:
        if self.n_samples_used_ == self.n_samples_:
            return []
        return [
            f"the columns were chosen on a sample of {self.n_samples_used_:,} of the "
            f'{self.n_samples_:,} rows. "max_rows" sets its size.'
        ]

    def needs_target(self) -> bool:
        try:
            return self._target_user().supervised
        except JobError:  # `fit` reports it
            return True


def _scoring(parameters: Any) -> str | None:
    return getattr(parameters, "scoring", None)


def _names(data: Dataset, columns: Array | slice = slice(None)) -> Array:
    if data.columns is None:
        return np.array([f"x{column}" for column in np.arange(data.shape[1])[columns]], object)
    return data.columns[columns].astype(object)
