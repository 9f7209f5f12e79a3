"""Files that hold one column in different types, as one month's and the next may."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io import request
from dimpipe.io.csv import reader as text

ROWS = 60
TYPED_WHEN_ALONE = pytest.mark.parametrize(
    "levels",
    [
        ["1.0", "2.50"],
        ["+1", "-1"],
        ["1e3", "2E2"],
        ["true", "false"],
        ["TRUE", "FALSE"],
        ["2024-01-01 10:00:00", "2024-01-02 00:00:00"],
    ],
)
HOURS = pd.date_range("2024-01-31 20:00", periods=10, freq="h", tz="America/New_York")


def saved(path, column, rows=ROWS):
    kind = pd.Index(column)[np.arange(rows) % len(column)]
    frame = pd.DataFrame({"x": np.sin(np.arange(rows)), "kind": kind})
    (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return path


def indicators_of_new_rows(folder, trained, new):
    source = {"path": saved(folder / "old.csv", trained), "categorical": ["kind"]}
    steps = [{"filter_columns": {"max_missing": 1}}]
    dimpipe.run({"input": source, "steps": steps, "output": folder / "result"})
    dimpipe.apply(folder / "result", saved(folder / "new.csv", new), folder / "new.npy")
    return np.load(folder / "new.npy")[:, 1:]


@TYPED_WHEN_ALONE
def test_new_rows_find_their_levels_whatever_type_their_file_gives_them(tmp_path, levels):
    found = indicators_of_new_rows(tmp_path, [*levels, "unknown"], levels)
    expected = np.resize(levels, ROWS)[:, None] == np.array(sorted([*levels, "unknown"]))
    assert_array_equal(found, expected)


@TYPED_WHEN_ALONE
def test_one_new_word_does_not_hide_the_trained_levels(tmp_path, levels):
    found = indicators_of_new_rows(tmp_path, levels, [*levels, "unknown"])
    assert_array_equal(found.sum(axis=1), np.resize([1, 1, 0], ROWS))
    assert_array_equal(found.sum(axis=0), [20, 20])


@TYPED_WHEN_ALONE
def test_stacked_files_share_their_levels(tmp_path, levels):
    paths = [saved(tmp_path / "a.csv", levels), saved(tmp_path / "b.csv", [*levels, "unknown"])]
    data = dimpipe.read(paths, categorical=["kind"])
    counts = dict(zip(data.columns[1:], data.to_numpy()[:, 1:].sum(axis=0), strict=True))
    assert counts == {f"kind={levels[0]}": 50, f"kind={levels[1]}": 50, "kind=unknown": 20}


def test_levels_that_one_file_tells_apart_stay_apart(tmp_path):
    levels = ["01", "1", "1.1", "1.10", "unknown"]
    found = indicators_of_new_rows(tmp_path, levels, levels)
    assert_array_equal(found, np.tile(np.eye(5), (12, 1)))


def test_a_condition_finds_a_boolean_among_words(tmp_path):
    path = saved(tmp_path / "a.csv", ["TRUE", "FALSE", "unknown"])
    assert dimpipe.read(path, where={"kind": {"not": True}}).shape[0] == 40


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ({"to": "9999-12-31"}, 10),
        ({"from": "1600"}, 10),
        ({"from": HOURS[4]}, 6),
        ({"to": HOURS[4].tz_convert("Asia/Kolkata")}, 5),
        ({"from": "2024-02-01T03:00:00Z"}, 8),
        ({"to": np.datetime64("2024-01-31T22:00", "ns")}, 3),
        ({"from": "2024-01-31 22:00:00.5"}, 7),
    ],
)
def test_limits_may_be_remote_zoned_or_finer_than_seconds(tmp_path, condition, rows):
    path = saved(tmp_path / "a.parquet", HOURS, 10)
    assert dimpipe.read(path, where={"kind": condition}).shape[0] == rows


def test_a_zoned_limit_on_plain_dates_is_refused(tmp_path):
    path = saved(tmp_path / "a.parquet", HOURS.tz_localize(None), 10)
    with pytest.raises(DimpipeError, match="with no time zone"):
        dimpipe.read(path, where={"kind": {"from": HOURS[4]}})


@pytest.mark.parametrize("order", [1, -1])
def test_dates_with_and_without_a_zone_keep_their_clock_times(tmp_path, order):
    plain = HOURS.tz_localize(None)
    paths = [saved(tmp_path / "a.parquet", HOURS, 10), saved(tmp_path / "b.parquet", plain, 10)]
    assert dimpipe.read(paths[::order]).obs.to_pandas()["kind"].tolist() == [*plain, *plain]


def test_a_level_with_no_rows_left_does_not_spoil_a_weighted_test():
    random = np.random.default_rng(0)
    y, weights = np.arange(300) % 2, random.gamma(2, size=300)
    kind = np.where(random.random(300) < 0.2 + 0.6 * y, "a", "b").astype(object)
    kind[:10] = "dropped"
    frame = pd.DataFrame({"x": random.normal(size=300), "kind": kind, "y": y, "w": weights})
    options = {"target": "y", "weights": "w", "categorical": "auto"}
    emptied = dimpipe.read(frame, **options).select_rows(kind != "dropped")
    without = dimpipe.read(frame[10:].reset_index(drop=True), **options)
    found, expected = (dimpipe.FilterSelector().fit(one).pvalues_ for one in (emptied, without))
    assert_array_equal(np.isfinite(found), True)
    np.testing.assert_allclose(found[:3], expected, rtol=1e-6)


@pytest.fixture
def one_lacks_it(tmp_path):
    pd.DataFrame({"x": np.arange(5.0)}).to_csv(tmp_path / "b.csv", index=False)
    return [saved(tmp_path / "a.csv", ["north", "south"]), tmp_path / "b.csv"]


@pytest.mark.parametrize(
    "options",
    [
        {"categorical": "auto"},
        {"categorical": ["kind"]},
        {"keep": ["kind"]},
        {"where": {"kind": {"not": "north"}}},
    ],
)
def test_an_annotation_that_one_file_lacks_is_refused_or_counted(one_lacks_it, options):
    with pytest.raises(DimpipeError, match=r'b\.csv has no column "kind"'):
        dimpipe.read(one_lacks_it, **options)
    notices = dimpipe.read(one_lacks_it, join="outer", **options).notices
    assert any('"kind" is absent from 5 rows' in notice for notice in notices)


def test_an_inner_join_leaves_out_a_category_that_one_file_lacks(one_lacks_it):
    assert dimpipe.read(one_lacks_it, categorical="auto", join="inner").columns.tolist() == ["x"]


@pytest.mark.parametrize("join", ["exact", "inner", "outer"])
def test_text_in_one_file_and_numbers_in_another_are_not_lost(tmp_path, join):
    paths = [saved(tmp_path / "a.csv", ["A", "B"]), saved(tmp_path / "b.csv", [1, 2])]
    with pytest.raises(DimpipeError, match='list it under "categorical"'):
        dimpipe.read(paths, categorical="auto", join=join)


@pytest.mark.parametrize("columns", [["x", "kind", "other"], ["kind", "other"]])
def test_a_category_may_be_empty_in_one_file(tmp_path, columns):
    frame = pd.DataFrame({"x": np.arange(8.0), "kind": [*"ab"] * 4, "other": [*"cd"] * 4})[columns]
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.assign(kind=None).to_csv(tmp_path / "b.csv", index=False)
    data = dimpipe.read(tmp_path / "*.csv", categorical="auto")
    assert_array_equal(data.to_numpy()[:, data.columns == "kind=(missing)"].T, [[0] * 8 + [1] * 8])


def test_new_rows_may_lack_a_category_under_an_outer_join(one_lacks_it, tmp_path):
    source = {"path": one_lacks_it[0], "categorical": "auto"}
    steps = [{"filter_columns": {"max_missing": 1}}]
    dimpipe.run({"input": source, "steps": steps, "output": tmp_path / "result"})
    dimpipe.apply(tmp_path / "result", one_lacks_it[1], tmp_path / "x.npy", {"input.join": "outer"})
    assert_array_equal(np.load(tmp_path / "x.npy"), np.outer(np.arange(5), [1, 0, 0]))


def test_a_column_named_like_an_indicator_is_refused():
    frame = pd.DataFrame({"kind=a": np.arange(8.0), "kind": [*"ab"] * 4})
    with pytest.raises(DimpipeError, match='"kind=a" has the name of a level'):
        dimpipe.read(frame, categorical="auto")


@pytest.mark.parametrize("named", [{}, {"id": "loan_id"}])
def test_labels_are_joined_by_file_where_ids_repeat(tmp_path, named):
    frame = pd.DataFrame({"loan_id": [*range(20)] * 2, "file": ["a.csv"] * 20 + ["b.csv"] * 20})
    frame["y"], frame["x"] = np.arange(40), np.sin(np.arange(40))
    for name, part in frame.groupby("file"):
        part[["loan_id", "x"]].to_csv(tmp_path / name, index=False)
    frame[["loan_id", "file", "y"]][::-1].to_csv(tmp_path / "y.csv", index=False)
    target = {"path": tmp_path / "y.csv", "column": "y", **named}
    data = dimpipe.read([tmp_path / "a.csv", tmp_path / "b.csv"], target=target)
    assert_array_equal(data.target, frame["y"])


def test_only_the_rows_that_where_keeps_need_labels(tmp_path):
    frame = pd.DataFrame({"id": range(20), "x": np.sin(np.arange(20)), "part": [*"ab"] * 10})
    frame.to_csv(tmp_path / "x.csv", index=False)
    frame.assign(y=-frame["id"])[["id", "y"]][1::2].to_csv(tmp_path / "y.csv", index=False)
    target = {"path": tmp_path / "y.csv", "column": "y"}
    data = dimpipe.read(tmp_path / "x.csv", target=target, where={"part": "b"})
    assert_array_equal(data.target, -np.arange(1, 20, 2))
    with pytest.raises(DimpipeError, match='the id "0" is not in'):
        dimpipe.read(tmp_path / "x.csv", target=target, where={"part": "a"})


def test_a_plan_allows_for_weights_and_levels_past_the_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(request, "QUICK_BYTES", 5000)
    monkeypatch.setattr(text, "LARGEST_PIECE", 20_000)
    late = np.arange(6000) >= 3000
    frame = pd.DataFrame({"x": np.sin(np.arange(6000)), "weight": 1.5 * late})
    frame["kind"] = np.where(late, np.resize([*"abcd"], 6000), "a")
    frame.to_csv(tmp_path / "x.csv", index=False)
    source = {"path": str(tmp_path / "x.csv"), "weights": "weight", "categorical": "auto"}
    job = {"input": source, "steps": [{"pca": {"n_components": 1}}], "output": tmp_path / "r"}
    assert "levels are judged from a part" in str(dimpipe.plan(job))


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    "column",
    [
        pd.Index([1, 2, -99]),
        pd.Index([1, 2, -9.9], dtype="float32"),
        pd.Index(["1", "2", "unknown"]),
        pd.CategoricalIndex(["1", "2", "unknown"]),
        pd.CategoricalIndex([1, 2, -99]),
    ],
)
def test_codes_for_no_value_are_gaps_in_annotations_of_any_type(tmp_path, ending, column):
    path, codes = saved(tmp_path / f"a.{ending}", column), [-99, -9.9, "unknown"]
    data = dimpipe.read(path, categorical=["kind"], missing_values=codes)
    assert data.columns.tolist() == ["x", "kind=1", "kind=2", "kind=(missing)"]
    assert_array_equal(data.to_numpy()[:, 1:], np.tile(np.eye(3), (20, 1)))


def test_codes_for_no_value_leave_other_annotations_alone():
    frame = pd.DataFrame({"x": np.arange(10.0), "when": HOURS, "flag": [True, False] * 5})
    frame["empty"], names = None, ["when", "flag", "empty"]
    found = dimpipe.read(frame, keep=names, missing_values=[-99]).obs.to_pandas()
    pd.testing.assert_frame_equal(
        found[names], dimpipe.read(frame, keep=names).obs.to_pandas()[names]
    )
