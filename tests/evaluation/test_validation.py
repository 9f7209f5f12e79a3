"""Repeats, nested choices and stability."""

import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.feature_selection import SelectKBest
from sklearn.model_selection import ShuffleSplit
from sklearn.pipeline import make_pipeline

import dimpipe
from dimpipe.errors import JobError
from dimpipe.evaluation import cross_validate
from dimpipe.evaluation.stability import shared_rows
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Given, Shuffled
from dimpipe.learners.target import Target

RNG = np.random.default_rng(0)
Y = np.arange(120) % 2
X = RNG.normal(size=(120, 30)) + Y[:, None] * np.linspace(0.8, 0, 30) ** 3
FRAME = pd.DataFrame(X).add_prefix("c").assign(y=Y, id=[f"r{at}" for at in range(120)])
SIZES = [1, 3, 8, 20]
SWEEP = {"select_filter.n_features": SIZES}


def run(folder, frame=FRAME, steps=("select_filter",), source=None, sweep=None, **evaluate):
    frame.to_csv(folder / "in.csv", index=False)
    job = {
        "input": {"path": str(folder / "in.csv"), "target": "y", **(source or {})},
        "steps": list(steps),
        "evaluate": {"learner": "lda", **evaluate},
        "output": {"path": str(folder / "out"), "rows": False},
    }
    return dimpipe.run(job | ({"sweep": sweep} if sweep else {}), overwrite=True)


def scores(result):
    return pd.read_csv(result.path / "evaluation.csv", index_col="candidate")


def exported(result, what):
    dimpipe.export(result, file := result.path.parent / f"{what}.csv", what, overwrite=True)
    return pd.read_csv(file)


def expected_of_noise(result):
    [figure] = re.findall(r"noise would have a stability near (\S+),", str(result))
    return float(figure)


def model(size):
    return make_pipeline(SelectKBest(k=size), LDA())


def masks(y):
    folds = Shuffled().folds(Labels("X", len(y), Target(y, np.arange(2)), None, 0))
    return [(folds.training(at), folds.testing(at)) for at in range(5)]


def nogueira(kept):
    """In its pairwise form: the mean overlap of two fits, corrected for chance."""
    fits, width = kept.shape
    overlaps, size = kept @ kept.T.astype(float), kept.sum(axis=1).mean()
    mean = (overlaps.sum() - np.trace(overlaps)) / (fits * (fits - 1))
    return (mean - size**2 / width) / (size - size**2 / width)


def test_a_nested_sweep_is_scikit_learns_with_the_same_rule(tmp_path):
    result, expected, kept = run(tmp_path, sweep=SWEEP, nested=True), [], []
    predicted = np.empty(len(Y))
    for train, test in masks(Y):
        x, y = X[train], Y[train]
        inner = np.array(
            [[model(k).fit(x[a], y[a]).score(x[b], y[b]) for a, b in masks(y)] for k in SIZES]
        )
        means = inner.mean(axis=1).round(9)
        enough = means.max() - inner[means.argmax()].std(ddof=1) / 5**0.5
        best = model(SIZES[np.argmax(means >= enough)]).fit(x, y)
        expected.append(best.score(X[test], Y[test]))
        kept.append(best[0].get_support())
        predicted[test] = best.predict(X[test])
    assert len({one.sum() for one in kept}) > 1
    row = scores(result).loc["nested"]
    assert_allclose([row.score, row.stability], [np.mean(expected), nogueira(np.array(kept))])
    assert not row.chosen
    assert_allclose(exported(result, "stability").frequency, np.mean(kept, axis=0))
    assert exported(result, "predictions").sort_values("row").prediction.tolist() == list(predicted)
    assert "is the nested score" in str(result) and "is a tuning score" in str(result)


