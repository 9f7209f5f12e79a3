"""Forward search, the lasso and mRMR beside the libraries that do nothing else.

Every contestant first fits a tiny input, to load its compiled code, and gets its favourite layout.
"""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.cases.selection import PIXELS_KEPT, QUICKEST_LDA, Selector, on_images
from benchmarks.cases.wrappers import FOLDS, by_mlxtend, write_correlated
from benchmarks.contestants import JOBS, Dimpipe, Peer, named
from benchmarks.inputs import load_arrays

RELEVANT, PENALTY = 20, 0.1


def _write_linear(rows: int, columns: int, folder: Path, scale: float) -> None:
    random, rows = np.random.default_rng(0), max(round(rows * scale), 300)
    x, chosen = random.standard_normal((rows, columns)), random.permutation(columns)[:RELEVANT]
    y = x[:, chosen] @ np.linspace(0.5, 1.5, RELEVANT) + random.standard_normal(rows)
    np.savez(folder / "data.npz", x=x, y=y, chosen=chosen)


def _linear(rows: int, columns: int) -> Input:
    write = partial(_write_linear, rows, columns)
    return Input(f"linear-{rows}-{columns}", f"{rows:,} x {columns:,}", write)


def _f_score(outcome: Outcome, folder: Path) -> float:
    kept, chosen = outcome.answer.get_support(), np.load(folder / "data.npz")["chosen"]
    return 2 * kept[chosen].sum() / (kept.sum() + len(chosen))


def _by_columns(folder: Path):
    x, y = load_arrays(folder)
    return np.asfortranarray(x), y


def _warmed(build, classes: bool = False):
    x = np.asfortranarray(np.random.default_rng(0).standard_normal((200, 3 * PIXELS_KEPT)))
    y = x[:, :RELEVANT].sum(axis=1)
    build().fit(x, (y > 0).astype(int) if classes else y)
    return build()


def _ours(step: str, *arguments, classes: bool = False, **options) -> Dimpipe:
    def build():
        return named(f"dimpipe.{step}")(*arguments, **options)

    return Dimpipe("dimpipe", partial(_warmed, build, classes), settings={"threads": JOBS})


def _peer(name: str, choose, path: str, **options) -> Peer:
    return Peer(
        name, partial(_warmed, partial(Selector, choose, path, **options)), load=_by_columns
    )


def _by_fastcan(kind, x, y):
    return kind(n_features_to_select=RELEVANT, verbose=0).fit(x, y).get_support(indices=True)


def _by_abess(kind, x, y):
    return kind(support_size=RELEVANT, thread=JOBS).fit(x, y).coef_.nonzero()[0]


def _by_skglm(kind, x, y):
    return kind(PENALTY).fit(x, y).coef_.nonzero()[0]


def _by_adelie(grpnet, x, y):
    options = {"lmda_path": np.array([PENALTY]), "early_exit": False, "progress_bar": False}
    fitted = grpnet(x, named("adelie.glm.gaussian")(y), n_threads=JOBS, **options)
    return fitted.betas[-1].nonzero()[1]


def _by_adelie_path(cv_grpnet, x, y):
    """Three folds choose the penalty, as dimpipe's do."""
    glm, options = named("adelie.glm.gaussian")(y), {"n_threads": JOBS, "progress_bar": False}
    found = cv_grpnet(x, glm, n_folds=3, seed=0, **options)
    path = found.lmdas[: found.best_idx + 1]
    fitted = named("adelie.grpnet")(x, glm, lmda_path=path, early_exit=False, **options)
    return fitted.betas[-1].nonzero()[1]


def _lasso(name: str, data: Input) -> Case:
    return Case(
        name,
        "`lasso` at one penalty",
        data,
        F_SCORE,
        [
            _ours("EmbeddedSelector", {"lasso": {"alpha": PENALTY, "standardize": False}}),
            _peer("skglm", _by_skglm, "skglm.Lasso"),
            _peer("adelie", _by_adelie, "adelie.grpnet"),
        ],
    )


def _gates(columns: int) -> Case:
    title, data = "The default `select_embedded`", _linear(5000, columns)
    return Case(f"gates-{columns}", title, data, F_SCORE, [_ours("EmbeddedSelector")])


F_SCORE = Measure("F of true columns", _f_score)
WIDE = _linear(2000, 20_000)
SEQUENTIAL = "mlxtend.feature_selection.SequentialFeatureSelector"
MRMR = _ours("FilterSelector", "mrmr", n_features=PIXELS_KEPT, classes=True)
BY_AREA = {"learner": QUICKEST_LDA, "cv": FOLDS, "k_features": 10, "scoring": "roc_auc"}

CASES = [
    Case(
        "forward-wide",
        f"Forward selection of {RELEVANT} columns by `linear`",
        WIDE,
        F_SCORE,
        [
            _ours("WrapperSelector", "linear", "forward", RELEVANT),
            _peer("fastcan", _by_fastcan, "fastcan.FastCan"),
            _peer("abess", _by_abess, "abess.LinearRegression"),
        ],
    ),
    Case(
        "forward-area",
        "Forward selection of 10 columns by `lda` on `roc_auc`",
        Input("forward-lda", "100,000 x 100", partial(write_correlated, 100_000, 100, 10, True)),
        F_SCORE,
        [
            _ours("WrapperSelector", "lda", "forward", 10, scoring="roc_auc", classes=True),
            Peer("mlxtend", partial(Selector, by_mlxtend, SEQUENTIAL, **BY_AREA)),
        ],
    ),
    _lasso("lasso-wide", WIDE),
    _lasso("lasso-tall", _linear(200_000, 500)),
    Case(
        "lasso-path",
        "`lasso` on a path to `auto`",
        WIDE,
        F_SCORE,
        [_ours("EmbeddedSelector", "lasso"), _peer("adelie", _by_adelie_path, "adelie.cv_grpnet")],
    ),
    on_images("mrmr", "mrmr", 60_000, build=MRMR.build),
    *map(_gates, (100, 200, 1000, 2000)),
]
