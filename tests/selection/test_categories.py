"""A categorical column is kept or dropped whole, and competes fairly with numeric ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mutual_info_score
from sklearn.metrics.cluster import contingency_matrix, expected_mutual_information
from sklearn.model_selection import KFold, cross_val_score

import dimpipe
from dimpipe import EmbeddedSelector, FilterSelector, WrapperSelector
from dimpipe.errors import DataError
from dimpipe.learners.choices import LEARNERS
from dimpipe.selection.embedded.step import EMBEDDED_LEARNERS
from dimpipe.selection.filter.step import FILTERS
from dimpipe.selection.search.selector import SEARCHES
from tests.oracles import with_categories

pytestmark = pytest.mark.filterwarnings("ignore")


def levels(random, rows, count, *, rare=False):
    """With `rare`, their shares fall so fast that many have a row or two."""
    shares = 1 / np.arange(1, count + 1) ** (1.5 if rare else 0)
    return np.char.add("v", random.choice(count, rows, p=shares / shares.sum()).astype(str))


def table(seed=0, rows=600):
    """Columns, and a target that depends on `room` most, then on `size`, and on no other."""
    random = np.random.default_rng(seed)
    room, size = random.integers(0, 4, rows), random.normal(size=rows)
    columns = {
        "noise": random.normal(size=rows),
        "junk": levels(random, rows, 50, rare=seed % 2),
        "size": 100 * size,
        "room": np.array(list("abcd"))[room],
        "flag": levels(random, rows, 2),
    }
    return columns, np.array([0, 3, -1, 2])[room] + size + random.normal(size=rows)


SELECTORS = [
    *(FilterSelector(kind.name) for kind in FILTERS if kind.supervised and kind.name != "chi2"),
    *(
        FilterSelector(kind.name, "forward")
        for kind in FILTERS
        if kind.supervised and kind.scores_subsets and kind.scores_columns
    ),
    *(WrapperSelector(one.name) for one in LEARNERS if one.supervised and one.name != "estimator"),
    *(WrapperSelector(search=kind.name, max_evaluations=40) for kind in SEARCHES),
    *(EmbeddedSelector(kind.name) for kind in EMBEDDED_LEARNERS),
]


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_the_real_columns_are_kept_whole(selector):
    columns, y = table(1, 400)
    data = with_categories(columns)
    selector = selector.unfitted(n_features=2)
    only_classes = getattr(selector.checked(), selector.scored_by).only == "classification"
    for target in [y > 1, y][: 1 if only_classes else 2]:
        chain = dimpipe.Pipeline([dimpipe.Standardize(), selector])
        assert chain.fit(data, target)[-1].selected_.tolist() == ["size", "room"]
        names = chain.get_feature_names_out().tolist()
        assert names == ["size", "room=a", "room=b", "room=c", "room=d"]
        assert chain[-1].findings()[0] == '2 of 5 columns: "size", "room"'


@pytest.mark.parametrize("kind", [FilterSelector, WrapperSelector, EmbeddedSelector])
@pytest.mark.parametrize("column", ["junk", 1])
def test_a_category_is_included_by_its_name_or_number(kind, column):
    columns, y = table()
    selector = kind(n_features=2, include=column).fit(with_categories(columns), y)
    assert selector.selected_.tolist() == ["junk", "room"]
    assert selector.support_.sum() == 54


def test_sizes_count_the_tables_columns():
    columns, y = table()
    with pytest.raises(DataError, match="asked for 6 columns, but has 5"):
        FilterSelector(n_features=6).fit(with_categories(columns), y)


def features_of(criterion, columns, y):
    table = FilterSelector(criterion, n_features=1).fit(with_categories(columns), y).tables()
    return pd.DataFrame(table["features"].values, table["features"].labels["feature"])


def test_against_numbers_the_test_is_an_analysis_of_variance():
    columns, y = table()
    found = features_of("f_test", columns, y)
    assert found.index.tolist() == list(columns)
    for name in ("junk", "room", "flag"):
        expected = scipy.stats.f_oneway(*(y[columns[name] == one] for one in set(columns[name])))
        assert_allclose(found.scores[name], expected.statistic)
        assert 1 - 1e-6 <= np.log(expected.pvalue) / np.log(found.pvalues[name]) < 1.3


def test_against_classes_the_scores_are_those_of_the_contingency_table():
    columns, y = table()
    y = np.digitize(y, [0, 2])
    found = {
        name: features_of(name, columns | {"noise": y % 2, "size": y // 2}, y)
        for name in ("chi2", "correlation", "mutual_information")
    }
    for name in ("junk", "room", "flag"):
        counts = contingency_matrix(columns[name], y)
        expected = scipy.stats.chi2_contingency(counts)
        assert_allclose(found["chi2"].scores[name], expected.statistic)
        assert_allclose(found["chi2"].pvalues[name], expected.pvalue, atol=0.03)
        assert_allclose(
            found["correlation"].scores[name], scipy.stats.contingency.association(counts)
        )
        gain = mutual_info_score(columns[name], y) - expected_mutual_information(counts, len(y))
        assert_allclose(found["mutual_information"].scores[name], max(gain, 0), atol=1e-6)


@pytest.mark.parametrize(
    "selector",
    [
        *map(FilterSelector, ("f_test", "correlation", "mutual_information", "bhattacharyya")),
        *map(EmbeddedSelector, ("lasso", "ridge", "logistic")),
    ],
    ids=repr,
)
def test_two_levels_score_as_a_column_of_zeros_and_ones(selector):
    columns, y = table()
    is_b = columns["room"] == "b"
    numbers = {"noise": columns["noise"], "size": columns["size"], "b": is_b * 1.0}
    expected, found = (
        selector.unfitted(n_features=2).fit(with_categories(one), y > 1).scores_[:3]
        for one in (numbers, numbers | {"b": is_b.astype(str)})
    )
    assert_allclose(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("target", ["rare class", "ten classes", "skewed"])
@pytest.mark.parametrize("rare", [False, True], ids=["even levels", "rare levels"])
def test_junk_categories_pass_the_test_no_more_often_than_they_should(target, rare):
    random, rows = np.random.default_rng(0), 400
    data = with_categories({f"c{at}": levels(random, rows, 50, rare=rare) for at in range(100)})
    pvalues = []
    for _ in range(4):
        y = {
            "rare class": random.permutation(rows) < 10,
            "ten classes": levels(random, rows, 10, rare=True),
            "skewed": random.lognormal(0, 1.5, rows),
        }[target]
        pvalues += list(FilterSelector().fit(data, y).tables()["features"].values["pvalues"])
    assert np.mean(np.array(pvalues) < 0.05) <= 0.07
    assert min(pvalues) > 0.05 / len(pvalues)


@pytest.mark.parametrize(
    "selector",
    [
        *map(FilterSelector, ("f_test", "mutual_information", "mrmr", "cfs", "mahalanobis")),
        *map(EmbeddedSelector, ("ridge", "logistic", "lasso")),
        WrapperSelector(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("rare", [False, True], ids=["even levels", "rare levels"])
def test_a_weak_number_ranks_between_a_strong_category_and_junk_ones(selector, rare):
    random, rows = np.random.default_rng(0), 2000
    columns = {name: levels(random, rows, 50, rare=rare) for name in ("a", "b", "c", "area")}
    effects = random.normal(size=50)[np.unique(columns["area"], return_inverse=True)[1]]
    weak, noise = random.normal(size=(2, rows))
    y = 0.7 * effects / effects.std() + 0.3 * weak + noise
    data = dimpipe.Standardize().fit_transform(with_categories(columns | {"weak": weak}))
    # The log loss gains little from rare levels of a rare class, and may put `weak` first.
    for size in (2,) if rare and getattr(selector, "learner", "") == "logistic" else (1, 2):
        found = selector.unfitted(n_features=size).fit(data, y > np.quantile(y, 0.95)).selected_
        assert found.tolist() == ["area", "weak"][:size]


def test_a_wrapper_scores_a_category_as_scikit_learn_scores_its_indicators():
    (columns, y), cv = table(), KFold(4)
    selector = WrapperSelector("linear", n_features=2, cv=cv).fit(with_categories(columns), y)
    x = pd.get_dummies(pd.DataFrame(columns)[["size", "room"]], drop_first=True)
    assert_allclose(selector.search_score_, cross_val_score(LinearRegression(), x, y, cv=cv).mean())


@pytest.mark.parametrize("alpha", [0.02, 0.2])
def test_the_lasso_agrees_with_proximal_gradient_on_the_group_penalty(alpha):
    columns, y = table(1)
    data = with_categories(columns)
    x, groups = scipy.stats.zscore(data.to_numpy()), data.schema.variables()
    sizes, weights = np.bincount(groups), np.zeros(x.shape[1])
    gram, products = x.T @ x / len(y), x.T @ y / len(y)
    step = 1 / np.linalg.eigvalsh(gram)[-1]
    degrees = np.maximum(sizes - 1, 1)
    roots, scales = np.sqrt(degrees), np.sqrt(sizes / degrees)
    penalties = scales * np.minimum(alpha * roots, alpha + (roots - 1) * y.std() / np.sqrt(len(y)))
    for _ in range(1000):
        weights -= step * (gram @ weights - products)
        norms = np.sqrt(np.bincount(groups, weights**2))
        weights *= np.maximum(1 - step * penalties / norms, 0)[groups]
    expected = scales * np.sqrt(np.bincount(groups, weights**2))
    found = EmbeddedSelector({"lasso": {"alpha": alpha}}).fit(data, y).scores_
    assert_allclose(found, expected[groups], atol=1e-6)


@pytest.mark.parametrize("selector", [FilterSelector(), EmbeddedSelector("lasso")], ids=repr)
def test_whole_weights_equal_repeated_rows(selector):
    columns, y = table()
    times = np.random.default_rng(0).integers(1, 4, len(y))
    repeated = with_categories({name: one.repeat(times) for name, one in columns.items()})
    expected = selector.unfitted(n_features=2).fit(repeated, y.repeat(times)).scores_
    weighted = replace(with_categories(columns), weights=times.astype(float))
    assert_allclose(selector.unfitted(n_features=2).fit(weighted, y).scores_, expected, rtol=1e-5)


def test_more_levels_than_bins_can_number_are_refused():
    data = with_categories({"zip": (np.arange(600) % 300).astype(str)}, max_levels=300)
    with pytest.raises(DataError, match=r'column "zip".*Lower "max_levels"'):
        FilterSelector("mutual_information", n_features=1).fit(data, np.arange(600) % 2)


@pytest.fixture
def job(tmp_path):
    columns, y = table()
    pd.DataFrame(columns | {"y": y}).to_csv(tmp_path / "rooms.csv", index=False)
    source = {"path": tmp_path / "rooms.csv", "target": "y", "categorical": "auto"}
    return {"input": source, "output": tmp_path / "out", "evaluate": {}}


def test_a_sweep_over_sizes_scores_what_separate_jobs_do(job, tmp_path):
    sweep = {"select_filter.n_features": [1, 2, 3]}
    swept = dimpipe.run(job | {"steps": ["select_filter"], "sweep": sweep})
    rows = sorted(swept.manifest["evaluation"]["rows"], key=lambda row: row["n_features"])
    assert [row["n_features"] for row in rows] == [1, 2, 3]
    for size, row in enumerate(rows, 1):
        steps = [{"select_filter": {"n_features": size}}]
        alone = dimpipe.run(job | {"steps": steps, "output": tmp_path / f"out{size}"})
        own, everything = alone.manifest["evaluation"]["rows"]
        assert_allclose(row["score"], own["score"])
        assert (own["n_features"], everything["n_features"]) == (size, 5)


def test_a_result_lists_the_tables_columns(job, command):
    dimpipe.run(job | {"steps": [{"select_wrapper": {"n_features": 2}}]})
    assert command("export", "out", "features.csv", "--what", "features").status == 0
    features = pd.read_csv("features.csv")
    assert features.feature.tolist() == ["noise", "junk", "size", "room", "flag"]
    assert_array_equal(features.support, [False, False, True, True, False])
    kept = (job["output"] / "report.html").read_text().split("Kept columns")[1].split("</table>")[0]
    assert ">room<" in kept
    assert ">size<" in kept


def test_selection_for_price_keeps_room_type_as_one_column(reference_data):
    data = dimpipe.read(
        reference_data / "sf-airbnb-clean.parquet", target="price", categorical="auto"
    )
    selector = WrapperSelector(n_features=5).fit(data)
    assert selector.n_classes_ == 0
    assert "room_type" in selector.selected_
    assert sum(name.startswith("room_type=") for name in selector.get_feature_names_out()) == 3