def test_each_size_of_a_sweep_has_the_stability_of_its_own_fits(tmp_path):
    result = run(tmp_path, sweep=SWEEP)
    kept = [[SelectKBest(k=k).fit(X[a], Y[a]).get_support() for a, _ in masks(Y)] for k in SIZES]
    assert_allclose(scores(result).stability, [nogueira(np.array(one)) for one in kept])
    with pytest.raises(JobError, match=r"no predictions.*nested: true"):
        exported(result, "predictions")


def test_stability_follows_a_tables_columns_through_other_steps(tmp_path):
    kind = np.where(RNG.random(120) < 0.9, np.array(["a", "b"])[Y], "c")
    frame = FRAME[["y", "c29", "c28"]].assign(flat=1, kind=kind, strong=X[:, 0] + 3 * Y)
    steps = [
        {"filter_columns": {"max_constant": 0.99}},
        "standardize",
        {"select_filter": {"n_features": 2}},
        {"pca": {"n_components": 1}},
    ]
    result = run(tmp_path, frame, steps, {"categorical": "auto"})
    found = exported(result, "stability").set_index("feature").frequency.to_dict()
    assert found == {"c29": 0, "c28": 0, "flat": 0, "kind": 1, "strong": 1}
    assert "stability 1.00" in str(result)
    page = (result.path / "report.html").read_text()
    assert "How often each column was kept" in page and "5 of 5" in page


def test_the_report_and_an_applied_table_count_a_category_as_one_column(tmp_path):
    frame = FRAME[["y", "c0", "c29"]].assign(kind=np.array(list("abcd"))[Y + 2 * (X[:, 1] > 0)])
    steps = [{"select_filter": {"n_features": 2}}]
    result = run(tmp_path, frame, steps, {"categorical": "auto"}, cv=2)
    assert "select_filter kept 2 of 3 columns." in (result.path / "report.html").read_text()
    applied = dimpipe.apply(result, tmp_path / "in.csv", tmp_path / "new.csv")
    assert "kind" in pd.read_csv(applied.path) and "new.csv: 120 rows x 2 columns" in str(applied)


@pytest.mark.parametrize(
    "section", [{"cv": 5}, {"cv": 2, "repeats": 2}, {"cv": {"ordered": {"n_splits": 3}}}]
)
def test_the_stability_of_noise_is_what_the_summary_expects_of_it(tmp_path, section):
    noise = np.random.default_rng(1).normal(size=(120, 3000))
    np.savez(tmp_path / "in.npz", X=noise, y=Y)
    job = {
        "input": {"path": str(tmp_path / "in.npz"), "array": "X", "target": "y"},
        "steps": [{"select_filter": {"criterion": "f_test", "n_features": 600}}],
        "evaluate": {"learner": "gaussian_nb", **section},
        "output": {"path": str(tmp_path / "out"), "rows": False},
    }
    result = dimpipe.run(job)
    assert_allclose(scores(result).stability["steps"], expected_of_noise(result), atol=0.04)


def test_the_rows_that_fits_share_are_counted_for_any_splits():
    splitter = ShuffleSplit(4, train_size=0.4, test_size=0.1, random_state=0)
    folds = Given(splitter=splitter).folds(Labels("X", len(Y), None, None, 0))
    pairs = combinations([set(train) for train, _ in splitter.split(X)], 2)
    assert_allclose(shared_rows(folds, 1), np.mean([len(a & b) / len(a) for a, b in pairs]))


def test_a_selection_of_components_has_no_stability(tmp_path):
    result = run(
        tmp_path, steps=[{"pca": {"n_components": 4}}, {"select_filter": {"n_features": 2}}]
    )
    assert "stability" not in scores(result)
    with pytest.raises(JobError, match="no stability to export"):
        exported(result, "stability")


