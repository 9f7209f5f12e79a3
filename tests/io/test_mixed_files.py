"""Files that hold one column in different types, as one month's and the next may."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError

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
