from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.parquet import source as parquet
from dimpipe.storage import labels

X = np.random.default_rng(0).random((60, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@given(st.sets(st.integers(1, 59), max_size=6), st.booleans())
def test_row_groups_do_not_change_the_rows(tmp_path, small_blocks, monkeypatch, cuts, as_list):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 100)
    table = pa.table({"vector": list(X)} if as_list else FRAME)
    edges = [0, *sorted(cuts), 60]
    with pq.ParquetWriter(tmp_path / "x.parquet", table.schema) as writer:
        for start, stop in pairwise(edges):
            writer.write_table(table[start:stop])
    data = dimpipe.read(tmp_path / "x.parquet")
    assert_array_equal(data.to_numpy(), X)
    variances = dimpipe.PCA(solver="gram").fit(data).explained_variance_
    assert_allclose(variances, np.linalg.eigvalsh(np.cov(X.T))[::-1])


def test_a_partitioned_folder_gives_its_index_partitions_and_notices(tmp_path):
    frame = FRAME.assign(year=np.repeat([9, 10], 30), day=pd.Timestamp("2024-01-01"), none=None)
    frame.index = pd.Index([f"r{at}" for at in range(60)], name="sample")
    frame.to_parquet(tmp_path / "x", partition_cols=["year"])
    frame[:0].drop(columns="year").to_parquet(tmp_path / "x/year=9/no-rows.parquet")
    (tmp_path / "x/_SUCCESS").touch()
    data = dimpipe.read(tmp_path / "x", groups="year")
    assert_array_equal(data.to_numpy(), X)
    assert data.ids.tolist() == frame.index.tolist() and data.groups.tolist() == frame.year.tolist()
    assert '"day"' in data.notices[0] and '"none"' in data.notices[1]


def test_spark_vectors_may_be_dense_sparse_or_null(tmp_path):
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [4.0]},
        None,
    ]
    table = pa.table({"id": [7, 8, 9], "features": vectors, "label": [0.0, 1.0, 0.0]})
    pq.write_table(table, tmp_path / "x.parquet")
    data = dimpipe.read(tmp_path / "x.parquet", target="label", drop_incomplete_rows=True)
    assert_array_equal(data.to_numpy(), [[1, 2, 3], [0, 0, 4]])
    assert (data.ids.tolist(), data.target.tolist()) == ([7, 8], [0, 1])


def test_lists_of_unequal_length_are_refused(tmp_path):
    pq.write_table(pa.table({"v": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}), tmp_path / "x.parquet")
    with pytest.raises(DimpipeError, match='row 1, column "v": the list has 1 value'):
        dimpipe.read(tmp_path / "x.parquet").to_numpy()


@pytest.mark.parametrize("kind", [pa.float64(), pa.decimal128(38, 0)])
def test_a_key_of_another_numeric_type_is_the_id(tmp_path, kind):
    table = pa.table(FRAME).append_column("patient_id", pa.array(range(60)).cast(kind))
    pq.write_table(table.append_column("lipid_id", pa.array(X[:, 0])), tmp_path / "x.parquet")
    data = dimpipe.read(tmp_path / "x.parquet")
    assert data.columns.tolist() == ["a", "b", "c", "lipid_id"]
    assert data.ids.tolist() == list(range(60))


@pytest.mark.parametrize("names", [[None, None], ["__null_dask_index__"], ["site", "visit"]])
@pytest.mark.parametrize("options", [{}, {"id": "key"}])
def test_no_level_of_an_index_is_a_feature(tmp_path, names, options):
    frame = FRAME.assign(key=[f"k{at}" for at in range(60)])
    frame = frame.set_index([np.arange(60) ** 2 for _ in names]).rename_axis(names)
    frame.to_parquet(tmp_path / "x.parquet")
    assert_array_equal(dimpipe.read(tmp_path / "x.parquet", **options).to_numpy(), X)


def test_the_ids_of_many_small_files_stay_out_of_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "BAND", 25)
    frame = FRAME.assign(id=[f"é{at}" for at in range(60)])
    for part in range(3):
        frame[20 * part : 20 * part + 20].to_parquet(tmp_path / f"{part}.parquet")
    ids = dimpipe.read(tmp_path).ids
    assert isinstance(ids, labels.StoredLabels) and np.asarray(ids).tolist() == frame.id.tolist()
