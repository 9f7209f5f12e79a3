"""A selection hands back the input's own columns, and `apply` asks only for those it needs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import dimpipe
from dimpipe import DimpipeError

ROWS = 60
RANDOM = np.random.default_rng(0)
GAPS = np.arange(ROWS) % 7 == 3
ROOM, COUNT, FLAG, SIZE = (RANDOM.integers(0, most, ROWS) for most in (3, 9, 2, 20))
CHOSEN = ["room", "count", "flag", "size"]
SELECT = {"select_filter": {"n_features": 4, "include": CHOSEN}}


def table(gaps=None):
    return pa.table(
        {
            "noise": np.random.default_rng(1).random(ROWS),
            "room": pa.array(np.array(["flat", "house", "=tent"])[ROOM], mask=GAPS),
            "count": pa.array(COUNT.astype(np.int16), mask=gaps),
            "colour": ["red", "blue"] * (ROWS // 2),
            "flag": pa.array(FLAG == 1, mask=gaps),
            "size": pa.array(SIZE.astype(np.float32) / 7, mask=gaps),
            "day": pa.array(np.datetime64("2024-01-01") + SIZE, mask=GAPS),
            "price": ROOM + COUNT + FLAG + SIZE / 7,
        }
    )


def fit(steps, gaps=None, categorical=("room", "colour")):
    pq.write_table(table(gaps), "x.parquet")
    options = {"path": "x.parquet", "target": "price", "keep": "day", "categorical": categorical}
    return dimpipe.run({"input": options, "steps": steps, "output": "out", "evaluate": False})


def assert_holds(file, expected):
    assert pq.read_table(file).select(["day", *CHOSEN]).equals(expected.select(["day", *CHOSEN]))
    assert set(pq.read_schema(file).names) - {"target"} == {"day", *CHOSEN}


@pytest.mark.parametrize("categorical", ["auto", ["room", "colour"]])
def test_parquet_comes_through_selection_with_its_types_and_gaps(command, categorical):
    dimpipe.export(fit([SELECT], categorical=categorical), "rows.parquet")
    assert_holds("rows.parquet", table())
    pq.write_table(table(GAPS).select(["size", "flag", "day", "count", "room"]), "new.parquet")
    dimpipe.apply("out", "new.parquet", "applied.parquet")
    assert_holds("applied.parquet", table(GAPS))


def test_original_writes_the_columns_as_they_were_before_they_were_prepared(command):
    fit(["impute", "standardize", SELECT], GAPS)
    pq.write_table(table(GAPS).drop_columns(["noise", "colour"]), "new.parquet")
    assert command("apply", "out", "new.parquet", "rows.parquet", "--original").status == 0
    assert_holds("rows.parquet", table(GAPS))
    dimpipe.apply("out", "new.parquet", "scaled.parquet")
    filled = np.where(GAPS, COUNT[~GAPS].mean(), COUNT)
    expected = (filled - filled.mean()) / filled.std(ddof=1)
    assert_allclose(pd.read_parquet("scaled.parquet")["count"], expected)
    assert "room=flat" in pd.read_parquet("scaled.parquet")


def test_original_rows_are_those_that_a_filter_keeps(command):
    fit([{"filter_rows": {"max_missing": 0}}, "standardize", SELECT], GAPS)
    dimpipe.apply("out", "x.parquet", "rows.parquet", original=True)
    assert_holds("rows.parquet", table(GAPS).filter(~GAPS))


def test_new_columns_have_no_originals(command):
    fit(["pca"])
    assert "pca makes new" in command("apply", "out", "x.parquet", "y.csv", "--original").err


def test_a_column_that_is_needed_is_asked_for_unless_the_join_is_outer(command):
    fit([SELECT])
    pq.write_table(table().drop_columns(["noise", "count"]), "new.parquet")
    with pytest.raises(DimpipeError, match=r'lacks 1 of the 3 columns of the model: "count"'):
        dimpipe.apply("out", "new.parquet", "rows.parquet")
    dimpipe.apply("out", "new.parquet", "rows.parquet", {"input.join": "outer"})
    found = pq.read_table("rows.parquet")
    assert found["count"].null_count == ROWS
    assert found.select(["room", "flag", "size"]).equals(table().select(["room", "flag", "size"]))


def test_a_text_column_is_written_as_integers_only_if_all_of_it_is_whole(command):
    lines = ["a,b,c", *(f"{at},{2 * at},0" for at in range(30_000)), "0.5,1,0"]
    Path("x.csv").write_text("\n".join(lines))
    steps = [{"select_filter": {"criterion": "variance", "n_features": 2}}]
    dimpipe.export(dimpipe.run({"input": "x.csv", "steps": steps, "output": "out"}), "x.parquet")
    found = pq.read_table("x.parquet")
    assert found.schema.types == [pa.float64(), pa.int64()]
    assert found.to_pylist()[-1] == {"a": 0.5, "b": 1}


def test_sparse_rows_need_only_the_selected_columns(command):
    anndata = pytest.importorskip("anndata")
    counts = RANDOM.poisson([0.1, 3, 0.1, 2], (ROWS, 4)).astype(float)
    cells = anndata.AnnData(scipy.sparse.csr_matrix(counts), var=pd.DataFrame(index=list("abcd")))
    cells.write_h5ad("x.h5ad")
    cells[:, ["d", "b"]].copy().write_h5ad("new.h5ad")
    steps = ["log1p", {"select_filter": {"criterion": "variance", "n_features": 2}}]
    dimpipe.run({"input": "x.h5ad", "steps": steps, "output": "out"})
    dimpipe.apply("out", "new.h5ad", "rows.npz")
    assert_allclose(scipy.sparse.load_npz("rows.npz").toarray(), np.log1p(counts[:, [1, 3]]))
