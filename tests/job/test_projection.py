"""`export --what projection`: a matrix and an offset that are the whole chain, or a refusal."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.base.affine import folded
from dimpipe.errors import JobError
from dimpipe.registry import step_class
from tests.test_contract import EXAMPLES

RANDOM = np.random.default_rng(0)
X = RANDOM.gamma(2, size=(120, 6)) @ RANDOM.random((6, 6)) * np.geomspace(1, 100, 6)
Y = (X[:, 0] > np.median(X[:, 0])).astype(int)
# Far outside the training rows, where any clipping would show.
NEW = 50 * RANDOM.normal(size=(20, 6)) * X.std(axis=0)
AFFINE = {"weight", "pca", "svd", "ica", "factor_analysis", "lda", "pls", "select_filter"}


def exported(command, steps, *options):
    pd.DataFrame(X, columns=list("abcdef")).assign(y=Y).to_parquet("x.parquet")
    dimpipe.run({"input": {"path": "x.parquet", "target": "y"}, "steps": steps, "output": "out"})
    return command("export", "out", "p.npz", "--what", "projection", *options)


@pytest.mark.parametrize(
    "steps",
    [
        ["standardize", {"select_filter": {"n_features": 4}}],
        [{"select_filter": {"n_features": 4}}, {"svd": {"whiten": True}}, "standardize"],
        ["standardize", {"pca": {"n_components": 3, "whiten": True, "rotation": "promax"}}, "lda"],
        ["standardize", {"kernel_pca": {"kernel": "linear"}}, "pca"],
    ],
)
def test_the_projection_is_the_whole_chain(command, steps):
    assert exported(command, steps).status == 0
    with np.load("p.npz") as saved:
        assert saved["features"].tolist() == list("abcdef")
        assert_allclose(NEW @ saved["matrix"] + saved["offset"], dimpipe.load("out").transform(NEW))


@pytest.mark.parametrize("form", [np.float32, scipy.sparse.csr_array])
def test_float32_and_sparse_fits_fold_too(form):
    steps = [dimpipe.KernelPCA(4, kernel="linear"), dimpipe.PCA(3, whiten=True)]
    pipeline = dimpipe.Pipeline(steps).fit(form(X))
    chain = folded("out", pipeline.named_steps)
    assert_allclose(X @ chain.matrix + chain.offset, pipeline.transform(form(X)), atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_step_folds_exactly_or_is_refused(name):
    step = step_class(name)(**EXAMPLES[name])
    step.fit(X / X.std(axis=0), Y)
    try:
        chain = folded("out", {name: step})
    except JobError as error:
        assert f"{name} is not affine" in str(error) and name not in AFFINE
    else:
        assert_allclose(NEW @ chain.matrix + chain.offset, step.transform(NEW), atol=1e-8)


@pytest.mark.parametrize("last", ["normalize", "impute", {"filter_rows": {"min_nonzero": 1}}])
def test_a_refusal_names_the_step_and_the_part_that_folds(command, last):
    refused = exported(command, ["pca", last])
    assert refused.status == 2 and "is not affine" in refused.err and "--step pca" in refused.err
    assert command("export", "out", "p.npz", "--what", "projection", "--step", "pca").status == 0
    with np.load("p.npz") as saved:
        assert_allclose(saved["matrix"], dimpipe.load("out")["pca"].components_.T)
    assert ".npz" in command("export", "out", "p.csv", "--what", "projection").err
