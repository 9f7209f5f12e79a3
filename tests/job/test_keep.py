"""Annotations reach the result, and `keep` carries columns through `apply` and `export`."""

from decimal import Decimal

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

import dimpipe
from dimpipe import DimpipeError

X = np.random.default_rng(0).random((12, 3))
GAPS = np.arange(12) % 5 == 1
DAYS = np.datetime64("2024-03-25") + np.arange(12)
KEPT = {
    "note": pa.array(["=1+1", "", "é", "007"] * 3, mask=GAPS),
    "grade": pa.DictionaryArray.from_arrays(
        pa.array([1, 0, 2] * 4, pa.int32(), mask=GAPS), ["low", "-high", "mid"], ordered=True
    ),
    "day": pa.array(DAYS, mask=GAPS),
    "day as text": pa.array(DAYS.astype(str), mask=GAPS),
    "seen": pa.array(DAYS.astype("M8[us]"), mask=GAPS).cast(pa.timestamp("us", "Europe/Oslo")),
    "paid": pa.array(X[:, 0] > 0.5, mask=GAPS),
    "account": pa.array(2**60 + np.arange(12), mask=GAPS),
    "small": pa.array(np.arange(12, dtype=np.uint8)),
    "price": pa.array([Decimal("1.10"), None, Decimal("-20.00")] * 4, pa.decimal128(9, 2)),
    "share": pa.array(X[:, 1].astype(np.float32), mask=GAPS),
}
TWO = {"pca": {"n_components": 2}}


def run(options, steps=(TWO,), rows=True):
    job = {"input": options, "steps": list(steps), "output": {"path": "out", "rows": rows}}
    return dimpipe.run(job)


@pytest.fixture
def result(command):
    pq.write_table(pa.table(dict(zip("abc", X.T, strict=True)) | KEPT), "x.parquet")
    return run({"path": "x.parquet", "keep": list(KEPT)})


@pytest.mark.parametrize("verb", [["export", "out"], ["apply", "out", "x.parquet"]])
@pytest.mark.parametrize("file", ["rows.parquet", "rows.parquet/"])
def test_kept_columns_come_back_with_their_types(command, result, verb, file, monkeypatch):
    monkeypatch.setattr("dimpipe.io.writing.MOST_BAND_ROWS", 5)
    assert command(*verb, file).status == 0
    found = pq.read_table(file)
    assert found.column_names == [*KEPT, "pca0", "pca1"]
    for name, column in KEPT.items():
        assert (found[name].type, found[name].to_pylist()) == (column.type, column.to_pylist())
    assert_allclose(found["pca0"], PCA(2).fit_transform(X)[:, 0])


@pytest.mark.parametrize("file", ["x.parquet", "x.csv"])
def test_a_boolean_target_comes_back_as_booleans(command, file):
    paid = np.arange(12) % 2 == 0
    frame = pd.DataFrame(X, columns=list("abc")).assign(paid=paid)
    gappy = frame.assign(paid=pd.array(np.where(GAPS, None, paid), "boolean"))
    for name, rows in {file: frame, f"new-{file}": gappy}.items():
        (rows.to_csv if file == "x.csv" else rows.to_parquet)(name, index=False)
    options = {"path": file, "target": "paid"}
    dimpipe.run({"input": options, "steps": [TWO], "evaluate": {"cv": 2}, "output": "out"})

    for name in ("rows.parquet", "rows.h5ad", "rows.nc"):
        dimpipe.export("out", name)
    assert_array_equal(pq.read_table("rows.parquet")["target"], paid, strict=True)
    assert_array_equal(anndata.read_h5ad("rows.h5ad").obs["target"], paid, strict=True)
    assert_array_equal(xarray.load_dataset("rows.nc")["target"], paid, strict=True)

    dimpipe.export("out", "predictions.parquet", "predictions")
    found = pq.read_table("predictions.parquet")
    assert found["target"].type == found["prediction"].type == pa.bool_()
    assert_array_equal(found["target"], paid[found["row"]])

    dimpipe.apply("out", f"new-{file}", "applied.parquet")
    assert pq.read_table("applied.parquet")["target"].combine_chunks() == pa.array(paid, mask=GAPS)


def test_a_boolean_target_of_cells_stays_boolean_beside_its_gaps(command):
    paid = np.arange(12) % 2 == 0
    obs = pd.DataFrame({"paid": pd.arrays.BooleanArray(paid, GAPS)}, list("abcdefghijkl"))
    anndata.AnnData(X, obs).write_h5ad("x.h5ad")
    dimpipe.export(run({"path": "x.h5ad", "target": "paid"}), "rows.parquet")
    assert pq.read_table("rows.parquet")["target"].combine_chunks() == pa.array(paid, mask=GAPS)


