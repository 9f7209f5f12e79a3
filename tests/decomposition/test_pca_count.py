"""`n_components: auto`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimpipe


@pytest.mark.parametrize(("rows", "columns"), [(500, 20), (40, 200)])
def test_planted_components_are_counted(rows, columns):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, 3)) @ random.normal(size=(3, columns))
    x += random.exponential(size=x.shape)
    steps = [[dimpipe.Standardize(), dimpipe.PCA(count)] for count in ("auto", 3)]
    found, expected = (dimpipe.Pipeline(one).fit_transform(x) for one in steps)
    assert_allclose(found, expected, atol=1e-9)
    assert "parallel analysis" in steps[0][1].findings()[0]


@pytest.mark.parametrize("columns", [1, 20])
def test_skewed_noise_keeps_one_with_a_notice(columns):
    x = np.random.default_rng(0).lognormal(size=(300, columns))
    with pytest.warns(UserWarning, match="finds no component"):
        assert dimpipe.PCA("auto").fit(x).n_components_ == 1


def test_a_clear_count_takes_one_pass():
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(5000, 2)), 10, axis=1) + random.normal(0, 0.3, (5000, 20))
    with dimpipe.settings() as session:
        pipeline = dimpipe.Pipeline([dimpipe.Standardize(), dimpipe.PCA("auto")]).fit(x)
    assert (pipeline[-1].n_components_, len(session.passes)) == (2, 1)
