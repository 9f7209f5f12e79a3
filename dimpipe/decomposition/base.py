"""The base class of steps that write rows as scores times a few components."""

from dataclasses import replace
from typing import Any, ClassVar

from dimpipe.arrays.core import Array
from dimpipe.base.inputs import as_dataset, like
from dimpipe.base.outputs import Components, ModelTable, StepFigure, variance_curves
from dimpipe.base.step import Step, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.errors import DataError
from dimpipe.linalg.projection import project
from dimpipe.units import counted


class ComponentStep(Step):
    """A subclass has the parameter `n_components`, and learns `components_`, one to a row."""

    invertible = True
    centers: ClassVar[bool] = True
    """Whether it subtracts `mean_`, which it then learns."""

    def _patterns(self) -> Array:
        """What one unit of each score adds to a row."""
        return self.learned()["components"]

    def _loadings(self) -> Array:
        """The components as tables and figures show them."""
        return self.learned()["components"]

    def _variance_ratios(self) -> Array | None:
        return self.learned().get("explained_variance_ratio")

    def _checked_count(self, data: Dataset, most: int) -> Any:
        """`n_components`, which may not be over `most`; or `most` if it is empty."""
        require_rows(data, self.name)
        wanted = self.checked().n_components or most
        if wanted > most:
            raise DataError(
                f"{data.name}: {self.name} was asked for {counted(wanted, 'component')}, but "
                f"{counted(data.shape[0], 'row')} x {data.shape[1]:,} feature(s) allow at most "
                f"{most:,}. Lower n_components."
            )
        return wanted

    def _centered(self, data: Dataset) -> Dataset:
        mean = self.learned()["mean"] if self.centers else None
        return replace(data, moments=None).rescaled(mean)

    def inverse_transform(self, X: Any) -> Any:
        """The points in the original columns that these scores stand for."""
        self.require_fitted()
        scores, patterns = as_dataset(X), self._patterns()
        if scores.shape[1] != len(patterns):
            raise DataError(
                f"{scores.name}: expected {counted(len(patterns), 'column')} of scores, "
                f"found {scores.shape[1]:,}."
            )
        rows = project(scores, patterns, self.features.names)
        return like(X, rows.rescaled(-self.learned()["mean"]) if self.centers else rows)

    def _names_out(self, names_in: Array) -> Array:
        return self._numbered(len(self.learned()["components"]))

    def inputs_used(self, outputs: Array) -> Array:
        return self.learned()["components"].any(axis=0)

    def tables(self) -> dict[str, ModelTable]:
        columns = dict(zip(self.get_feature_names_out(), self._loadings(), strict=True))
        return super().tables() | {"loadings": ModelTable(self.feature_labels(), columns)}

    def figures(self) -> list[StepFigure]:
        ratios = self._variance_ratios()
        curves = [] if ratios is None else variance_curves(ratios)
        return [*curves, Components(self._loadings(), ratios)]

    def quality(self) -> str:
        ratios = self._variance_ratios()
        return "" if ratios is None else f"{ratios.sum():.1%} of the variance"

    def _not_converged(self, iterations: int, measure: str, reached: float) -> str:
        """The notice of an iterative step, which has the parameters `tol` and `max_iter`."""
        parameters = self.checked()
        remedy = "Raise max_iter" if iterations >= parameters.max_iter else "Raise tol"
        return (
            f"stopped after {counted(iterations, 'iteration')} without converging: {measure} is "
            f"{reached:.1e}, and tol is {parameters.tol:g}. {remedy}, or ask for fewer components."
        )
