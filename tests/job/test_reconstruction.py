"""`export --what reconstruction` against truncated SVDs in NumPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.errors import JobError

NAMES = list("abcdef")
X = np.random.default_rng(0).gamma(2, size=(40, 6)) * [1, 5, 0.1, 20, 3, 8]
ALL = {"pca": {"n_components": 6}}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(X, columns=NAMES).assign(name=[f"r{at}" for at in range(40)])
    frame.assign(batch=np.resize(list("xyz"), 40)).to_parquet("x.parquet")


def run(*steps, **output):
    source = {"path": "x.parquet", "id": "name"}
    dimpipe.run({"input": source, "steps": list(steps), "output": {"path": "result"} | output})


def rebuilt(**options):
    dimpipe.export("result", "out.parquet", "reconstruction", overwrite=True, **options)
    return pd.read_parquet("out.parquet").set_index("id")


def truncated(x, count):
    mean, spread = x.mean(axis=0), x.std(axis=0)
    left, singular, right = np.linalg.svd((x - mean) / spread, full_matrices=False)
    return (left[:, :count] * singular[:count]) @ right[:count] * spread + mean


READERS = {
    "x.csv": lambda path: pd.read_csv(path)[NAMES],
    "x.parquet/": lambda path: pd.read_parquet(path)[NAMES],
    "x.npy": np.load,
    "x.nc": lambda path: xarray.load_dataset(path).X.sel(feature=NAMES),
    "x.h5ad": lambda path: pytest.importorskip("anndata").read_h5ad(path).to_df()[NAMES],
}


def test_every_format_has_the_leading_components_in_the_units_of_the_input(command):
    run("log1p", "standardize", {"pca": {"n_components": 4, "whiten": True}})
    for name, read in READERS.items():
        options = "--what", "reconstruction", "--components", "2"
        assert command("export", "result", f"new-{name}", *options).status == 0
        assert_allclose(read(f"new-{name}"), np.expm1(truncated(np.log1p(X), 2)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "steps",
    [
        [{"regress_out": "batch"}, {"weight": {"weights": {"b": 3}}}, "covariance", ALL],
        ["impute", {"filter_rows": {"min_nonzero": 1}}, {"svd": {"n_components": 6}}],
        [{"pca": {"rotation": "promax"}}, "standardize"],
        [ALL, {"ica": {"n_components": 6}}],
        [{"select_filter": {"criterion": "variance", "n_features": 6}}],
    ],
    ids=str,
)
def test_all_the_components_give_the_input_back(steps):
    run(*steps)
    assert_allclose(rebuilt()[NAMES], X, rtol=1e-7)
    assert rebuilt().index[-1] == "r39"


def test_columns_that_were_dropped_are_left_out():
    run(
        "log1p", {"select_filter": {"criterion": "variance", "n_features": 4}}, "standardize", "pca"
    )
    kept = np.sort(np.argsort(np.log1p(X).var(axis=0))[2:])
    found = rebuilt(components=2)
    assert list(found) == [NAMES[at] for at in kept]
    assert_allclose(found, np.expm1(truncated(np.log1p(X[:, kept]), 2)))


def test_columns_with_no_names_keep_their_numbers():
    np.save("x.npy", X)
    steps = [{"select_filter": {"criterion": "variance", "n_features": 2}}, "pca"]
    dimpipe.run({"input": {"path": "x.npy", "exclude": [0]}, "steps": steps, "output": "result"})
    dimpipe.export("result", "out.csv", "reconstruction")
    assert_allclose(pd.read_csv("out.csv")[["x3", "x5"]], X[:, [3, 5]])


@pytest.mark.parametrize("step", ["log1p", {"standardize": {"with_mean": False}}], ids=str)
def test_sparse_rows_stay_sparse_on_scratch(step, monkeypatch):
    monkeypatch.setattr("dimpipe.engine.persist.persist_room", lambda *given: 0)
    counts = scipy.sparse.csr_array(np.floor(X / 9 + (X < 0.2)))
    scipy.sparse.save_npz("counts.npz", counts)
    dimpipe.run({"input": "counts.npz", "steps": [step], "output": "result"})
    dimpipe.export("result", "out.npz", "reconstruction")
    assert_allclose(scipy.sparse.load_npz("out.npz").toarray(), counts.toarray())


def test_a_step_with_no_inverse_is_named_and_can_be_stopped_short_of():
    run("standardize", ALL, "normalize", rows=["pca"])
    with pytest.raises(JobError, match=r"normalize has no inverse.*--step"):
        rebuilt()
    with pytest.raises(JobError, match="from 1 to 6, not 7"):
        rebuilt(step="pca", components=7)
    with pytest.raises(JobError, match="only for --what reconstruction"):
        dimpipe.export("result", "out.csv", components=2)
    assert_allclose(rebuilt(step="pca", components=3), truncated(X, 3))