def test_a_target_with_a_third_class_stays_text(command):
    answers = ["true", "false", "unsure"] * 4
    pd.DataFrame(X, columns=list("abc")).assign(answer=answers).to_csv("x.csv", index=False)
    dimpipe.export(run({"path": "x.csv", "target": "answer"}), "rows.parquet")
    assert pq.read_table("rows.parquet")["target"].to_pylist() == answers


def test_kept_text_is_no_formula_in_csv(result):
    dimpipe.export(result, "rows.csv")
    found = pd.read_csv("rows.csv", dtype=str, keep_default_na=False)
    assert found.loc[0, ["note", "grade", "day"]].tolist() == ["'=1+1", "'-high", "2024-03-25"]
    assert found.account.tolist()[:3] == [str(2**60), "", str(2**60 + 2)]


def test_xarray_and_a_later_job_read_the_stored_annotations(result):
    obs = xarray.open_zarr("out/data.zarr", group="obs")
    assert_array_equal(obs.seen[~GAPS], DAYS[~GAPS])
    assert obs.seen[GAPS].isnull().all()
    data = dimpipe.read("out", target="grade", where={"paid": True})
    paid = KEPT["paid"].fill_null(False)
    assert data.target.tolist() == [one or "" for one in KEPT["grade"].filter(paid).to_pylist()]
    assert data.obs["account"].decoded().tolist() == KEPT["account"].filter(paid).to_pylist()


def test_convert_stores_kept_columns_categories_and_weights(command):
    frame = pd.DataFrame({"a": X[:, 0], "kind": ["u", "v"] * 6, "w": X[:, 1], "day": DAYS})
    frame.to_csv("x.csv", index=False)
    options = {"input.categorical": "auto", "input.weights": "w", "input.keep": "day"}
    dimpipe.convert("x.csv", "x.zarr", options)
    data = dimpipe.read("x.zarr", weights="w")
    assert data.variable_names().tolist() == ["a", "kind"]
    assert_allclose(data.weights / data.weights[0], X[:, 1] / X[0, 1])
    assert_array_equal(data.obs["day"], DAYS)


def test_kept_columns_keep_their_names_when_names_clash(command):
    frame = pd.DataFrame(X, columns=list("abc")).assign(id=range(12), pca0="p", target="t", y=7)
    frame.to_csv("x.csv", index=False)
    run({"path": "x.csv", "keep": ["id", "pca0", "target"], "id": "id", "target": "y"})
    dimpipe.export("out", "rows.csv")
    found = pd.read_csv("rows.csv")
    assert found.columns.tolist() == ["target_2", "id", "pca0", "target", "pca0_2", "pca1"]
    assert found.iloc[3, :4].tolist() == [7, 3, "p", "t"]


@pytest.mark.parametrize("second", [range(6, 12), range(5, 11)], ids=["distinct", "repeated"])
def test_ids_that_repeat_between_files_are_told_apart(command, second):
    for name, x, ids in (("one", X[:6], range(6)), ("two", X[6:], second)):
        frame = pd.DataFrame(x, columns=list("abc")).assign(id=[f"cell{at}" for at in ids])
        frame.to_csv(f"{name}.csv", index=False)
    dimpipe.export(run("*.csv"), "rows.parquet")
    files = pd.read_parquet("rows.parquet").get("file", pd.Series()).tolist()
    assert files == (["one.csv"] * 6 + ["two.csv"] * 6 if 5 in second else [])


def test_apply_reuses_keep_and_not_a_condition_on_rows(command):
    frame = pd.DataFrame(X, columns=list("abc")).assign(region=["n", "s"] * 6)
    frame.to_csv("x.csv", index=False)
    result = run({"path": "x.csv", "keep": "region", "where": {"region": "n"}})
    dimpipe.apply(result, "x.csv", "all.csv")
    assert pd.read_csv("all.csv").region.tolist() == frame.region.tolist()
    frame.drop(columns="region").to_csv("new.csv", index=False)
    assert 'lacks "region"' in str(dimpipe.apply(result, "new.csv", "other.csv"))


def test_the_rows_of_several_steps_are_kept(command):
    pd.DataFrame(X, columns=list("abc")).assign(id=range(12)).to_csv("x.csv", index=False)
    result = run("x.csv", ["log1p", "standardize", TWO], rows=["log1p", "pca"])
    assert dimpipe.plan(result.manifest["job"]).passes == result.manifest["passes"]
    assert_allclose(xarray.open_zarr("out/data.zarr", group="steps/log1p").X, np.log1p(X))
    assert command("export", "out", "rows.csv", "--step", "log1p").status == 0
    assert_allclose(pd.read_csv("rows.csv", index_col="id"), np.log1p(X))
    assert dimpipe.read("out").shape == (12, 2)
    assert (
        'no rows of "standardize"' in command("export", "out", "x.npy", "--step", "standardize").err
    )
    with pytest.raises(DimpipeError, match=r'no step "pcb"\. Did you mean "pca"'):
        run("x.csv", rows=["pcb"])
