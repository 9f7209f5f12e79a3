"""The `factor_analysis` step, and the table of loadings that it prints."""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import StepPlan, require_rows
from dimpipe.data.dataset import Dataset
from dimpipe.data.schema import default_names
from dimpipe.decomposition.base import ComponentStep
from dimpipe.decomposition.correlations import count_supported, find_correlations, plan_correlations
from dimpipe.decomposition.factor_analysis.likelihood import (
    FactorModel,
    degrees_of_freedom,
    fit_factors,
    most_factors,
)
from dimpipe.decomposition.rotation import Rotation, rotation_matrix
from dimpipe.errors import DataError, listing
from dimpipe.linalg.eigen import canonical_signs
from dimpipe.linalg.projection import project
from dimpipe.params import Count, Fraction, doc
from dimpipe.units import counted

# The table of loadings is cut to what fits on a screen.
_MOST_ROWS, _MOST_FACTORS, _LONGEST_NAME = 40, 10, 30
# It leaves smaller loadings blank, as R does.
_SMALLEST = 0.1


class FactorAnalysis(ComponentStep):
    """Maximum-likelihood factor analysis: a few common factors, and noise of each column's own.

    The correlations are modelled as loadings @ factor_correlation @ loadings.T plus a diagonal of
    uniquenesses, and rows become regression scores. One pass, shared with a `standardize` before
    it, and one more if the number of factors is left open and is in doubt; iterations never touch
    the data. Memory grows as columns x the lesser of columns and rows.
    """

    name = "factor_analysis"
    dimensions = {
        "components": ("component", "feature"),
        "loadings": ("feature", "component"),
        "score_weights": ("feature", "component"),
        "factor_correlation": ("component", "other_component"),
        **dict.fromkeys(["explained_variance", "explained_variance_ratio"], ("component",)),
        **dict.fromkeys(["mean", "noise_variance", "uniquenesses", "communalities"], ("feature",)),
    }

    n_components: Annotated[
        Count | None,
        doc("How many factors. Empty takes those that beat shuffled data (parallel analysis)."),
    ] = None
    rotation: Annotated[
        Rotation | None, doc("varimax keeps factors uncorrelated; promax and oblimin do not.")
    ] = "none"
    min_uniqueness: Annotated[
        Fraction, doc("The least share of a column's variance that is left as its own noise.")
    ] = 0.005
    tol: Annotated[
        Fraction, doc("Stop when no log uniqueness changes the misfit faster than this.")
    ] = 1e-5
    max_iter: Annotated[Count, doc("The most iterations.")] = 1000

    def honours_weights(self) -> bool:
        return True

    def plan(self, data: Dataset) -> StepPlan:
        require_rows(data, self.name)
        if categorical := [category.name for category in data.categories]:
            raise DataError(
                f"{data.name}: factor_analysis cannot take categorical columns "
                f"({listing(categorical)}), since its factors would only show that their levels "
                'exclude each other. Leave them out, or use "standardize" and "pca", which is FAMD.'
            )
        width = data.shape[1]
        count = self._most_factors(data, width, "feature(s)")
        reading = plan_correlations(data, counting=self.checked().n_components is None)
        return replace(
            reading,
            method=f"{reading.method}, then maximum likelihood",
            output=data.meta(count),
            model_bytes=3 * 8 * count * width,
        )

    def _most_factors(self, data: Dataset, width: int, noun: str) -> int:
        """`n_components` if it is given and can be had, and otherwise the most that can."""
        most = min(most_factors(width), data.shape[0] - 1)
        wanted = self.checked().n_components or max(most, 1)
        if wanted <= most:
            return wanted
        remedy = f"Lower n_components to {most}" if most else "It needs at least 3 columns"
        raise DataError(
            f"{data.name}: factor_analysis cannot find {counted(wanted, 'factor')}, since "
            f"{counted(data.shape[0], 'row')} x {width:,} {noun} determine at most {most:,}. "
            f"{remedy}."
        )

    def _fit(self, data: Dataset, plan: StepPlan) -> None:
        parameters = self.checked()
        moments, correlation = find_correlations(data, plan)
        varying, spread = np.flatnonzero(moments.varies), np.sqrt(moments.variance)
        count = self._most_factors(data, len(varying), "columns that vary")
        if parameters.n_components is None:
            self.n_supported_ = count_supported(data, moments, correlation)
            count = min(max(self.n_supported_, 1), count)
        model = fit_factors(
            correlation, count, parameters.min_uniqueness, parameters.tol, parameters.max_iter
        )

        self.mean_, self.n_samples_, self.n_components_ = moments.mean, round(moments.count), count
        loadings, self.uniquenesses_ = np.zeros((len(spread), count)), np.ones(len(spread))
        loadings[varying], self.uniquenesses_[varying] = model.loadings, model.uniquenesses
        self.communalities_ = np.sum(loadings**2, axis=1)
        self.noise_variance_ = self.uniquenesses_ * spread**2
        self._rotate(loadings, spread, parameters.rotation or "none")
        self._test_fit(model, spread[varying], data.effective_size)
        if data.weighting is not None:
            self.weights_note_ = data.weighting.describe_tests()
        self.n_iter_, self.gradient_ = model.iterations, model.gradient
        self.converged_ = model.gradient <= parameters.tol

    def _rotate(self, loadings: Array, spread: Array, rotation: Rotation) -> None:
        """Learn the rotated factors, in order of variance, with each largest loading positive."""
        matrix = rotation_matrix(loadings, rotation)
        inverse = np.linalg.inv(matrix)
        variances = np.diag(inverse @ (loadings.T @ loadings) @ matrix)
        order = np.argsort(-variances, kind="stable")
        signs = canonical_signs((loadings @ matrix).T[order])
        matrix, inverse = matrix[:, order] * signs, inverse[order] * signs[:, None]
        self.loadings_, self.factor_correlation_ = loadings @ matrix, inverse @ inverse.T
        self.components_ = self.loadings_.T * spread
        self.explained_variance_ = variances[order]
        self.explained_variance_ratio_ = variances[order] / np.count_nonzero(spread)
        # The factors' mean given a row (Thomson's regression scores), by Woodbury's identity.
        weighted = loadings / self.uniquenesses_[:, None]
        weights = weighted @ np.linalg.solve(np.eye(len(order)) + loadings.T @ weighted, inverse.T)
        self.score_weights_ = weights / np.where(spread > 0, spread, 1)[:, None]

    def _test_fit(self, model: FactorModel, spread: Array, effective_size: float) -> None:
        """The likelihood-ratio test against any covariance, with Bartlett's correction."""
        from scipy.special import chdtrc

        rows, (width, count) = self.n_samples_, model.loadings.shape
        corrected = effective_size - 1 - (2 * width + 5) / 6 - 2 * count / 3
        self.degrees_of_freedom_ = degrees_of_freedom(width, count)
        self.chi_square_ = self.p_value_ = math.nan
        if self.degrees_of_freedom_ and corrected > 0:
            self.chi_square_ = corrected * model.discrepancy
            self.p_value_ = float(chdtrc(self.degrees_of_freedom_, self.chi_square_))
        # Maximum-likelihood variances divide by n, and `spread` came from n - 1.
        log_variances = np.log(2 * np.pi * spread**2 * (rows - 1) / rows)
        self.log_likelihood_ = float(-rows / 2 * (model.misfit + log_variances.sum()))

    def _transform(self, data: Dataset) -> Dataset:
        weights = np.ascontiguousarray(self.score_weights_)
        return project(self._centered(data), weights, self._numbered(weights.shape[1]))

    def _column_names(self) -> Array:
        numbered = default_names(range(self.n_features_in_))
        return getattr(self, "feature_names_in_", numbered)

    def _loadings(self) -> Array:
        return self.loadings_.T

    def findings(self) -> list[str]:
        rotation, shares = self.checked().rotation or "none", self.explained_variance_ratio_
        turned = "unrotated" if rotation == "none" else f"rotated by {rotation}"
        test = "no test of fit, since the columns depend on each other or the rows are too few"
        if not self.degrees_of_freedom_:
            test = "no test of fit, since the model has no degrees of freedom"
        elif not math.isnan(self.chi_square_):
            p_value = f"= {self.p_value_:.3g}" if self.p_value_ >= 1e-300 else "< 1e-300"
            test = (
                f"chi-square {self.chi_square_:,.2f} on {self.degrees_of_freedom_:,} degrees of "
                f"freedom, p {p_value}"
            )
        oblique = self.factor_correlation_ if rotation in ("promax", "oblimin") else None
        names = self._column_names()
        factors = counted(len(shares), "factor")
        if getattr(self, "n_supported_", 0) == len(shares):
            factors += " (by parallel analysis)"
        return [
            f"{factors} with {shares.sum():.1%} of the variance, {turned}",
            test,
            *([self.weights_note_] if hasattr(self, "weights_note_") else []),
            *_loadings_table(names, self.loadings_, self.uniquenesses_, shares, oblique),
        ]

    def notices(self) -> list[str]:
        notices, names, least = [], self._column_names(), self.checked().min_uniqueness
        if getattr(self, "n_supported_", None) == 0:
            notices.append(
                "parallel analysis finds no factor: the columns correlate no more than shuffled "
                "ones do. One factor is kept, and it may be only noise."
            )
        if not self.converged_:
            notices.append(self._not_converged(self.n_iter_, "the gradient", self.gradient_))
        if len(bounded := names[self.uniquenesses_ <= least]):
            notices.append(
                f"a Heywood case: the uniqueness is held at {least:g} for {listing(bounded)}. "
                "There may be too many factors, too few rows, or columns that repeat others."
            )
        if len(constant := names[self.noise_variance_ == 0]):
            notices.append(f"constant columns take no part in the model: {listing(constant)}.")
        return notices


