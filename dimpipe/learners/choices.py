"""The learners that a job can name."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from dimpipe.declare import Count, OneOf, doc
from dimpipe.learners.clusters import ClusterScorer
from dimpipe.learners.discriminant import Discriminant
from dimpipe.learners.gaussian import fit_lda, fit_naive_bayes, fit_qda, fit_ridge
from dimpipe.learners.growing import score_growing
from dimpipe.learners.learner import Learner
from dimpipe.learners.least_squares import LeastSquares
from dimpipe.learners.logistic import LogisticScorer
from dimpipe.learners.metrics import is_tallied
from dimpipe.learners.neighbours import NeighbourScorer
from dimpipe.learners.problem import Problem, Scorer, Scores
from dimpipe.learners.sparse_ridge import SparseRidge
from dimpipe.learners.third_party import Estimator, is_estimator
from dimpipe.numerics.arrays import Array

# With more columns than this, a matrix of their products costs more than it saves.
_MOST_LOGISTIC_COLUMNS = 2000
# scikit-learn fits ridge regression to sparse rows by iteration.
_SPARSE_TOLERANCE = 1e-8


class Linear(Learner, title="linear"):
    """Ordinary least squares; for classes, on an indicator of each."""

    @property
    def penalty(self) -> float:
        return 0.0

    def estimator(self, problem: Problem) -> Any:
        from sklearn import linear_model

        if problem.n_classes:
            solver = "auto" if self.penalty else "svd"
            return linear_model.RidgeClassifier(self.penalty, solver=solver, tol=_SPARSE_TOLERANCE)
        if not self.penalty:
            return linear_model.LinearRegression()
        return linear_model.Ridge(self.penalty, tol=_SPARSE_TOLERANCE)

    def sparse_scorer(self, problem: Problem) -> Scorer | None:
        if not self.penalty:  # iteration would not find the shortest solution to any precision
            return None
        tallied = is_tallied(problem.scoring)
        return SparseRidge(problem, self.penalty) if tallied else super().sparse_scorer(problem)

    def fast_scorer(self, problem: Problem) -> Scorer:
        if problem.n_classes:
            return Discriminant(problem, partial(fit_ridge, self.penalty))
        return LeastSquares(problem, self.penalty)

    def fast_up_to(self, problem: Problem) -> int:
        return problem.fewest_training_rows - 1


class Ridge(Linear, title="ridge"):
    """Least squares with a penalty on the squared weights."""

    alpha: Annotated[float, Field(ge=0), doc("The weight of the penalty.")] = 1.0

    @property
    def penalty(self) -> float:
        return self.alpha


class Lda(Learner, title="lda"):
    """Linear discriminant analysis: Gaussian classes that share a covariance."""

    only = "classification"

    def estimator(self, problem: Problem) -> Any:
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        return LinearDiscriminantAnalysis()

    def fast_scorer(self, problem: Problem) -> Scorer:
        return Discriminant(problem, fit_lda)

    def fast_up_to(self, problem: Problem) -> int:
        return problem.fewest_training_rows - problem.n_classes


class Qda(Learner, title="qda"):
    """Quadratic discriminant analysis: Gaussian classes, each with its own covariance."""

    only = "classification"

    reg_param: Annotated[
        float, Field(ge=0, le=1), doc("How far to move each covariance towards the identity.")
    ] = 0.0

    def estimator(self, problem: Problem) -> Any:
        from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

        return QuadraticDiscriminantAnalysis(reg_param=self.reg_param)

    def fast_scorer(self, problem: Problem) -> Scorer:
        return Discriminant(problem, partial(fit_qda, self.reg_param), "own")


class GaussianNb(Learner, title="gaussian_nb"):
    """Naive Bayes: Gaussian classes whose columns are independent."""

    only = "classification"

    var_smoothing: Annotated[
        float, Field(gt=0), doc("The share of the largest variance that is added to each.")
    ] = 1e-9

    def estimator(self, problem: Problem) -> Any:
        from sklearn.naive_bayes import GaussianNB

        return GaussianNB(var_smoothing=self.var_smoothing)

    def fast_scorer(self, problem: Problem) -> Scorer:
        return Discriminant(problem, partial(fit_naive_bayes, self.var_smoothing), "diagonal")


class Knn(Learner, title="knn"):
    """The vote, or the mean, of the nearest rows. Tied neighbours go to the lower row."""

    n_neighbors: Annotated[Count, doc("How many neighbours.")] = 5

    def estimator(self, problem: Problem) -> Any:
        from dimpipe.learners.neighbour_estimators import NeighbourClassifier, NeighbourRegressor

        return (NeighbourClassifier if problem.n_classes else NeighbourRegressor)(self.n_neighbors)

    def fast_scorer(self, problem: Problem) -> Scorer:
        return NeighbourScorer(problem, self.n_neighbors)

    def score_leading(self, problem: Problem, order: Array, sizes: Sequence[int]) -> Scores:
        grows = is_tallied(problem.scoring)
        scores = score_growing(problem, order, sizes, self.n_neighbors) if grows else None
        return scores or super().score_leading(problem, order, sizes)


class Logistic(Learner, title="logistic"):
    """Logistic regression, multinomial for more than two classes, fitted to convergence."""

    only = "classification"

    C: Annotated[float, Field(gt=0), doc("The inverse of the penalty on squared weights.")] = 1.0

    def estimator(self, problem: Problem) -> Any:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=1000)
        # scikit-learn 1.10 replaces C by its inverse.
        penalty = {"alpha": 1 / self.C} if hasattr(model, "alpha") else {"C": self.C}
        return model.set_params(**penalty)

    def fast_scorer(self, problem: Problem) -> Scorer:
        return LogisticScorer(problem, self.C)

    def fast_up_to(self, problem: Problem) -> int:
        return _MOST_LOGISTIC_COLUMNS


class KMeans(Learner, title="kmeans"):
    """For data with no target: clusters, scored by the silhouette of held-out rows."""

    supervised = False

    n_clusters: Annotated[Count, Field(ge=2), doc("How many clusters.")] = 8

    def scorer(self, problem: Problem) -> Scorer:
        return ClusterScorer(problem, self.n_clusters)


def _from_object(value: Any) -> Any:
    usable = not isinstance(value, type) and is_estimator(value)
    return Estimator.of_object(value) if usable else value


_KINDS = Linear, Ridge, Lda, Qda, GaussianNb, Knn, Logistic, KMeans, Estimator
AnyLearner = Annotated[Any, OneOf("learner", *_KINDS, shorthand=_from_object)]
