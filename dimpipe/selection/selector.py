"""What the three selection steps share: their sizes, forced columns, sample and result."""

import copy
from collections.abc import Iterator
from dataclasses import KW_ONLY, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import BeforeValidator

from dimpipe.arrays.core import Array
from dimpipe.base.outputs import KeptColumns, ModelTable
from dimpipe.base.step import Role, Step, StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError, JobError, listing, suggestion
from dimpipe.learners.by_date import default_splitter
from dimpipe.learners.folds import Folds, Labels
from dimpipe.learners.learner import Learner
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.splitters import Ordered, Shuffled, Splitter
from dimpipe.learners.target import Target, TaskParameter, sample_mask
from dimpipe.learners.uses_target import LabelledData, UsesTarget
from dimpipe.params import Count, Natural, Range, Seed, doc, expecting
from dimpipe.selection.variables import Variables, variable_names
from dimpipe.stats.columns import StackedRows, Subset
from dimpipe.units import counted

# A rare class keeps this many rows in a sample: enough to learn from in every fold.
_ROWS_OF_A_RARE_CLASS = 200
_MOST_LISTED = 50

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
    """The base of selection steps. The kept columns come out unchanged, in their input order.

    A categorical column counts as one. Its indicators share its `support_` and `scores_`.
    """

    role = Role.SELECTS
    scored_by: ClassVar[str] = "learner"
    """The name of the parameter that holds its learner or criterion."""
    default_splits: ClassVar[int] = 5
    """How many folds it makes, if it has a `cv` and that is not set."""
    dimensions = {
        **dict.fromkeys(("support", "scores", "variables"), ("feature",)),
        **dict.fromkeys(("selected", "order"), ("selected",)),
        "variable_names": ("variable",),
    }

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

    def checked(self) -> Any:
        # A generator of splits can be read only once, but every plan and fit needs them.
        if isinstance(splits := vars(self).get("cv"), Iterator):
            vars(self)["cv"] = list(splits)
        return super().checked()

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
        shuffles = hasattr(parameters, "cv") and (parameters.cv or Shuffled()).shuffles
        return Prescan(
            frozenset([task] if user.uses_target(_scoring(parameters)) else []), shuffles
        )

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

    def column_order(self) -> Array:
        if not hasattr(self, "order_"):
            return super().column_order()
        return self._output_columns(self._order)

    @property
    def _order(self) -> Array:
        """The kept columns, best first. Only selectors that rank them have it."""
        return vars(self)["order_"]

    def leading_columns(self, size: int) -> Array:
        return np.sort(self._output_columns(self._order[:size]))

    def _output_columns(self, chosen: Array) -> Array:
        return np.searchsorted(np.flatnonzero(self.support_), self._variables.features(chosen))

    def truncated(self, size: int) -> Self:
        smaller = copy.copy(self)
        order = self._order[:size]
        vars(smaller).update(n_features=size, n_features_=size, order_=order)
        features = self._variables.features(order)
        smaller.support_ = np.isin(np.arange(len(self.support_)), features)
        smaller.selected_ = self.selected_[np.isin(np.sort(self._order), order)]
        return smaller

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
        if hasattr(self, "variables_"):
            return replace(chosen, columns=self.get_feature_names_out())
        return replace(chosen, columns=self.selected_)

    @property
    def _variables(self) -> Variables:
        """Those of the fit."""
        return Variables.numbered(getattr(self, "variables_", np.arange(len(self.support_))))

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
        names = variable_names(data).tolist() if self.checked().include else []
        forced = set()
        for column in self.checked().include:
            if column in names:
                forced.add(names.index(column))
            elif str(column).isdecimal() and int(column) < len(names):
                forced.add(int(column))
            else:
                raise DataError(
                    f'{data.name}: {self.name} has no column "{column}" to include. '
                    f"{suggestion(str(column), names)} An earlier selection must include it too."
                )
        return tuple(sorted(forced))

    def _forced_mask(self, data: Dataset) -> Array:
        return np.isin(np.arange(len(Variables.of(data))), self._forced(data))

    def _has_fixed_size(self) -> bool:
        """Whether `n_features` is a number, which leaves room beside the forced columns."""
        given = self.checked()
        return isinstance(given.n_features, int) and given.n_features > len(given.include)

    def _sizes(self, data: Dataset) -> tuple[int, int]:
        """The fewest and the most columns that may be kept."""
        wanted, forced = self.checked().n_features, len(self._forced(data))
        width = len(Variables.of(data))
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
        variables, forced = Variables.of(data), np.array(self._forced(data), np.intp)
        widest_first = np.argsort(-variables.sizes, kind="stable")
        order = np.concatenate([forced, widest_first[~np.isin(widest_first, forced)]])
        chosen = np.sort(order[: self._sizes(data)[1]])
        output = data.select_columns(variables.features(chosen))
        if data.columns is None:
            return replace(output, columns=variable_names(data, chosen))
        return output

    def _keep(self, data: Dataset, sample: Dataset, subset: Subset | Array) -> None:
        variables, chosen = Variables.of(data), np.sort(np.asarray(subset, np.intp))
        self.support_ = np.zeros(data.shape[1], bool)
        self.support_[variables.features(chosen)] = True
        self.selected_, self.n_features_ = variable_names(data, chosen), len(chosen)
        if variables.categorical:
            self.variables_ = variables.repeat(np.arange(len(variables)))
            self.variable_names_ = variable_names(data)
        self.n_samples_, self.n_samples_used_ = data.shape[0], sample.shape[0]

    def _labelled(self, data: Dataset) -> LabelledData:
        """The rows to choose on, with their target."""
        sample = self._sample(data)
        return LabelledData(StackedRows((sample,)), self._target(data, sample))

    def _folds(self, labelled: LabelledData) -> tuple[Folds, Splitter]:
        parameters, sample, target = self.checked(), labelled.dataset, labelled.target
        usual = Shuffled(n_splits=self.default_splits)
        splitter = parameters.cv or default_splitter(usual, sample, target)
        return splitter.folds(Labels.of(sample, target, parameters.random_state or 0)), splitter

    def _problem(self, data: Dataset) -> tuple[LearningProblem, Splitter]:
        """What the step's learner is cross-validated on."""
        parameters, labelled, learner = self.checked(), self._labelled(data), self._target_user()
        assert isinstance(learner, Learner)
        (folds, splitter), target = self._folds(labelled), labelled.target
        problem = learner.for_target(target).problem(
            labelled.rows, target, folds, parameters.scoring, parameters.random_state or 0
        )
        return problem, splitter

    def _note_folds(self, splitter: Splitter, sample: Dataset) -> None:
        """Keep what the summary should say of them."""
        for finding in splitter.findings(sample):
            setattr(self, "duplicates_" if splitter.shuffles else "row_order_", finding)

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
        """The kept variables, from the highest score down. `scores` has one for each feature."""
        first = self._variables.first
        kept = np.flatnonzero(self.support_[first])
        return kept[np.argsort(-scores[first[kept]], kind="stable")]

    def _kept_columns(self, order: Array, caption: str = "") -> KeptColumns:
        names = getattr(self, "variable_names_", None)
        scores = self.learned()["scores"][self._variables.first]
        others = np.setdiff1d(np.flatnonzero(~np.isnan(scores)), order)
        others = others[np.argsort(-self._sign() * scores[others], kind="stable")]
        return KeptColumns(order, scores, caption, names, others)

    def _sign(self) -> int:
        """-1 if lower scores are better."""
        return 1

    def tables(self) -> dict[str, ModelTable]:
        tables = super().tables()
        if hasattr(self, "variables_"):
            first, values = self._variables.first, tables["features"].values
            values = {name: one[first] for name, one in values.items() if name != "variables"}
            tables["features"] = ModelTable({"feature": self.variable_names_}, values)
        return tables

    def findings(self) -> list[str]:
        kept = f"{self.n_features_:,} of {counted(len(self._variables), 'column')}"
        lines = [f"{kept}: {listing(self.selected_, _MOST_LISTED)}"]
        return lines + [
            vars(self)[key] for key in ("duplicates_", "row_order_") if key in vars(self)
        ]

    def notices(self) -> list[str]:
        if self.n_samples_used_ == self.n_samples_:
            return []
        return [
            f"the columns were chosen on a sample of {self.n_samples_used_:,} of the "
            f'{self.n_samples_:,} rows. "max_rows" sets its size.'
        ]

    def needs_target(self) -> bool:
        try:
            return self._target_user().uses_target(_scoring(self.checked()))
        except JobError:  # `fit` reports it
            return True


def _scoring(parameters: Any) -> str | None:
    return getattr(parameters, "scoring", None)
