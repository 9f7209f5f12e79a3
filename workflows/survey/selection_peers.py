"""Other libraries' ways to choose columns. Each function gives the numbers of those it keeps."""

from functools import partial
from importlib import import_module

from workflows.survey.trial import Peer

JOBS = 2
EVALUATIONS = 300


def named(path: str):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


class _Chooser:
    def __init__(self, choose, path: str, options: dict) -> None:
        # Imported here, so that it is not timed as part of the fit.
        self.choose = partial(choose, named(path), **options)
        if "learner" in options:
            self.choose.keywords["learner"] = named(f"sklearn.{options['learner']}")()

    def fit(self, x, y) -> None:
        import numpy as np

        self.support_ = np.isin(np.arange(x.shape[1]), self.choose(x, y))

    def transform(self, x):
        return x[:, self.support_]


def peer(choose, path: str, title: str = "", **options) -> Peer:
    """`choose(what the path names, x, y, **options)`."""
    return Peer(title or f"`{path.rpartition('.')[2]}`", partial(_Chooser, choose, path, options))


def _top(scores, count: int):
    import numpy as np

    return np.argsort(-np.abs(np.nan_to_num(scores)))[:count]


def by_scores(function, x, y, count: int, **options):
    scores = function(x, y, **options)
    return _top(scores[0] if isinstance(scores, tuple) else scores, count)


def by_cosine(function, x, y, count: int):
    return _top(function(x.T, y[None])[:, 0], count)


def by_attribute(kind, x, y, count: int, attribute: str = "feature_importances_", **options):
    return _top(getattr(kind(**options).fit(x, y), attribute), count)


def _standardized(x):
    return named("sklearn.preprocessing.StandardScaler")(with_mean=False).fit_transform(x)


def by_lasso(kind, x, y):
    return kind(cv=3, n_jobs=JOBS).fit(_standardized(x), y).coef_.nonzero()[0]


def by_path(function, x, y, count: int):
    x = _standardized(x)
    return function(x - x.mean(axis=0), y - y.mean(), Gram="auto", max_iter=count)[1]


def by_skfeature(function, x, y, **options):
    return function(x, y, mode="index", **options)


def by_mlxtend(kind, x, y, learner, **options):
    """Sequential or exhaustive."""
    fitted = kind(learner, cv=5, n_jobs=JOBS, **options).fit(x, y)
    return getattr(fitted, "best_idx_", None) or fitted.k_feature_idx_


def by_silhouette(kind, x, y, learner, count: int):
    from sklearn.metrics import silhouette_score

    def scoring(model, rows, y=None):
        return silhouette_score(rows, model.predict(rows))

    selector = kind(learner, n_features_to_select=count, scoring=scoring, n_jobs=JOBS)
    return selector.fit(x).get_support(indices=True)


def by_niapy(algorithm, x, y, learner, count: int):
    """A position stands for the columns at which it is highest."""
    from niapy.problems import Problem
    from niapy.task import Task
    from sklearn.model_selection import cross_val_score

    class Subsets(Problem):
        def _evaluate(self, position):
            return -cross_val_score(learner, x[:, _top(position, count)], y).mean()

    task = Task(Subsets(x.shape[1], 0, 1), max_evals=EVALUATIONS)
    return _top(algorithm(seed=0).run(task)[0], count)