def _loadings_table(
    names: Array, loadings: Array, uniquenesses: Array, shares: Array, correlation: Array | None
) -> list[str]:
    """The loadings as lines of text, grouped by main factor; of a large model, the strongest."""
    count = min(loadings.shape[1], _MOST_FACTORS)
    titles = [f"factor{number}" for number in range(count)]
    shown = _chosen_rows(np.abs(loadings[:, :count]))
    rows = [["", *titles, "uniqueness"]]
    for at in shown:
        cells = [f"{one:.2f}" if abs(one) >= _SMALLEST else "" for one in loadings[at, :count]]
        rows.append([_label(names[at]), *cells, f"{uniquenesses[at]:.3f}"])
    rows.append(["variance", *(f"{share:.1%}" for share in shares[:count])])
    if correlation is not None:
        for at in range(1, count):
            rows.append([f"r with {titles[at]}", *(f"{r:.2f}" for r in correlation[at, :at])])

    first = max(len(row[0]) for row in rows)
    lines = [_line(row, first, rows[0]) for row in rows]
    if (len(shown), count) != loadings.shape:
        lines.append(
            f"({len(shown):,} of {len(names):,} columns and {count:,} of "
            f"{loadings.shape[1]:,} factors; the model has all the loadings)"
        )
    return lines


def _chosen_rows(sizes: Array) -> Array:
    order = np.lexsort((-sizes.max(axis=1), sizes.argmax(axis=1)))
    if len(order) <= _MOST_ROWS:
        return order
    strongest = np.argsort(-sizes, axis=0, kind="stable")[: _MOST_ROWS // sizes.shape[1]]
    return order[np.isin(order, strongest)]


def _label(name: object) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def _line(row: list[str], first: int, titles: list[str]) -> str:
    cells = (cell.rjust(len(title)) for cell, title in zip(row[1:], titles[1:], strict=False))
    return "  ".join([row[0].ljust(first), *cells]).rstrip()
