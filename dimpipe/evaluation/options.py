"""The `evaluate` section of a job."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    SerializationInfo,
    WithJsonSchema,
    WrapSerializer,
    WrapValidator,
    model_validator,
)

from dimpipe.base.step import Step
from dimpipe.data.dataset import Dataset
from dimpipe.errors import suggestion
from dimpipe.io.options import Input
from dimpipe.learners.by_date import default_splitter
from dimpipe.learners.choices import AnyLearner, Auto
from dimpipe.learners.learner import Learner
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.scoring.metrics import Scoring, task_of
from dimpipe.learners.splitters import (
    CrossValidation,
    Holdout,
    Latest,
    Ordered,
    PerClass,
    Shuffled,
    Splitter,
)
from dimpipe.learners.target import Target, Task, TaskParameter
from dimpipe.learners.third_party import Estimator
from dimpipe.params import Count, Section, doc, mistake_at, validated_choice

RECALL, TRUSTWORTHINESS = "neighbor_recall", "trustworthiness"
RECONSTRUCTION = "reconstruction_error"
FIDELITY_SCORINGS = (RECALL, TRUSTWORTHINESS, f"neg_{RECONSTRUCTION}")
"""The scorings that need no learner."""

# With more rows than this, a holdout is precise enough, at a fifth of the cost of folds.
_MOST_ROWS_FOR_FOLDS = 10_000
_LABELS = ("target", "groups", "id")


def _is_number(value: Any) -> bool:
    numeric = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e-?\d+)?%?", value)
    return bool(numeric) or isinstance(value, int | float)


def _test(value: Any) -> Holdout | PerClass | Input | None:
    if value is None or isinstance(value, Holdout | PerClass | Input):
        return value
    if _is_number(value):
        return validated_choice("test", {"test_size": value}, Holdout.model_validate)
    kind = PerClass if isinstance(value, dict) and "per_class" in value else Input
    return kind.model_validate(value)


def _test_as_written(test: Any, info: SerializationInfo) -> Any:
    if isinstance(test, Holdout):
        return test.test_size
    if test is None:
        return None
    return test.model_dump(mode="json", by_alias=True, context=info.context)


class Evaluate(Section, title="evaluate"):
    """Refits every step on training rows alone, and scores a learner on the rest."""

    learner: Annotated[
        AnyLearner | None, doc("By default the wrapper's learner, or auto; with no target, none.")
    ] = None
    scoring: Annotated[
        Scoring,
        WrapValidator(lambda name, check: str(name) if name in FIDELITY_SCORINGS else check(name)),
        doc(
            f"One of scikit-learn's names; or, with no learner, {', '.join(FIDELITY_SCORINGS)}. "
            "By default r2, accuracy, or roc_auc if one class has over 75% of the rows; with no "
            f"target, {RECALL}."
        ),
    ] = None
    metric: Annotated[
        Literal["euclidean", "cosine"], doc(f"What makes rows neighbours, for {RECALL}.")
    ] = "euclidean"
    cv: Annotated[
        CrossValidation | None,
        doc("Folds. By default 5, or a holdout above 10,000 rows; ordered if a date sorts them."),
    ] = None
    test: Annotated[
        Any,
        PlainValidator(_test),
        PlainSerializer(_test_as_written),
        WithJsonSchema({"type": ["number", "string", "array", "object", "null"]}),
        doc("In place of folds: a fraction, {per_class: n}, or another input by any of its keys."),
    ] = None
    repeats: Annotated[
        Count, Field(le=1000), doc("How many times to draw the folds or the holdout afresh.")
    ] = 1
    nested: Annotated[
        bool, doc("Also make a sweep's choice inside each fold, for a score that is not tuned.")
    ] = False
    max_rows: Annotated[Count | None, doc("The most rows for the learner to train or test on.")] = (
        None
    )
    task: TaskParameter = "auto"
    _ordered: Ordered | None = PrivateAttr(None)
    """Set if a step treats the rows as a time series, so that they must not be shuffled."""

    @model_validator(mode="before")
    @classmethod
    def _scoring_of_a_metric(cls, given: Any) -> Any:
        asks = isinstance(given, dict) and given.get("metric") == "cosine"
        return given | {"scoring": given.get("scoring") or RECALL} if asks else given

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if self.cv is not None and self.test is not None:
            raise mistake_at(("test",), 'evaluate takes "cv" or "test", not both. Remove one.')
        if self.repeats > 1 and self.test_input is not None:
            problem = "a separate test input would be the same in every repeat."
            raise mistake_at(("repeats",), f'{problem} Remove "repeats".')
        if self.metric == "cosine" and (self.scoring != RECALL or self.learner is not None):
            problem = f'"metric" is only for "scoring: {RECALL}", with no learner.'
            raise mistake_at(("metric",), f"{problem} Remove it, or set that.")
        if self.scoring not in FIDELITY_SCORINGS:
            (self.learner or Auto()).check(self.scoring, self.task)
        elif self.learner is not None:
            raise mistake_at(("learner",), f'{self.scoring} needs no learner. Remove "learner".')
        return self

    def learner_for(self, data: Dataset) -> Learner | None:
        """The learner, or None if the reduced rows are to be scored by their fidelity."""
        nothing_to_predict = data.target is None and self.scoring is None and self.task == "auto"
        if self.learner is None and (nothing_to_predict or self.scoring in FIDELITY_SCORINGS):
            return None
        return self.learner or Auto()

    def accepts_task(self, task: Task) -> bool:
        """Whether the learner and the scoring both allow this kind of target."""
        if self.scoring in FIDELITY_SCORINGS or isinstance(self.learner, Estimator):
            return False
        return {(self.learner or Auto()).only, task_of(self.scoring)} <= {"auto", task}

    @property
    def test_input(self) -> Input | None:
        return self.test if isinstance(self.test, Input) else None

    @property
    def splits_input(self) -> bool:
        """Whether the input's own rows are split, if only to make a nested choice."""
        return self.test_input is None or self.nested

    def inner(self, task: Task) -> Self:
        """The options for a nested choice among one split's training rows."""
        test = None if self.test_input else self.test
        return self.model_copy(update={"test": test, "task": task})

    def splitter(self, data: Dataset, target: Target | None) -> Splitter:
        splitter = self._whatever_the_dates(data.shape[0])
        if self.cv is None and isinstance(splitter, Shuffled | Holdout):
            return default_splitter(splitter, data, target)
        return splitter

    def _whatever_the_dates(self, rows: int) -> Splitter:
        if self._ordered and isinstance(self.test, Holdout):
            return Latest(test_size=self.test.test_size, gap=self._ordered.gap)
        default = Shuffled() if rows <= _MOST_ROWS_FOR_FOLDS else Holdout()
        return self.test or self.cv or self._ordered or default

    def prescan(self, data: Dataset) -> Prescan:
        """What must be known of the whole input before its rows are split."""
        learner, tasks = self.learner_for(data), set()
        if learner is not None and learner.uses_target(self.scoring):
            tasks.add(learner.wanted_task(self.scoring, self.task))
        if isinstance(self.test, PerClass):
            tasks.add("classification")
        splitter = self.inner(self.task)._whatever_the_dates(data.shape[0])
        return Prescan(frozenset(tasks), self.splits_input and splitter.shuffles)


