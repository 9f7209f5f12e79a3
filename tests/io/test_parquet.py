import uuid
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
from tests.bands import set_band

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
    set_band(monkeypatch, 25)
    frame = FRAME.assign(id=[f"é{at}" for at in range(60)])
    for part in range(3):
        frame[20 * part : 20 * part + 20].to_parquet(tmp_path / f"{part}.parquet")
    ids = dimpipe.read(tmp_path).ids
    assert isinstance(ids, labels.StoredLabels) and np.asarray(ids).tolist() == frame.id.tolist()


@pytest.mark.parametrize("name", ["patient_id", "station", None])
@pytest.mark.parametrize("index", [range(101, 161), range(300, 0, -5)])
def test_an_index_of_consecutive_ids_joins_shuffled_labels(tmp_path, name, index):
    FRAME.set_axis(pd.RangeIndex(index, name=name)).to_parquet(
        tmp_path / "x.parquet", row_group_size=25
    )
    pd.DataFrame({"id": index, "y": index}).sample(frac=1, random_state=0).to_csv(
        tmp_path / "y.csv", index=False
    )
    data = dimpipe.read(tmp_path / "x.parquet", target={"path": tmp_path / "y.csv"})
    assert_array_equal(data.to_numpy(), X)
    assert data.ids.tolist() == data.target.tolist() == list(index)
    if name:
        chosen = dimpipe.read(tmp_path / "x.parquet", columns=[name, "a"])
        assert_array_equal(chosen.to_numpy(), np.c_[index, X[:, 0]])


def test_row_numbers_do_not_displace_a_column_of_ids(tmp_path):
    FRAME.assign(patient_id=np.arange(60) * 7)[30:].to_parquet(tmp_path / "x.parquet")
    assert dimpipe.read(tmp_path / "x.parquet").ids.tolist() == list(range(210, 420, 7))


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "row numbers"), ({"partition_cols": ["k"]}, "index was lost")]
)
def test_labels_are_not_joined_by_position_to_rows_in_another_order(tmp_path, options, cause):
    FRAME.assign(k=[0, 1] * 30).to_parquet(tmp_path / "x.parquet", **options)
    FRAME[["a"]].sample(frac=1, random_state=0).to_csv(tmp_path / "y.csv")
    with pytest.raises(DimpipeError, match=cause):
        dimpipe.read(tmp_path / "x.parquet", target={"path": tmp_path / "y.csv"})


KEYS = [uuid.UUID(bytes=np.random.default_rng(at).bytes(16)) for at in range(60)]


@pytest.mark.parametrize(
    ("column", "ids"),
    [
        (pa.array([key.bytes for key in KEYS], pa.uuid()), [str(key) for key in KEYS]),
        (pa.array([key.bytes for key in KEYS]), [key.hex for key in KEYS]),
        (pa.array([b"r%d" % at for at in range(60)]), [f"r{at}" for at in range(60)]),
    ],
)
def test_ids_that_are_bytes_become_text(tmp_path, column, ids):
    pq.write_table(pa.table(FRAME).append_column("id", column), tmp_path / "x.parquet", 25)
    assert dimpipe.read(tmp_path / "x.parquet").ids.tolist() == ids


CUBE = np.random.default_rng(0).random((10, 2, 3, 4))
TURNED = CUBE.transpose(0, 2, 1, 3)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE), CUBE),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(TURNED), TURNED),
        (pa.array(CUBE.tolist()), CUBE),
    ],
)
def test_a_tensor_column_is_the_array_with_its_shape(tmp_path, column, values):
    pq.write_table(pa.table({"v": column, "label": [0, 1] * 5}), tmp_path / "x.parquet", 4)
    data = dimpipe.read(tmp_path / "x.parquet", target="label")
    assert_array_equal(data.grid.unflatten(data.to_numpy()), values)


def test_ragged_inner_lists_are_refused(tmp_path):
    pq.write_table(pa.table({"v": [[[1, 2], [3, 4]], [[5], [6, 7, 8]]]}), tmp_path / "x.parquet")
    with pytest.raises(DimpipeError, match="inner lists"):
        dimpipe.read(tmp_path / "x.parquet").to_numpy()


def test_the_fields_of_a_struct_are_columns(tmp_path):
    table = pa.table({"s": [{"a": 1.0, "t": {"b": 2, "k": "x"}}, None], "z": [3.0, 4.0]})
    pq.write_table(table, tmp_path / "x.parquet")
    data, flat = dimpipe.read(tmp_path / "x.parquet"), table.flatten().flatten().to_pandas()
    assert data.columns.tolist() == ["s.a", "s.t.b", "z"]
    assert_array_equal(data.allowing_missing().to_numpy(), flat[data.columns])


def test_a_key_is_a_feature_if_all_its_values_are_numbers_and_they_differ(tmp_path):
    frame = FRAME.assign(
        year=np.repeat([9, 10], 30), dose=[0.5, 2] * 30, ward=["1", "2", "3b"] * 20
    )
    frame = frame.sort_values(["year", "dose", "ward"])
    frame.to_parquet(
        path := tmp_path / "run=3", partition_cols=["year", "dose", "ward"], index=False
    )
    data = dimpipe.read(path, keep=["ward", "run"])
    assert data.columns.tolist() == ["a", "b", "c", "year", "dose"]
    assert_array_equal(data.to_numpy(), frame[data.columns])
    result = dimpipe.run({"input": str(path), "steps": ["svd"], "output": f"{tmp_path}/out"})
    dimpipe.apply(result, path / "year=10", tmp_path / "new")
    assert_allclose(dimpipe.read(tmp_path / "new").to_numpy(), dimpipe.read(result).to_numpy()[30:])


def test_a_garbled_note_of_the_index_is_named(tmp_path):
    pq.write_table(pa.table(FRAME).replace_schema_metadata({"pandas": "{"}), tmp_path / "x.parquet")
    with pytest.raises(DimpipeError, match="index cannot be read"):
        dimpipe.read(tmp_path / "x.parquet")


def test_a_damaged_column_name_is_refused(tmp_path):
    path = tmp_path / "x.parquet"
    pq.write_table(pa.table({"height": [1.5, 2.5]}), path, store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"height", b"he\xffght"))
    with pytest.raises(dimpipe.DimpipeError, match=r"x\.parquet.*Parquet file"):
        dimpipe.read(path)
