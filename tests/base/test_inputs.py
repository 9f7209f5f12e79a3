"""What Python callers hand over, rightly and wrongly."""

import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA

import dimpipe

WINE = load_wine(as_frame=True).data


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: dimpipe.Pipeline([step])])
def test_a_frames_extra_columns_may_hold_text(wrap):
    model = wrap(dimpipe.PCA(2)).fit(WINE)
    rows = model.transform(WINE.assign(name="Barolo").iloc[:, ::-1])
    assert_allclose(rows, PCA(2).fit_transform(WINE), atol=1e-8)


def test_a_path_in_place_of_rows_points_to_read():
    with pytest.raises(dimpipe.DimpipeError, match=r'dimpipe.read\("wine.csv"\)'):
        dimpipe.PCA().fit("wine.csv")


@pytest.mark.parametrize("steps", [["pca"], [("pca", dimpipe.PCA())], [PCA()]])
def test_a_pipeline_says_what_it_takes(steps):
    with pytest.raises(dimpipe.DimpipeError, match="a list of dimpipe's steps"):
        dimpipe.Pipeline(steps)
