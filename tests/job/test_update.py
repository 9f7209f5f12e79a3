"""`dimpipe update` gives the model of all the rows, or says why it cannot."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose

import dimpipe
from dimpipe.errors import DataError, JobError

PCA = {"pca": {"n_components": 3}}
PLAIN = {"columns": list("abcde")}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Three parts, whose means and spreads differ. One column is constant in the first."""
    monkeypatch.chdir(tmp_path)
    random, part = np.random.default_rng(0), np.arange(120) // 40
    x = random.exponential(size=(120, 5)) @ random.random((5, 5)) * (1 + part[:, None])
    x[:40, 4] = 3
    frame = pd.DataFrame(x * [1, 10, 100, 1, 1], columns=list("abcde")).assign(
        w=random.random(120) + part, room=random.choice(["flat", "house", "tent"], 120)
    )
    Path("parts").mkdir()
    for number, rows in frame.groupby(part):
        rows.to_csv(f"parts/{number}.csv", index=False)
    return frame


def fit(steps, path="parts/0.csv", output="first", options=PLAIN):
    return dimpipe.run({"input": {"path": path, **options}, "steps": steps, "output": output})


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([PCA], PLAIN),
        (["standardize"], PLAIN),
        ([PCA, "normalize"], PLAIN),
        (["standardize", {"pca": {"n_components": 0.95}}, "normalize"], PLAIN),
        (["standardize", PCA], PLAIN | {"weights": "w", "where": {"room": ["flat", "tent"]}}),
        (["standardize", PCA], {"categorical": "auto"}),
        ([{"filter_rows": {"min_sum": 200}}, "log1p", "standardize", "covariance", PCA], PLAIN),
        (
            [
                {"standardize": {"with_mean": False}},
                {"weight": {"weights": {"a": 3}}},
                {"standardize": {"with_std": False}},
                {"pca": {"rotation": "varimax"}},
            ],
            PLAIN,
        ),
    ],
)
def test_two_updates_equal_a_fit_on_all_the_rows(steps, options):
    fit(steps, "parts/*.csv", "whole", options)
    fit(steps, options=options)
    Path("parts/0.csv").unlink()
    dimpipe.update("first", "parts/1.csv", "second")
    assert "merged with second" in str(dimpipe.update("second", "parts/2.csv", "third"))
    for name in ("whole", "third"):
        dimpipe.apply(name, "parts/1.csv", f"{name}.npy")
    assert_allclose(np.load("third.npy"), np.load("whole.npy"), atol=1e-7)


def test_the_command_takes_one_pass_and_is_not_repeated(command):
    fit(["standardize", PCA])
    first, again = (command("update", "first", "parts/1.csv", "second") for _ in range(2))
    assert "to make 80 rows" in first.out
    assert "1 pass," in first.out
    assert again.out.startswith("Already done")
    assert Path("second/report.html").exists()
    with pytest.raises(JobError, match="overlaps"):
        dimpipe.update("first", "parts/1.csv", "first", overwrite=True)


def test_maps_are_updated_by_their_coordinates():
    places = {"time": pd.date_range("2000", periods=30), "lat": [0.0, 30, 60], "lon": range(9)}
    maps = xarray.DataArray(np.random.default_rng(0).random((30, 3, 9)), places, name="heat")
    maps[:12].to_netcdf("0.nc")
    maps[12:, ::-1].to_netcdf("1.nc")
    fit([{"weight": "coslat"}, PCA], "0.nc", options={})
    found = dimpipe.load(dimpipe.update("first", "1.nc", "second"))[-1]
    expected = dimpipe.Pipeline([dimpipe.Weight(), dimpipe.PCA(3)]).fit(maps)[-1]
    assert_allclose(found.components_, expected.components_, atol=1e-9)


def test_no_input_is_merged_twice(table):
    fit(["standardize", PCA])
    dimpipe.update("first", "parts/1.csv", "second")
    for path in ("parts/0.csv", "parts/../parts/1.csv", "parts/*.csv", "parts"):
        with pytest.raises(DataError, match=r"already holds rows of .*[01].csv"):
            dimpipe.update("second", path, "third")
    for rows in (table[:40], table[40:80], table[:80]):
        rows[::-1].to_parquet("copy.parquet", index=False)
        with pytest.raises(DataError, match="is a copy"):
            dimpipe.update("second", "copy.parquet", "third")
    assert not Path("third").exists()


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (["impute", PCA], "impute cannot .* learns from the rows"),
        (["standardize", "normalize", PCA], "normalize cannot .* more than shift and scale"),
        (["covariance", "log1p", PCA], "log1p cannot .* follows covariance"),
        ([PCA, "standardize"], "pca cannot .* later steps"),
        ([PCA, {"normalize": {"target_sum": "median"}}], "pca cannot .* later steps"),
        ([PCA, "impute"], "pca cannot .* later steps"),
        ([PCA, "pca"], "pca cannot .* later steps"),
        (["svd"], "svd cannot"),
        ([{"pca": {"n_components": "auto"}}], "shuffles the rows"),
        ([{"pca": {"save_moments": False}}], "moments were not saved"),
        (["log1p"], "no standardize, covariance or pca"),
    ],
)
def test_an_inexact_update_is_refused(steps, reason):
    fit(steps)
    with pytest.raises(JobError, match=reason):
        dimpipe.update("first", "parts/1.csv", "second")
    assert not Path("second").exists()


def test_a_new_level_is_refused(table):
    fit(["standardize", PCA], options={"categorical": "auto"})
    table[40:].replace("tent", "boat").to_csv("new.csv", index=False)
    with pytest.raises(DataError, match=r'"room".*boat'):
        dimpipe.update("first", "new.csv", "second")


def test_a_result_of_format_1_is_refused():
    archive = min(Path(__file__).parents[1].glob("result/stored/format-1-*"))
    with tarfile.open(archive) as members:
        wanted = [one for one in members if one.name.startswith("results/sweep")]
        members.extractall(members=wanted, filter="data")
    with pytest.raises(JobError, match="stored without moments"):
        dimpipe.update("results/sweep", "parts/1.csv", "second")
