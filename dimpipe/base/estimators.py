"""The steps as scikit-learn estimators, which is how Python callers get them.

Importing scikit-learn takes longer than most small jobs, so a job uses the plain steps.
"""

from functools import cache
from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin

from dimpipe.base.step import Role, Step
from dimpipe.params import Choice, with_parameter
from dimpipe.registry import step_class


class SklearnMixin(Step, TransformerMixin, BaseEstimator):
    """What a step needs to be a scikit-learn transformer."""

    # `set_output` wraps only the methods that a subclass of its mixin defines.
    def transform(self, X: Any) -> Any:
        return super().transform(X)

    def fit_transform(  # type: ignore[override]
        self, X: Any, y: Any = None, groups: Any = None, sample_weight: Any = None
    ) -> Any:
        return super().fit_transform(X, y, groups, sample_weight)

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn; `learner__n_neighbors` also reaches into a choice."""
        super().set_params(**{key: value for key, value in params.items() if "__" not in key})
        for key, value in params.items():
            name, *path = key.split("__")
            if path and isinstance(choice := getattr(self, name, None), str | dict | Choice):
                setattr(self, name, with_parameter(choice, path, value))
            elif path:
                super().set_params(**{key: value})
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return self.fitted

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.takes_missing
        tags.input_tags.positive_only = not self.takes_negative
        # A loaded model must not import the estimator that it names, as `needs_target` would.
        selected = self.fitted and self.role is Role.SELECTS
        tags.target_tags.required = hasattr(self, "n_classes_") if selected else self.needs_target()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@cache
def estimator_class(name: str) -> Any:
    """The class `dimpipe.PCA` for "pca", and so on. Pickle finds it again by that public name."""
    step = step_class(name)
    return type(
        step.__name__, (SklearnMixin, step), {"__module__": "dimpipe", "__doc__": step.__doc__}
    )
