"""A scikit-learn-style estimator, named in a job or passed as an object.

Checking, saving and loading never import the class: only `Estimator.built` does, to plan or fit.
"""

import math
import re
from importlib import import_module
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr

from dimpipe.errors import JobError
from dimpipe.learners.learner import Learner
from dimpipe.learners.native import lightgbm_settings, tags_of
from dimpipe.learners.problem import LearningProblem
from dimpipe.learners.refit import weight_parameters
from dimpipe.learners.scoring.metrics import SILHOUETTE
from dimpipe.learners.target import Target, Task
from dimpipe.learners.uses_target import UsesTarget
from dimpipe.params import Scalar, doc, expecting

_METHODS = ("fit", "predict", "get_params", "set_params")
_CLUSTERERS = ("clusterer", "density_estimator")
# No special names: importing a package's `__main__` would run it as a program.
_CLASS_PATH = r"^[A-Za-z]\w*(\._?[A-Za-z]\w*)+$"
# YAML 1.2's scalars. PyYAML follows 1.1, where 1e-3 is text and "no" is false.
_TYPES = {
    r"true|false|True|False": lambda text: text.lower() == "true",
    r"[-+]?\d+": int,
    r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?": float,
}


def _typed(value: Any) -> Any:
    """Gives YAML scalars the type that their spelling suggests, since nothing declares one."""
    if isinstance(value, dict):
        # Keys have lost their quotes, so one of digits is a number, as in `class_weight`.
        return {
            _typed(Scalar(key)) if isinstance(item, Scalar) else key: _typed(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Scalar):
        return value
    kinds = (kind for pattern, kind in _TYPES.items() if re.fullmatch(pattern, value))
    return (str if value.quoted else next(kinds, str))(value)


class Estimator(Learner, title="estimator"):
    """Any installed estimator in scikit-learn's style. In Python, pass the object itself."""

    path: Annotated[
        str,
        Field(alias="class", pattern=_CLASS_PATH),
        expecting("a module and a class, such as sklearn.svm.SVC"),
        doc("Its module and class, such as sklearn.svm.SVC."),
    ]
    params: Annotated[dict[str, Any], BeforeValidator(_typed), doc("Its parameters.")] = {}
    _given: Any = PrivateAttr(None)

    @classmethod
    def of_object(cls, given: Any) -> "Estimator":
        kind = type(given)
        params = {key: _plain(value) for key, value in given.get_params(deep=False).items()}
        path = f"{kind.__module__.strip('_')}.{kind.__name__.lstrip('_')}"
        described = cls.model_construct(path=path, params=params)
        described._given = given
        return described

    @property
    def label(self) -> str:
        return self.path.rpartition(".")[2]

    def built(self) -> Any:
        if self._given is not None:
            from sklearn import clone

            return clone(self._given)
        module, _, name = self.path.rpartition(".")
        try:
            kind = getattr(import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise JobError(
                f'estimator: "{self.path}" cannot be found ({error}). Check it, or install it.'
            ) from None
        if not isinstance(kind, type) or not is_estimator(kind):
            raise JobError(
                f'estimator: "{self.path}" is not an estimator class, with {", ".join(_METHODS)}. '
                "Name one such as sklearn.svm.SVC."
            )
        try:
            return kind(**self.params)
        except TypeError as error:
            raise JobError(f'estimator: {error}. Correct its "params".') from None

    def _kind(self) -> str | None:
        built = self.built()
        tags = tags_of(built)
        return tags.estimator_type if tags else getattr(built, "_estimator_type", None)

    def uses_target(self, scoring: str | None) -> bool:
        # A clusterer has one only to be compared with, by a scoring such as adjusted_rand_score.
        return scoring not in (None, SILHOUETTE) or self._kind() not in _CLUSTERERS

    def check(self, scoring: str | None, task: Task) -> None:
        UsesTarget.check(self, scoring, task)  # whether it clusters is not known until it is built

    def check_scoring(self, target: Target | None, scoring: str) -> None:
        if scoring == SILHOUETTE and target is not None:
            raise JobError(f"{self.label} cannot be scored by {scoring}. Use it with a clusterer.")
        super().check_scoring(target, scoring)

    def task(self) -> Task:
        tasks: dict[Any, Task] = {"classifier": "classification", "regressor": "regression"}
        return tasks.get(self._kind(), "auto")

    def honours_weights(self) -> bool:
        return weight_parameters(self.built()) is not None

    def probabilistic(self) -> bool:
        return hasattr(self.built(), "predict_proba")

    def ranks_classes(self) -> bool:
        return self.probabilistic() or hasattr(self.built(), "decision_function")

    def estimator(self, problem: LearningProblem) -> Any:
        built = self.built()
        unseeded = {
            key: problem.seed
            for key, value in built.get_params().items()
            if key.rpartition("__")[2] == "random_state" and value is None
        }
        # Scores need a decision for each class, not for each pair. The fit is the same.
        shapes = [key for key in built.get_params() if key.endswith("decision_function_shape")]
        built.set_params(**lightgbm_settings(built.get_params()))
        return built.set_params(**unseeded, **dict.fromkeys(shapes, "ovr"))


def is_estimator(candidate: Any) -> bool:
    return all(callable(getattr(candidate, method, None)) for method in _METHODS)


def _plain(value: Any) -> Any:
    """A parameter in a form that JSON can hold, for `run.json` and the saved model."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    return value if value is None or isinstance(value, int | str) else repr(value)
