import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import FilterSelector

RNG = np.random.default_rng(0)
Y = RNG.choice(["b cell", "monocyte", "t cell"], 300, p=[0.1, 0.3, 0.6])
X = RNG.poisson(0.5, (300, 5)) * np.array([1, 1e3, 1e-3, 1, 0])
X[Y == "b cell", 0] += 3
X[Y == "monocyte", 1] = 0


def contrasts(x, y, label):
    own, rest = x[y == label], x[y != label]
    pooled = (len(own) * own.var(axis=0) + len(rest) * rest.var(axis=0)) / (len(x) - 2)
    difference = own.mean(axis=0) - rest.mean(axis=0)
    return difference, difference / np.sqrt(np.where(pooled > 0, pooled, 1))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("weights", [None, RNG.integers(0, 4, 300)])
def test_each_class_is_set_against_the_rest(form, weights):
    step = FilterSelector(n_features=2).fit(form(X), Y, sample_weight=weights)
    x, y = (np.repeat(one, 1 if weights is None else weights, axis=0) for one in (X, Y))
    differences, sizes = zip(*(contrasts(x, y, label) for label in step.classes_), strict=True)
    assert_allclose(step.differences_, differences, rtol=1e-9)
    assert_allclose(step.effect_sizes_, sizes, rtol=1e-9)


def test_the_features_table_has_them_by_class_and_none_for_a_category(tmp_path):
    frame = pd.DataFrame(X[:, :2], columns=["cd19", "cd3"]).assign(kind=Y)
    frame.insert(0, "donor", RNG.choice(["p", "q", "r"], 300))
    frame.to_csv(tmp_path / "cells.csv", index=False)
    source = {"path": str(tmp_path / "cells.csv"), "target": "kind", "categorical": "auto"}
    result = dimpipe.run({"input": source, "steps": ["select_filter"], "output": tmp_path / "out"})
    dimpipe.export(result, tmp_path / "features.csv", "features")
    table = pd.read_csv(tmp_path / "features.csv", index_col="feature")
    found = table.loc[["cd19", "cd3"], ["difference_monocyte", "effect_size_monocyte"]]
    assert_allclose(found.T, contrasts(X[:, :2], Y, "monocyte"))
    assert table["effect_size_b cell"].idxmax() == "cd19"
    assert table.loc["donor"].filter(regex="difference|effect").isna().tolist() == [True] * 6


@pytest.mark.parametrize(("kept", "ending"), [(50, '"'), (51, " and 1 more")])
def test_the_summary_lists_fifty_kept_columns(kept, ending):
    step = FilterSelector(n_features=kept).fit(np.random.default_rng(1).normal(size=(300, 60)), Y)
    line = step.findings()[0]
    assert line.count('"x') == 50 and line.endswith(ending)
