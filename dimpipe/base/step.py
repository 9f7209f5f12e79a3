"""The base class of steps: one declaration of parameters, and fitting any kind of input."""

import copy
import warnings
from dataclasses import dataclass, fields, replace
from enum import Enum
from functools import cache
from typing import Any, ClassVar, Protocol, Self, dataclass_transform, get_type_hints

import numpy as np
from pydantic import ValidationError, create_model, model_validator

from dimpipe.arrays.core import Array, DType
from dimpipe.arrays.ranges import squares_suit_float32
from dimpipe.base.inputs import as_dataset, like, with_labels
from dimpipe.base.outputs import Columns, ModelTable, StepFigure
from dimpipe.base.wording import for_python, in_python_terms
from dimpipe.data.alignment import Features
from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.data.schema import default_names
from dimpipe.engine.access import Access
from dimpipe.engine.session import reserving
from dimpipe.errors import DataError, JobError
from dimpipe.params import Mistake, Section


class Role(Enum):
    """What a step does to the rows."""

    PREPARES = "readies the columns for other steps, as `standardize` does"
    REDUCES = "makes new columns from the old"
    SELECTS = "keeps some of the columns as they are"
    DESCRIBES = "learns something about the rows, and passes them on unchanged"


@dataclass(frozen=True)
class StepPlan:
    """What a step will do with data of some shape, under the current budget."""

    method: str
    """In words, for `dimpipe plan`."""
    passes: int
    access: Access
    """How it reads the data, with the peak memory of the whole fit."""
    output: Dataset
    """The meta of its output, for planning later steps. It cannot be read."""
    more_passes: str = ""
    """When it would need more than `passes`."""
    model_bytes: int = 0
    """The size of what it learns."""
    scatter: DType | None = None
    """If its first pass finds the scatter matrix, in what precision. Steps can share that pass."""
    held_bytes: int = 0
    """What the fit keeps between its passes. The engine leaves room for it in each of them."""
    numba: bool = False
    """Whether the fit runs compiled loops. The engine leaves room for Numba, once."""
    choices: Any = None
    """What planning decided, such as a solver, for `_fit` to follow. It holds no dataset."""
    input: Dataset | None = None
    """The dataset that it was planned for. A step's own `plan` leaves this out."""

    def suits(self, data: Dataset) -> bool:
        """Whether this data turned out as it was planned, so that the plan stands."""
        return self.input is not None and _planning_facts(self.input) == _planning_facts(data)


def _planning_facts(data: Dataset) -> tuple[Any, ...]:
    """The facts about a dataset on which a plan depends."""
    layout = data.source, data.shape, data.dtype, data.density, len(data.stages)
    scale = data.view.scale
    # A plan supposes that the scales to be learned are moderate, and may choose float32 for them.
    with np.errstate(over="ignore"):
        moderate = scale is None or squares_suit_float32(scale**2)
    edits = data.view.shift is None, scale is None, moderate
    labels = map(id, (data.target, data.groups, data.weights, data.duplicates, data.keep))
    return *layout, *edits, *labels, data.task


class Scan(Protocol):
    """Reads the input before any step, and notes its findings on the dataset. `|` joins two."""

    def __or__(self, other: Any, /) -> Self: ...

    def plan(self, data: Dataset) -> StepPlan | None:
        """Its plan, or None if it has nothing to read."""

    def with_named_task(self, data: Dataset) -> Dataset:
        """The dataset with those findings that need no reading."""

    def run(self, data: Dataset) -> Dataset: ...


