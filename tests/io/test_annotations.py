"""`obs`, `where`, `keep`, `weights`, `categorical` and `join`, against pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.data.annotations import Annotation
from dimpipe.data.conditions import meets
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.io.parquet.source import ParquetSource
from dimpipe.storage.labels import BAND, StoredLabels

FORMATS = pytest.mark.parametrize("ending", ["csv", "parquet"])


def loans(rows=200, seed=0):
    random = np.random.default_rng(seed)
    region = random.choice(np.array(["north", "east", "south", None]), rows, p=[0.4, 0.3, 0.2, 0.1])
    return pd.DataFrame(
        {
            "loan_id": np.arange(rows) + 10**17,
            "amount": random.gamma(2, 1000, rows),
            "region": region,
            "opened": pd.Timestamp("2023-11-01") + pd.to_timedelta(np.arange(rows) % 500, "D"),
            "secured": random.random(rows) < 0.3,
            "term": random.integers(1, 5, rows),
            "note": [f"note {number}" for number in range(rows)],
            "exposure": random.integers(0, 4, rows) * 0.5,
        }
    )


def saved(frame, folder, ending, name="loans", **options):
    path = folder / f"{name}.{ending}"
    (frame.to_csv if ending == "csv" else frame.to_parquet)(path, index=False, **options)
    return path


def texts(column):
    return [None if pd.isna(one) else one for one in column]


@FORMATS
def test_other_columns_become_typed_annotations(tmp_path, ending):
    frame = loans()
    data = dimpipe.read(saved(frame, tmp_path, ending), exclude=["secured", "term"])
    obs = pickle.loads(pickle.dumps(data.obs)).to_pandas()
    assert data.columns.tolist() == ["amount", "exposure"]
    assert [data.obs[name].kind for name in ("region", "opened", "term")] == [
        "category",
        "date",
        "number",
    ]
    for name in ("loan_id", "region", "opened", "secured", "term", "note"):
        assert texts(obs[name]) == texts(frame[name])
    assert_array_equal(data.obs["opened.month"], frame.opened.dt.month)
    assert_array_equal(data.obs["opened.dayofyear"], frame.opened.dt.dayofyear)


@FORMATS
@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"region": ["north", "east"]}, "region in ['north', 'east']"),
        ({"region": {"not": "*th"}}, "region not in ['north', 'south']"),
        ({"region": None}, "region.isna()"),
        ({"opened": {"from": "2024-01", "to": "2024-02"}}, "'2024-01-01' <= opened < '2024-03-01'"),
        ({"opened": 2023, "secured": True}, "opened < '2024-01-01' and secured"),
        ({"opened.season": "DJF"}, "opened.dt.month in [12, 1, 2]"),
        ({"amount": {"to": 900.5}, "term": [1, {"from": 4}]}, "amount <= 900.5 and term in [1, 4]"),
        ({"loan_id": 10**17 + 3}, "loan_id == 100000000000000003"),
        ({"note": "note 1?"}, "note.str.fullmatch('note 1.')"),
    ],
    ids=str,
)
def test_where_keeps_the_rows_that_pandas_does(tmp_path, ending, where, query):
    frame = loans()
    data = dimpipe.read(saved(frame, tmp_path, ending), where=where, keep="note", target="term")
    expected = frame.query(query, engine="python")
    assert_allclose(data.to_numpy()[:, 0], expected.amount)
    assert_array_equal(data.obs["note"], expected.note)
    assert_array_equal(data.target, expected.term)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"region": "west"}, r'no row has "region: west".*"north"'),
        ({"opened": {"from": 2030}}, "2023-11-01 to 2024-05-18"),
        ({"secured": True, "term": 9}, "earlier conditions, it holds 1 to 4"),
        ({"regoin": "east"}, 'Did you mean "region"'),
        ({"opened": "January"}, "a date such as"),
        ({"region": {"from": "a"}}, "has no range"),
        ({"term": {"above": 2}}, "should be a value, a list, a range"),
    ],
)
def test_a_condition_that_cannot_hold_says_what_exists(tmp_path, where, words):
    with pytest.raises(DimpipeError, match=words):
        dimpipe.read(saved(loans(), tmp_path, "csv"), where=where)


def test_periods_are_in_local_time_and_in_any_calendar():
    times = pd.DatetimeIndex(["2023-12-31 23:30", "2024-01-01 05:30"], tz="UTC")
    zoned = Annotation(times.tz_localize(None).values, None, {"timezone": "Asia/Tokyo"})
    assert meets(zoned, "2024-01-01", "").tolist() == [True, True]
    days = Annotation(86400 * np.arange(720), None, {"calendar": "360_day"})
    assert_array_equal(np.flatnonzero(meets(days, "1971-02", "")), range(390, 420))
    assert_array_equal(days.date_part("month"), np.arange(720) // 30 % 12 + 1)


def test_row_groups_that_are_ruled_out_are_not_read(tmp_path, monkeypatch):
    frame = loans(1000).assign(batch=np.arange(1000) // 100)
    path = saved(frame, tmp_path, "parquet", row_group_size=100)
    data, seen, read = dimpipe.read(path, where={"batch": [3, 7]}), [], ParquetSource.read

    def spy(self, tile, workspace):
        seen.append(tile.shape[0])
        return read(self, tile, workspace)

    monkeypatch.setattr(ParquetSource, "read", spy)
    assert_allclose(data.to_numpy()[:, 0], frame.amount[frame.batch.isin([3, 7])])
    assert sum(seen) == 200


@FORMATS
def test_long_annotations_stay_on_disk_and_blocks_read_them(tmp_path, ending):
    frame = loans(2 * BAND + 7)[["amount", "region", "note", "exposure"]]
    path = saved(frame, tmp_path, ending)
    data = dimpipe.read(path, keep=["region", "note"], weights="exposure", where={"region": "*t*"})
    region, expected = data.source_obs["region"], frame.dropna()
    assert isinstance(region.values, StoredLabels) and region.values.dtype.kind == "i"
    assert data.obs["note"].kind == "text" and data.held_bytes - data.source.reader_bytes < 3e6
    parts = reduce_blocks(data, lambda block: [block.read(region).decoded()], Footprint(), label="")
    assert_array_equal(np.concatenate(parts), expected.region)
    assert_array_equal(data.obs["note"].select(slice(BAND, None)), expected.note[BAND:])
    assert_array_equal(data.weights, expected.exposure)


@given(st.integers(0, 99), st.floats(0.001, 1))
def test_stored_labels_index_as_an_array_does(seed, share):
    random, values = np.random.default_rng(seed), np.arange(2 * BAND + 5)
    mask = random.random(len(values)) < share
    lazy, plain = StoredLabels(np.arange, len(values))[mask], values[mask]
    rows, positions = slice(*sorted(random.integers(0, len(plain), 2))), random.integers(-9, 9, 5)
    for index in (rows, positions, 3):
        assert_array_equal(lazy[index], plain[index])


@FORMATS
def test_categories_become_the_indicators_that_pandas_makes(tmp_path, ending, small_blocks):
    frame = loans()
    data = dimpipe.read(saved(frame, tmp_path, ending), categorical="auto", keep="exposure")
    chosen = frame[["amount", "region", "secured", "term"]].fillna("(missing)")
    expected = pd.get_dummies(chosen, columns=["region", "secured"], prefix_sep="=")
    assert data.variable_names().tolist() == list(chosen)
    assert sorted(data.columns) == sorted(expected)
    assert_allclose(data.to_numpy(), expected[data.columns].astype(float))
    assert any("seldom repeats" in notice and '"note"' in notice for notice in data.notices)


@FORMATS
def test_rare_levels_are_pooled_and_new_ones_counted(tmp_path, ending):
    old = pd.DataFrame({"kind": list("aaaabbbcd"), "code": [1, 2, 1] * 3})
    new = pd.DataFrame({"code": [2, 3, 1], "kind": list("bzc")})
    options = {"categorical": ["kind", "code"], "max_levels": 3}
    job = {"input": {"path": saved(old, tmp_path, ending), **options}, "steps": ["log1p"]}
    model = dimpipe.run(job | {"output": tmp_path / "model"})
    result = dimpipe.apply(model, path := saved(new, tmp_path, ending, "new"), tmp_path / "new")
    rows = dimpipe.read(result)
    assert rows.columns.tolist() == ["kind=a", "kind=b", "kind=(other)", "code=1", "code=2"]
    expected = np.log1p([[0, 1, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 1, 1, 0]])
    assert_allclose(rows.to_numpy(), expected)
    assert sum("did not see in 1 row" in one for one in result.manifest["notices"]) == 2
    for opened in (dimpipe.read(path), dimpipe.read(path, categorical=["kind", "code"])):
        assert_allclose(dimpipe.load(model).transform(opened).to_numpy(), expected)


def test_the_notice_of_text_names_the_option(tmp_path):
    assert '"categorical"' in " ".join(dimpipe.read(saved(loans(), tmp_path, "csv")).notices)


@FORMATS
@pytest.mark.parametrize("how", ["inner", "outer"])
def test_joins_agree_with_pandas(tmp_path, ending, how):
    first = pd.DataFrame({"a": [1, 2], "b": [3.5, 4], "kind": ["x", "y"]})
    second = pd.DataFrame({"c": [5, 6, 7], "a": [8, 9, 0], "kind": ["z", "x", "z"]})
    paths = [saved(first, tmp_path, ending, "one"), saved(second, tmp_path, ending, "two")]
    with pytest.raises(DimpipeError, match=r'"input\.join"'):
        dimpipe.read(paths)
    data, expected = (
        dimpipe.read(paths, join=how, groups="file"),
        pd.concat([first, second], join=how),
    )
    assert_array_equal(data.allowing_missing().to_numpy(), expected.drop(columns="kind"))
    assert_array_equal(data.obs["kind"], expected.kind)
    assert data.groups.tolist() == [f"one.{ending}"] * 2 + [f"two.{ending}"] * 3


def test_an_outer_join_of_sparse_files_fills_in_zeros(tmp_path):
    anndata = pytest.importorskip("anndata")
    parts = []
    for number, genes in enumerate((list("abc"), list("dca"))):
        values = scipy.sparse.random(4, 3, 0.7, "csr", random_state=number)
        cells = pd.DataFrame(index=list("wxyz"))
        parts.append(anndata.AnnData(values, cells, pd.DataFrame(index=genes)))
        parts[-1].write_h5ad(tmp_path / f"{number}.h5ad")
    data = dimpipe.read(tmp_path / "*.h5ad", join="outer")
    expected = anndata.concat(parts, join="outer", index_unique="-")[:, data.columns]
    assert data.sparse and "8 cells there count as zeros" in data.notices[-1]
    assert_array_equal(data.to_numpy(), expected.X.toarray())


def test_a_missing_target_stops_only_a_job_that_uses_it(tmp_path):
    job = {"input": {"path": saved(loans(), tmp_path, "csv"), "target": "region"}}
    dimpipe.run(job | {"steps": ["pca"], "output": tmp_path / "pca"})
    with pytest.raises(
        DimpipeError, match=r'line \d+: "target" has no value.*drop_incomplete_rows'
    ):
        dimpipe.run(job | {"steps": ["select_filter"], "output": tmp_path / "selected"})


@pytest.mark.parametrize(
    ("cell", "words"), [(-1, "line 5.*the weight is -1"), (None, "is missing"), ("x", "numbers")]
)
def test_bad_weights_are_placed(tmp_path, cell, words):
    frame = loans().astype({"exposure": object})
    frame.loc[3, "exposure"] = cell
    with pytest.raises(DimpipeError, match=words):
        dimpipe.read(saved(frame, tmp_path, "csv"), weights="exposure")


def test_inspect_lists_the_annotations(command, tmp_path):
    printed = command("inspect", saved(loans(), tmp_path, "parquet")).out
    assert "date      2023-11-01 to 2024-05-18" in printed and '"north"' in printed