def test_repeats_draw_new_folds_and_get_a_corrected_error(tmp_path):
    frame = FRAME.assign(site=np.arange(120) // 4)
    steps = [{"select_filter": {"n_features": 3}}]
    result = run(tmp_path, frame, steps, {"groups": "site"}, repeats=4)
    rows, found = exported(result, "predictions"), scores(result).loc["steps"]
    folds = rows.pivot(index="id", columns="repeat", values="fold")
    assert folds.shape == (120, 4) and len(folds.T.drop_duplicates()) == 4
    assert (rows.groupby(["repeat", "groups"]).fold.nunique() == 1).all()
    each = (rows.target == rows.prediction).groupby([rows["repeat"], rows.fold]).mean()
    error = each.std() * (1 / 20 + 1 / 4) ** 0.5
    assert_allclose([found.score, found.standard_error], [each.mean(), error])
    assert "of 20 fits" in str(result)


@pytest.mark.parametrize("kind", ["groups", "ordered", "dates", "test", "holdout"])
def test_a_nested_choice_keeps_the_rules_of_the_outer_folds(tmp_path, monkeypatch, kind):
    frame = FRAME.assign(site=np.arange(120) // 4, day=pd.date_range("2024-01-01", periods=120))
    frame = frame.drop(columns="site" if kind == "dates" else "day")
    frame[:20].assign(c0=0.5).to_csv(tmp_path / "test.csv", index=False)
    section = {
        "ordered": {"cv": {"ordered": {"n_splits": 3}}},
        "test": {"test": str(tmp_path / "test.csv")},
        "holdout": {"test": 0.3},
    }.get(kind, {})
    inner_splits, fit_tree = [], cross_validate.fit_tree

    def noting(tree, splits, scorer, parallel):
        if not scorer.predictions:  # only the outer splits store any
            inner_splits.append([splits.split(at) for at in range(len(splits))])
        return fit_tree(tree, splits, scorer, parallel)

    monkeypatch.setattr(cross_validate, "fit_tree", noting)
    source = {} if kind == "dates" else {"groups": "site"}
    sweep = {"select_filter.n_features": [1, 2]}
    result = run(tmp_path, frame, source=source, sweep=sweep, nested=True, **section)
    outer = exported(result, "predictions").groupby("fold").row
    assert scores(result).total["nested"] == outer.size().sum()
    for (_, tested), splits in zip(outer, inner_splits, strict=True):
        for split in splits:
            train, test = (np.asarray(one.row_numbers()) for one in (split.train, split.test))
            assert kind == "test" or not np.isin(tested, [*train, *test]).any()
            assert kind == "dates" or not np.isin(train // 4, test // 4).any()
            assert kind not in ("ordered", "dates") or train.max() < test.min() < tested.min()


@pytest.mark.parametrize("section", [{"cv": "ordered"}, {"test": "other.csv"}])
def test_repeats_that_would_all_be_the_same_are_refused(tmp_path, section):
    with pytest.raises(JobError, match="the same in every repeat"):
        run(tmp_path, repeats=2, **section)


def test_nested_without_a_choice_is_noticed(tmp_path):
    result = run(tmp_path, nested=True)
    assert "nested" not in scores(result).index and '"nested" adds nothing' in str(result)


def test_a_nested_sweep_finds_nothing_in_shuffled_labels(tmp_path, reference_data):
    colon, rows = scipy.io.loadmat(next(reference_data.rglob("colon.mat"))), []
    for seed in range(10):
        y = np.random.default_rng(seed).permutation(colon["Y"].ravel())
        np.savez(tmp_path / "colon.npz", X=colon["X"], y=y)
        job = {
            "input": {"path": str(tmp_path / "colon.npz"), "array": "X", "target": "y"},
            "steps": ["select_filter"],
            "sweep": {"select_filter.n_features": [2, 5, 10, 20, 50]},
            "evaluate": {"scoring": "balanced_accuracy", "nested": True},
            "output": {"path": str(tmp_path / str(seed)), "rows": False},
            "seed": seed,
        }
        result = dimpipe.run(job)
        row = scores(result).loc["nested"]
        rows.append([row.score, row.stability, expected_of_noise(result)])
    score, stability, of_noise = np.mean(rows, axis=0)
    assert 0.41 < score < 0.59
    assert stability < 0.2  # not 0, since two fits share three quarters of their rows
    assert abs(stability - of_noise) < 0.06
