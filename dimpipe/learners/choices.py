"""The learners that a job can name."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dimpipe.arrays.core import Array
from dimpipe.engine.access import Access, highest
from dimpipe.learners.clusters import ClusterScorer
from dimpipe.learners.gaussian.lda_rows import LdaFromRows
from dimpipe.learners.gaussian.models import fit_lda, fit_naive_bayes, fit_qda, fit_ridge
from dimpipe.learners.gaussian.scorer import GaussianScorer
from dimpipe.learners.knn.scorer import KnnScorer, score_prefixes, scored_from_votes
from dimpipe.learners.learner import Learner
from dimpipe.learners.linear.least_squares import LeastSquares
from dimpipe.learners.linear.logistic import LogisticScorer
from dimpipe.learners.linear.sparse_ridge import SparseRidge
from dimpipe.learners.problem import LearningProblem, Scorer, Scores
from dimpipe.learners.scoring.metrics import BRIER, FROM_ERRORS, SQUARED_ERROR
from dimpipe.learners.target import Target
from dimpipe.learners.third_party import Estimator, is_estimator
from dimpipe.params import Count, OneOf, doc, expecting

# With more columns than this, a matrix of their products costs more than it saves.
_MOST_LOGISTIC_COLUMNS = 2000
# scikit-learn fits ridge regression to sparse rows by iteration.
_SPARSE_TOLERANCE = 1e-8
# With fewer training rows than this for each column, the default ridge tries larger penalties.
_ROWS_PER_COLUMN, _FEWEST_TUNING_ROWS = 10, 12
_ALPHAS_PER_ROW = np.array([0.03, 0.3, 3, 30])

_Standardize = Annotated[
    bool, doc("Penalize the weights of standardized columns; false gives scikit-learn's penalty.")
]


class Linear(Learner, title="linear"):
    """Ordinary least squares; for classes, on an indicator of each."""

    takes_weights = True

    @property
    def penalty(self) -> tuple[float, bool]:
        """Its weight, and whether it is on standardized columns."""
        return 0.0, True

    def probabilistic(self) -> bool:
        return False

    def class_loss(self) -> str:
        return SQUARED_ERROR

    def estimator(self, problem: LearningProblem) -> Any:
        from sklearn import linear_model

        alpha, standardize = self.penalty
        model: Any = linear_model.LinearRegression()
        if problem.n_classes and problem.scoring not in FROM_ERRORS:
            solver = "auto" if alpha else "svd"
            model = linear_model.RidgeClassifier(alpha, solver=solver, tol=_SPARSE_TOLERANCE)
        elif alpha:
            model = linear_model.Ridge(alpha, tol=_SPARSE_TOLERANCE)
        return _standardized(model, problem) if standardize else model

    def sparse_scorer(self, problem: LearningProblem) -> Scorer | None:
        # With no penalty, iteration would not find the shortest solution to any precision.
        return SparseRidge(problem, *self.penalty) if self.penalty[0] else None

    def fast_scorer(self, problem: LearningProblem) -> Scorer | None:
        if problem.scoring in FROM_ERRORS:
            return LeastSquares(problem, *self.penalty)
        if problem.n_classes:
            return GaussianScorer(problem, partial(fit_ridge, *self.penalty))
        return None

    def fast_up_to(self, problem: LearningProblem) -> int:
        return problem.fewest_training_rows - 1


class Ridge(Linear, title="ridge"):
    """Least squares with a penalty on the squared weights."""

    alpha: Annotated[float, Field(ge=0), doc("The weight of the penalty.")] = 1.0
    standardize: _Standardize = True

    @property
    def penalty(self) -> tuple[float, bool]:
        return self.alpha, self.standardize


class TunedRidge(Ridge, title="ridge"):
    """The default for numbers. In an evaluation of many columns, it tunes its penalty.

    With as many columns as rows, a penalty of 1 fits the noise, and scores far below the baseline.
    """

    def plan_leading(self, problem: LearningProblem, sizes: Sequence[int]) -> tuple[Access, int]:
        many, plans = _needs_tuning(problem, sizes), []
        if not many.all():
            plans.append(super().plan_leading(problem, list(compress(sizes, ~many))))
        if many.any():
            large = list(compress(sizes, many))
            tuning = super().plan_leading(_for_tuning(problem), large)
            plans += [tuning] * (1 + len(_ALPHAS_PER_ROW))
            if problem.observer is not None:
                plans.append(super().plan_leading(problem, large))
        return highest(access for access, _ in plans), sum(passes for _, passes in plans)

    def score_leading(self, problem: LearningProblem, order: Array, sizes: Sequence[int]) -> Scores:
        if not (many := _needs_tuning(problem, sizes)).any():
            return super().score_leading(problem, order, sizes)
        scores = problem.blank_scores(len(sizes))
        if not many.all():
            scores.put(~many, super().score_leading(problem, order, list(compress(sizes, ~many))))
        nested = _for_tuning(problem)
        trained = (problem.folds.train @ problem.part_weights).min()
        ridges = [Ridge(alpha=alpha) for alpha in (self.alpha, *(trained * _ALPHAS_PER_ROW))]
        large = list(compress(sizes, many))
        tried = np.array([ridge.score_leading(nested, order, large).values for ridge in ridges])
        best = tried[..., 1:].mean(axis=2).argmax(axis=0)
        scores.values[many, 0] = tried[best, np.arange(len(best)), 0]
        # Only the winners' outputs are shown to an observer.
        for winner in np.unique(best) if problem.observer else ():
            won = list(compress(large, best == winner))
            places = np.flatnonzero(many)[best == winner]
            scores.put(places, ridges[winner].score_leading(problem, order, won))
        return scores


def _for_tuning(problem: LearningProblem) -> LearningProblem:
    return replace(problem, folds=problem.folds.with_inner_splits(problem.seed), observer=None)


def _needs_tuning(problem: LearningProblem, sizes: Sequence[int]) -> Array:
    n_train = problem.fewest_training_rows
    # Under fractional weights the rows are worth fewer.
    many = _ROWS_PER_COLUMN * np.array(sizes) > n_train * problem.efficiency
    return many & (n_train >= _FEWEST_TUNING_ROWS)


class _Gaussian(Learner):
    only = "classification"
    takes_weights = True

    def sparse_scorer(self, problem: LearningProblem) -> Scorer | None:
        return None


class Lda(_Gaussian, title="lda"):
    """Linear discriminant analysis: Gaussian classes that share a covariance."""

    shrinkage: Annotated[
        Literal["auto"] | Annotated[float, Field(ge=0, le=1)] | None,
        expecting('a number from 0 to 1, or "auto"'),
        doc("How far to move the covariance towards its diagonal; auto estimates it."),
    ] = None

    def fast_scorer(self, problem: LearningProblem) -> Scorer:
        return GaussianScorer(problem, partial(fit_lda, self.shrinkage, problem.efficiency))

    def fast_up_to(self, problem: LearningProblem) -> int:
        return problem.fewest_training_rows - problem.n_classes

    def refitting_scorer(self, problem: LearningProblem) -> Scorer:
        return LdaFromRows(problem, self.shrinkage)

    def sparse_scorer(self, problem: LearningProblem) -> Scorer | None:
        return LdaFromRows(problem, self.shrinkage, sparse=True) if self.shrinkage else None


class Qda(_Gaussian, title="qda"):
    """Quadratic discriminant analysis: Gaussian classes, each with its own covariance."""

    reg_param: Annotated[
        float, Field(ge=0, le=1), doc("How far to move each covariance towards the identity.")
    ] = 0.0

    def fast_scorer(self, problem: LearningProblem) -> Scorer:
        return GaussianScorer(problem, partial(fit_qda, self.reg_param), "own")


class GaussianNb(_Gaussian, title="gaussian_nb"):
    """Naive Bayes: Gaussian classes whose columns are independent."""

    var_smoothing: Annotated[
        float,
        Field(gt=0),
        doc("Added to each variance, as a share of the largest, or of a million times its own."),
    ] = 1e-9

    def fast_scorer(self, problem: LearningProblem) -> Scorer:
        return GaussianScorer(problem, partial(fit_naive_bayes, self.var_smoothing), "diagonal")


class Knn(Learner, title="knn"):
    """The vote, or the mean, of the nearest rows. Tied neighbours go to the lower row."""

    n_neighbors: Annotated[Count, doc("How many neighbours.")] = 5

    def estimator(self, problem: LearningProblem) -> Any:
        from dimpipe.learners.knn.estimators import KnnClassifier, KnnRegressor

        return (KnnClassifier if problem.n_classes else KnnRegressor)(self.n_neighbors)

    def fast_scorer(self, problem: LearningProblem) -> Scorer | None:
        served = scored_from_votes(problem) or problem.scoring == BRIER
        return KnnScorer(problem, self.n_neighbors) if served else None

    def class_loss(self) -> str:
        return BRIER  # a vote often gives a class no chance at all, where log loss is unbounded

    def score_leading(self, problem: LearningProblem, order: Array, sizes: Sequence[int]) -> Scores:
        grows = scored_from_votes(problem)
        scores = score_prefixes(problem, order, sizes, self.n_neighbors) if grows else None
        return scores or super().score_leading(problem, order, sizes)


class Logistic(Learner, title="logistic"):
    """Logistic regression, multinomial for more than two classes, fitted to convergence."""

    only = "classification"
    calibrated = True
    takes_weights = True

    C: Annotated[float, Field(gt=0), doc("The inverse of the penalty on squared weights.")] = 1.0
    standardize: _Standardize = True

    def estimator(self, problem: LearningProblem) -> Any:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=1000)
        # scikit-learn 1.10 replaces C by its inverse.
        penalty = {"alpha": 1 / self.C} if hasattr(model, "alpha") else {"C": self.C}
        model.set_params(**penalty)
        return _standardized(model, problem) if self.standardize else model

    def fast_scorer(self, problem: LearningProblem) -> Scorer:
        return LogisticScorer(problem, self.C, self.standardize)

    def fast_up_to(self, problem: LearningProblem) -> int:
        return _MOST_LOGISTIC_COLUMNS


class KMeans(Learner, title="kmeans"):
    """For data with no target: clusters, scored by the silhouette of held-out rows."""

    supervised = False

    n_clusters: Annotated[Count, Field(ge=2), doc("How many clusters.")] = 8

    def scorer(self, problem: LearningProblem) -> Scorer:
        return ClusterScorer(problem, self.n_clusters)


class Auto(Learner, title="auto"):
    """For classes, `lda: {shrinkage: auto}`; for numbers, `ridge`."""

    takes_weights = True

    @property
    def label(self) -> str:
        return "the default learner"

    def for_target(self, target: Target | None) -> Learner:
        return Lda(shrinkage="auto") if target and target.n_classes else TunedRidge()


def _standardized(model: Any, problem: LearningProblem) -> Any:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(with_mean=not problem.rows.sparse), model)


def as_estimator_choice(value: Any) -> Any:
    usable = not isinstance(value, type) and is_estimator(value)
    return Estimator.of_object(value) if usable else value


LEARNERS = Auto, Linear, Ridge, Lda, Qda, GaussianNb, Knn, Logistic, KMeans, Estimator
AnyLearner = Annotated[Any, OneOf("learner", *LEARNERS, shorthand=as_estimator_choice)]