@dataclass_transform(eq_default=False)
class Step:
    """A subclass declares its parameters as annotated fields, and fits and transforms Datasets.

    Learned attributes end in an underscore and are arrays, numbers or text. They are all that is
    saved, so `_transform` may use nothing else.
    """

    name: ClassVar[str]
    """What a job calls it."""
    shorthand: ClassVar[str] = ""
    """The parameter that a job may give alone, as in `weight: coslat`."""
    dimensions: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Names for the axes of learned arrays. Axes of one name must have one length."""
    shares_moments: ClassVar[bool] = False
    """Whether its output carries the moments that its pass found, for the next step to use."""
    role: ClassVar[Role] = Role.REDUCES
    invertible: ClassVar[bool] = False
    """Whether it has `inverse_transform`."""
    wraps_learner: ClassVar[bool] = False
    """Whether it tunes on a learner's scores. A job with such a step is evaluated by default."""
    drops_rows: ClassVar[bool] = False
    takes_missing: ClassVar[bool] = False
    takes_negative: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        dataclass(cls, eq=False, repr=False)

    @classmethod
    @cache
    def parameters(cls) -> type[Section]:
        """The declared parameters as a Pydantic model."""
        hints = get_type_hints(cls, include_extras=True)
        # Inherited parameters are keyword-only, and are listed last.
        own_first = sorted(fields(cls), key=lambda field: field.kw_only is True)  # type: ignore[arg-type]
        declared: Any = {field.name: (hints[field.name], field.default) for field in own_first}
        rules: Any = {"rules": model_validator(mode="after")(lambda one: cls.check_rules(one))}
        return create_model(
            cls.name, __base__=Section, __doc__=cls.__doc__, __validators__=rules, **declared
        )

    @classmethod
    def check_rules(cls, parameters: Any) -> Any:
        """Return the parameters, or raise `mistake_at` if they do not go together."""
        return parameters

    def checked(self) -> Any:
        """The parameters, validated and in their declared types."""
        try:
            return self.parameters().model_validate(self._given())
        except ValidationError as error:
            raise JobError(Mistake.of(error, self.name).message) from None

    def saved_parameters(self) -> dict[str, Any]:
        """The parameters as JSON. A step refuses here those that only Python can express."""
        return self.checked().model_dump(mode="json", by_alias=True)

    def unfitted(self, **changes: Any) -> Self:
        """A new step with the same parameters, but for these."""
        return type(self)(**self._given() | changes)

    def _given(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def annotations_used(self) -> list[str]:
        """What it reads of the rows' `obs`. A job sets such columns apart from the features."""
        return []

    def needs_target(self) -> bool:
        return False

    @property
    def passes_missing(self) -> bool:
        """Whether `transform` accepts gaps. Columns that are only chosen keep theirs."""
        return self.takes_missing or self.role is Role.SELECTS

    def honours_weights(self) -> bool:
        """Whether its fit counts each row by its weight. If not, weighted rows are refused."""
        return False

    def check_weights(self, data: Dataset) -> None:
        if data.weights is not None and not self.honours_weights():
            raise JobError(
                f"{data.name}: {self.name} cannot honour row weights. Remove the weights, or use a "
                "step that is made from moments: pca, svd, factor_analysis or a selection."
            )

    def planned_for(self, data: Dataset) -> StepPlan:
        """Its `plan` for the rows that count. Those of zero weight are still in the output."""
        self.check_weights(data)
        counted = data.counted_rows()
        plan = self.plan(counted)
        output = plan.output if counted is data else plan.output.with_rows_of(data)
        return replace(plan, input=data, output=output)

    def plan(self, data: Dataset) -> StepPlan:
        """Say what `fit` will do, or raise what it would, without reading any values."""
        raise NotImplementedError

    def plan_with_scatter(self, data: Dataset, plan: StepPlan, precision: DType) -> StepPlan:
        """For a step that `shares_moments`: its plan, if the next step wants the scatter matrix."""
        return plan

    def _fit(self, data: Dataset, plan: StepPlan) -> Dataset | None:
        """Learn. Return None, or the training rows' output if the fit has it at hand."""
        raise NotImplementedError

    def _transform(self, data: Dataset) -> Dataset:
        """Edit or map the dataset, whose columns are those of training."""
        raise NotImplementedError

    def transforming_passes(self) -> int:
        """The passes that `transform` makes at once. Most steps leave their work pending."""
        return 0

    def prescan(self) -> Scan | None:
        """What it needs to know of the input, as that is before any step."""
        return None

    def settled_for(self, data: Dataset) -> Self:
        """The step to fit on folds. What it infers from the labels is fixed from all the rows."""
        return self

    def nested_parameter(self) -> str | None:
        """A parameter, such as "n_components", whose lower values give a subset of the output.

        A sweep then fits the largest value only, and gets the others from `truncated`.
        """
        return None

    def covering(self, smallest: int) -> Self:
        """The step to fit, if it is then to be `truncated` to sizes down to this one."""
        return self

    def column_order(self) -> Array:
        """The output's columns, in the order in which a rising `nested_parameter` adds them."""
        return np.arange(len(self.get_feature_names_out()))

    def leading_columns(self, size: int) -> Array:
        """The output columns that a fit with this lower `nested_parameter` would give."""
        return np.sort(self.column_order()[:size])

    def truncated(self, size: int) -> Self:
        """A copy that transforms and inverts as a fit at this lower `nested_parameter` would."""
        smaller, learned = copy.copy(self), self.learned()
        for name, axes in self.dimensions.items():
            if "component" in axes and name in learned:
                leading = (slice(None),) * axes.index("component") + (slice(size),)
                vars(smaller)[f"{name}_"] = learned[name][leading]
        vars(smaller).update(n_components=size, n_components_=size)
        return smaller

    def evaluation_defaults(self) -> dict[str, Any]:
        """Defaults for the `evaluate` of a job with this step."""
        return {}

    def inputs_used(self, outputs: Array) -> Array:
        """A mask of the input columns on which the output columns in this mask depend."""
        return np.ones(self.n_features_in_, bool)

    def tables(self) -> dict[str, ModelTable]:
        """What can be exported. By default, the vectors that `dimensions` declares."""
        tables = {}
        if by_feature := self._vectors_along("feature"):
            tables["features"] = ModelTable(self.feature_labels(), by_feature)
        if by_component := self._vectors_along("component"):
            if "explained_variance_ratio" in by_component:
                shares = by_component["explained_variance_ratio"]
                by_component["cumulative_ratio"] = np.cumsum(shares)
            labels = {"component": self.get_feature_names_out()}
            tables["variance"] = ModelTable(labels, by_component)
        return tables

    def _vectors_along(self, dimension: str) -> Columns:
        learned = self.learned().items()
        return {name: one for name, one in learned if self.dimensions.get(name) == (dimension,)}

    def feature_labels(self) -> Columns:
        """The input columns' names, and their coordinates if they lie on a grid."""
        names, grid = self.features.names, self.grid
        if names is None:
            names = np.arange(self.n_features_in_) if grid is None else grid.flat_indices
        labels = {"feature": names}
        if grid is not None and (len(grid.shape) > 1 or grid.coordinates):
            labels |= {dimension: grid.along(dimension) for dimension in grid.dimensions}
        return labels

    def figures(self) -> list[StepFigure]:
        """What the report should show of the fit."""
        return []

    def quality(self) -> str:
        """How well the output stands for the input, such as "95% of the variance"."""
        return ""

    def findings(self) -> list[str]:
        """What the fit found, as lines for a summary."""
        return []

    def notices(self) -> list[str]:
        """What a user should know before trusting the result."""
        return []

    @in_python_terms()
    def fit(self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None) -> Self:
        """Rows of one of the `groups` share a fold, in a step that has folds."""
        self._fit_input(X, y, groups, sample_weight)
        return self

    @in_python_terms()
    def fit_transform(
        self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Any:
        data, rows = self._fit_input(X, y, groups, sample_weight)
        return like(X, self._transform(data) if rows is None else rows, gaps=self.passes_missing)

    @in_python_terms()
    def transform(self, X: Any) -> Any:
        return like(
            X, self.transform_dataset(as_dataset(X, self.features)), gaps=self.passes_missing
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        self.require_fitted()
        known = getattr(self, "feature_names_in_", None)
        names = known if input_features is None else np.asarray(input_features, object)
        if names is None:
            names = default_names(range(self.n_features_in_))
        if known is not None and not np.array_equal(names, known):
            raise DataError("input_features is not equal to feature_names_in_")
        if len(names) != self.n_features_in_:
            raise DataError(f"input_features should have length equal to {self.n_features_in_}")
        return self._names_out(names)

    def _names_out(self, names_in: Array) -> Array:
        return names_in

    def _numbered(self, count: int) -> Array:
        """Names for new columns: pca0, pca1 and so on."""
        return np.array([f"{self.name}{number}" for number in range(count)], object)

    @property
    def grid(self) -> Grid | None:
        """Where the fitted columns lay: `step.grid.unflatten(step.components_)` gives maps."""
        return self.features.grid

    @property
    def features(self) -> Features:
        """The columns that it was fitted on."""
        fitted = getattr(self, "_features", None) or Features(None, None)
        return replace(fitted, names=getattr(self, "feature_names_in_", None))

    def learned(self) -> dict[str, Any]:
        """The learned attributes, without their trailing underscores."""
        return {
            name[:-1]: value
            for name, value in vars(self).items()
            if name.endswith("_") and not name.startswith("_")
        }

    def fit_dataset(self, data: Dataset, plan: StepPlan | None = None) -> Dataset | None:
        """`fit` without conversions or warnings; returns what `_fit` does.

        It plans for itself, unless `plan` suits the data.
        """
        self.checked()
        for name in self.learned():
            delattr(self, f"{name}_")
        if plan is None or not plan.suits(data):
            plan = self.planned_for(data)
        counted = data.counted_rows()
        with reserving(plan.held_bytes, numba=plan.numba):
            rows = self._fit(counted, plan)
        if rows is not None and counted is not data:
            rows = rows.with_rows_of(data) if self.shares_moments else None
        self.n_features_in_ = data.shape[1]
        self._features = Features.of(data)
        if data.columns is not None:
            self.feature_names_in_ = np.asarray(data.columns, object)
        return rows

    def transform_dataset(self, data: Dataset) -> Dataset:
        return self._transform(self._aligned(data))

    def _fit_input(
        self, x: Any, y: Any, groups: Any, weights: Any
    ) -> tuple[Dataset, Dataset | None]:
        data = with_labels(as_dataset(x), y if self.needs_target() else None, weights, groups)
        rows = self.fit_dataset(data)
        warn(x, data, self.notices())
        return data, rows

    def _aligned(self, data: Dataset) -> Dataset:
        """The columns that were fitted, matched by name or coordinate, or else by position."""
        self.require_fitted()
        data = self.features.taken_from(data)
        if data.shape[1] != self.n_features_in_:
            raise DataError(
                f"{data.name} has {data.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give it the columns it was fitted on."
            )
        return data

    @property
    def fitted(self) -> bool:
        return hasattr(self, "n_features_in_")

    def require_fitted(self) -> None:
        if not self.fitted:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")


def warn(x: Any, data: Dataset, notices: list[str]) -> None:
    """Warn of a fit's notices, and of those from opening `x` if it was not a Dataset already."""
    for notice in notices if isinstance(x, Dataset) else [*data.notices, *notices]:
        warnings.warn(for_python(notice), stacklevel=5)


def require_rows(data: Dataset, step: str, least: int = 2) -> None:
    if data.shape[0] < least:
        raise DataError(
            f"{data.name}: {step} needs at least {least} rows, but found {data.shape[0]} sample(s)."
        )
