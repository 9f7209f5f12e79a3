"""`standardize` and the decompositions after it, on tables with categorical columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import ICA, PCA, FactorAnalysis, Pipeline, Standardize
from dimpipe.errors import DataError
from tests.oracles import with_categories

ROWS, RANK = 300, 3 + 3 + 1


@pytest.fixture
def columns():
    random = np.random.default_rng(0)
    hidden = random.exponential(size=ROWS)
    numbers = {name: (hidden + random.laplace(size=ROWS)) * 10**at for at, name in enumerate("abc")}
    grade = np.digitize(hidden + random.random(ROWS), [1, 2, 4]).astype(str)
    return numbers | {"grade": grade, "side": random.choice(["l", "r"], ROWS, p=[0.9, 0.1])}


@pytest.mark.parametrize(
    "before",
    [[], [Standardize()], [Standardize(with_std=False)], [dimpipe.Weight({"grade=1": 5})]],
    ids=repr,
)
def test_an_indicator_is_divided_by_the_root_of_its_share(columns, before):
    data = with_categories(columns)
    x, found = data.to_numpy(), Pipeline([*before, Standardize()]).fit_transform(data).to_numpy()
    scales = np.append(x[:, :3].std(axis=0, ddof=1), np.sqrt(x[:, 3:].sum(axis=0) / (ROWS - 1)))
    assert_allclose(found, (x - x.mean(axis=0)) / scales, atol=1e-12)


def test_pca_after_it_is_famd(columns):
    prince = pytest.importorskip("prince")
    table = pd.DataFrame(columns)
    famd = prince.FAMD(n_components=4, engine="scipy").fit(table)
    chain = Pipeline([Standardize(), PCA(4)])
    scores = chain.fit_transform(with_categories(columns)).to_numpy()
    assert_allclose(chain[-1].explained_variance_, famd.eigenvalues_)
    assert_allclose(100 * chain[-1].explained_variance_ratio_, famd.percentage_of_variance_)
    expected = famd.row_coordinates(table).to_numpy() * np.sqrt((ROWS - 1) / ROWS)
    assert_allclose(scores, expected * np.sign(expected[0] * scores[0]), atol=1e-8)


@pytest.mark.parametrize("step", [PCA(whiten=True), ICA()], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("ignore")
def test_whitening_leaves_out_the_sum_of_a_categorys_indicators(columns, step, dtype):
    data = with_categories(columns, dtype=dtype)
    rows = Pipeline([Standardize(), step]).fit_transform(data).to_numpy()
    expected = np.diag(np.arange(rows.shape[1]) < RANK)
    assert_allclose(np.cov(rows, rowvar=False), expected, atol=2e-2 if step.name == "ica" else 1e-4)


def test_factor_analysis_refuses_categories(columns):
    with pytest.raises(DataError, match=r'"grade", "side".*"standardize" and "pca"'):
        FactorAnalysis(1).fit(with_categories(columns))
