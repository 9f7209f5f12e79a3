"""Published and independently recomputed values for real data."""

import pandas as pd
import scipy.io
from numpy.testing import assert_allclose

import dimpipe
from tests.oracles import store


def fitted(values, steps, folder):
    store(folder / "x.zarr", values)
    result = dimpipe.run({"input": folder / "x.zarr", "steps": steps, "output": folder / "out"})
    return dimpipe.load(result)[-1]


def test_yale_faces(reference_data, tmp_path):
    pca = fitted(scipy.io.loadmat(reference_data / "Yale.mat")["X"], ["pca"], tmp_path)
    assert_allclose(pca.explained_variance_ratio_[:3], [0.1942174, 0.1350778, 0.1145686], atol=5e-8)


def test_us_arrests(reference_data, tmp_path):
    table = pd.read_csv(reference_data / "USArrests.csv", index_col=0)
    pca = fitted(table.to_numpy(), ["standardize", "pca"], tmp_path)
    published = [1.5748783, 0.9948694, 0.5971291, 0.4164494]
    assert_allclose(pca.explained_variance_**0.5, published, atol=5e-8)