def _from_boolean(value: Any) -> Any:
    if value is None or str(value).lower() in ("true", "yes", "on"):
        return {}
    return None if str(value).lower() in ("false", "no", "off") else value


EvaluateSection = Annotated[
    Evaluate | None,
    BeforeValidator(_from_boolean, json_schema_input_type=Evaluate | bool | None),
    WrapSerializer(lambda value, write: write(value) or False),
    doc("Score the steps on held-out rows. On by default with a wrapper, sweep or compare."),
]


def with_step_defaults(
    written: Evaluate | None, is_set: bool, steps: Sequence[Step]
) -> Evaluate | None:
    """A job's `evaluate` section, with what it leaves out taken from its selection steps.

    `is_set` tells `evaluate: false` from no section at all, which a wrapper turns on.
    """
    defaults = {key: value for step in steps for key, value in step.evaluation_defaults().items()}
    by_default = not is_set and any(step.wraps_learner for step in steps)
    if not defaults or (written is None and not by_default):
        return written
    given = {key: getattr(written, key) for key in written.model_fields_set} if written else {}
    # The job in a manifest has "cv: null" where it was left out.
    if given.get("cv") is None:
        given.pop("cv", None)
    # A step offers its folds only if it takes the rows for a time series.
    task, ordered = defaults.pop("task", "auto"), defaults.pop("cv", None)
    if "learner" in given or given.get("scoring") in FIDELITY_SCORINGS:
        defaults = {}
    if given.get("test") is None:
        defaults["cv"] = ordered
    section = Evaluate.model_validate(defaults | given)
    if "task" not in given and section.accepts_task(task):
        section = section.model_copy(update={"task": task})
    section._ordered = ordered
    return section


def complete_test_input(job: Any) -> Any:
    """A job as written, with the keys that a separate test input leaves out taken from `input`."""
    section = job.get("evaluate") if isinstance(job, dict) else None
    if not isinstance(section, dict):
        return job
    test = section.get("test")
    if not isinstance(test, str | os.PathLike | list | dict) or _is_number(test):
        return job
    training, test = (
        one if isinstance(one, dict) else {"path": one} for one in (job.get("input"), test)
    )
    if "per_class" in test:
        return job
    keys = ["per_class", *(field.alias or name for name, field in Input.model_fields.items())]
    for key in test:
        if key not in keys:
            message = f'test has no parameter "{key}". {suggestion(str(key), keys)}'
            raise mistake_at(("evaluate", "test", key), message)
    # A label is inherited only as a name to look up in another file. In the same file, or as a
    # file of its own, it would give the test rows the labels of the training rows.
    elsewhere = test.get("path", training.get("path")) != training.get("path")
    same_array = test.get("array", training.get("array")) == training.get("array")
    if not elsewhere and same_array and "where" in test:  # other rows of the same data
        return job | {"evaluate": section | {"test": training | test}}
    if not elsewhere and "target" in training and "target" not in test:
        raise mistake_at(
            ("evaluate", "test"), 'the test rows need a "target" of their own. Add it.'
        )
    kept = {
        key: value
        for key, value in training.items()
        if key not in _LABELS or (elsewhere and not isinstance(value, dict))
    }
    return job | {"evaluate": section | {"test": kept | test}}
