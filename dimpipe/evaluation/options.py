"""The `evaluate` section of a job."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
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
from dimpipe.errors import JobError, suggestion
from dimpipe.evaluation.fidelity import SCORINGS
from dimpipe.io.files import expand
from dimpipe.io.options import Input
from dimpipe.learners.choices import AnyLearner, Auto
from dimpipe.learners.learner import Learner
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
from dimpipe.learners.target import Task, TaskParameter
from dimpipe.learners.third_party import Estimator
from dimpipe.params import EXAMPLE, Count, Section, doc, mistake_at, validated_choice

# With more rows than this, a holdout is precise enough, at a fifth of the cost of folds.
_MOST_ROWS_FOR_FOLDS = 10_000
_LABELS = ("target", "groups", "id")


def _is_number(value: Any) -> bool:
    spelled = isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e-?\d+)?%?", value)
    return bool(spelled) or isinstance(value, int | float)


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
    return test and test.model_dump(mode="json", by_alias=True, context=info.context)


class Evaluate(Section, title="evaluate"):
    """Refits every step on training rows alone, and scores a learner on the rest."""

    learner: Annotated[
        AnyLearner | None, doc("By default the wrapper's learner, or auto; with no target, none.")
    ] = None
    scoring: Annotated[
        Scoring,
        WrapValidator(lambda name, check: str(name) if name in SCORINGS else check(name)),
        doc(
            f"One of scikit-learn's names; or, with no learner, {' or '.join(SCORINGS)}. "
            "By default r2, accuracy, or roc_auc if one class has over 75% of the rows."
        ),
    ] = None
    cv: Annotated[
        CrossValidation | None, doc("Folds. By default 5, or a holdout above 10,000 rows.")
    ] = None
    test: Annotated[
        Any,
        PlainValidator(_test),
        PlainSerializer(_test_as_written),
        WithJsonSchema({"type": ["number", "string", "array", "object", "null"]}),
        doc("In place of folds: a fraction, {per_class: n}, or another input by any of its keys."),
    ] = None
    max_rows: Annotated[Count | None, doc("The most rows for the learner to train or test on.")] = (
        None
    )
    task: TaskParameter = "auto"
    _ordered: Ordered | None = PrivateAttr(None)
    """The folds of a step that takes the rows for a time series."""

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        if self.cv is not None and self.test is not None:
            raise mistake_at(("test",), 'evaluate takes "cv" or "test", not both. Remove one.')
        if self.scoring not in SCORINGS:
            (self.learner or Auto()).check(self.scoring, self.task)
        elif self.learner is not None:
            raise mistake_at(("learner",), f'{self.scoring} needs no learner. Remove "learner".')
        return self

    def learner_for(self, data: Dataset) -> Learner | None:
        """None if the reduced rows are to be judged by themselves."""
        nothing_to_predict = data.target is None and self.scoring is None and self.task == "auto"
        if self.learner is None and (nothing_to_predict or self.scoring in SCORINGS):
            return None
        return self.learner or Auto()

    def takes(self, task: Task) -> bool:
        """Whether the learner and the scoring leave the kind of target open, or want this one."""
        if self.scoring in SCORINGS or isinstance(self.learner, Estimator):
            return False
        return {(self.learner or Auto()).only, task_of(self.scoring)} <= {"auto", task}

    @property
    def test_input(self) -> Input | None:
        return self.test if isinstance(self.test, Input) else None

    def splitter(self, rows: int) -> Splitter:
        if self._ordered and isinstance(self.test, Holdout):
            return Latest(test_size=self.test.test_size, gap=self._ordered.gap)
        return self.test or self.cv or (Shuffled() if rows <= _MOST_ROWS_FOR_FOLDS else Holdout())


def _switch(value: Any) -> Any:
    if value is None or str(value).lower() in ("true", "yes", "on"):
        return {}
    return None if str(value).lower() in ("false", "no", "off") else value


EvaluateSection = Annotated[
    Evaluate | None,
    BeforeValidator(_switch, json_schema_input_type=Evaluate | bool | None),
    WrapSerializer(lambda value, write: write(value) or False),
    doc("Score the steps on held-out rows. On by default with a wrapper, sweep or compare."),
]


def settled(written: Evaluate | None, is_set: bool, steps: Sequence[Step]) -> Evaluate | None:
    """A job's evaluation, with whatever it leaves unsaid taken from its selections."""
    usual = {key: value for step in steps for key, value in step.evaluation_defaults().items()}
    by_default = not is_set and any(step.wraps_learner for step in steps)
    if not usual or (written is None and not by_default):
        return written
    given = {key: getattr(written, key) for key in written.model_fields_set} if written else {}
    # A recorded job spells out every default.
    given = {key: value for key, value in given.items() if value is not None or key != "cv"}
    task, ordered = usual.pop("task", "auto"), usual.pop("cv", None)
    if "learner" in given or given.get("scoring") in SCORINGS:
        usual = {}
    if given.get("test") is None:
        usual["cv"] = ordered
    section = Evaluate.model_validate(usual | given)
    if "task" not in given and section.takes(task):
        section = section.model_copy(update={"task": task})
    section._ordered = ordered
    return section


def check_apart(training: Input, test: Input) -> None:
    """Refuse test rows that are among the training rows, as under a glob or a folder."""
    if test.array != training.array:
        return
    known = _places(training)
    folders = {place for place in known if not place.endswith(".zarr")}
    for place in _places(test):
        if place in known or not folders.isdisjoint(map(str, PurePath(place).parents)):
            raise JobError(
                f"evaluate: the test input {test.path} is also read as part of the input "
                f"{training.path}, so its rows would not be held out. Leave it out of the input, "
                'or hold out a share, as in "test: 0.2".'
            )


def _places(options: Input) -> set[str]:
    found = ([path] if path.startswith(EXAMPLE) else expand(path) for path in options.paths)
    places = (str(place) for some in found for place in some)
    return {place if "://" in place else os.path.realpath(place) for place in places}


def with_whole_test_input(job: Any) -> Any:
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
    for key in (key for key in test if key not in keys):
        message = f'test has no parameter "{key}". {suggestion(str(key), keys)}'
        raise mistake_at(("evaluate", "test", key), message)
    # Labels carry over only as names inside another file. Otherwise they are the training rows'.
    elsewhere = test.get("path", training.get("path")) != training.get("path")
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
