import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.arrays.moments import Moments

GROUPS, WIDTH = 4, 3


def by_group(x, labels, pool, diagonal):
    """The oracle: each group's moments straight from its rows."""
    parts = [x[labels == group] for group in range(GROUPS)]
    means = np.array([rows.sum(axis=0) / max(len(rows), 1) for rows in parts])
    each = [(rows - mean).T @ (rows - mean) for rows, mean in zip(parts, means, strict=True)]
    scatter = np.reshape(each, (-1, pool, WIDTH, WIDTH)).sum(axis=1)
    scatter = np.diagonal(scatter, axis1=1, axis2=2).copy() if diagonal else scatter
    return Moments(np.array([float(len(rows)) for rows in parts]), means, scatter)


@given(st.integers(0, 999), st.integers(1, 29), st.sampled_from([1, 2, 4]), st.booleans())
def test_merged_groups_have_the_moments_of_all_their_rows(seed, cut, pool, diagonal):
    random = np.random.default_rng(seed)
    x, labels = random.normal(1000, 1, (30, WIDTH)), random.integers(GROUPS, size=30)
    merged = by_group(x[:cut], labels[:cut], pool, diagonal)
    merged += by_group(x[cut:], labels[cut:], pool, diagonal)
    expected = by_group(x, labels, pool, diagonal)
    assert_allclose(merged.count, expected.count)
    assert_allclose(merged.mean, expected.mean, rtol=1e-13)
    assert_allclose(merged.scatter, expected.scatter, atol=1e-9)


@pytest.mark.parametrize("step", ["Standardize", "PCA", "NMF", "KernelPCA", "FactorAnalysis"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_step_has_the_same_limit_on_large_values(step):
    x = np.random.default_rng(0).random((40, 4))
    assert np.isfinite(getattr(dimpipe, step)().fit_transform(x * 1e148)).all()
    with pytest.raises(dimpipe.DimpipeError, match=r"too large to square \(over 1e150\)"):
        getattr(dimpipe, step)().fit(x * 1e152)
