"""Results as NetCDF, read back by Xarray and netCDF4."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from tests.io.test_cf import PCA, VALUES, curvilinear, maps, stations, written

pytestmark = pytest.mark.usefixtures("command")  # for its empty working directory


def exported(source, steps=(PCA,), output="out"):
    result = dimpipe.run({"input": source, "steps": list(steps), "output": output})
    dimpipe.export(result.path, "x.nc")
    return xarray.load_dataset("x.nc", engine="netcdf4")


def assert_eofs(back, data):
    """The components, scores and variances are those of a dense SVD of the cells with values."""
    values = data.values.reshape(len(data), -1).astype(float)
    sea = ~np.isnan(values).all(axis=0)
    centred = values[:, sea] - values[:, sea].mean(axis=0)
    left, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    components = back.components.values.reshape(2, -1)
    assert_array_equal(np.isnan(components[0]), ~sea)
    signs = np.sign(np.sum(components[:, sea] * axes[:2], axis=1))
    assert_allclose(components[:, sea], signs[:, None] * axes[:2], atol=1e-5)
    assert_allclose(back.scores, left[:, :2] * sizes[:2] * signs, atol=1e-5 * sizes[0])
    assert_allclose(back.explained_variance, sizes[:2] ** 2 / (len(data) - 1), rtol=1e-5)
    assert_allclose(back.explained_variance_ratio, sizes[:2] ** 2 / np.sum(sizes**2), rtol=1e-5)
    for name in data.coords:
        assert_array_equal(back[name], data[name])


@pytest.mark.parametrize(
    "data",
    [maps(), maps("360_day"), curvilinear(), stations()],
    ids=["regular", "360 days", "curvilinear", "stations"],
)
def test_components_lie_on_the_grid_and_scores_on_the_time_axis(data):
    data = data.copy()
    if data.ndim == 3:
        data[:, 1, 2:4] = np.nan
    back = exported(written(data))
    assert_eofs(back, data)
    assert back.components.dims == ("mode", *data.dims[1:])
    assert back.scores.dims == ("time", "mode")


def test_xarray_plots_a_component_on_its_own_coordinates():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    back = exported(written(maps().where(lambda x: x.lon + x.lat != 70)))
    mesh = back.components.sel(mode=1).plot(ax=figure.add_subplot())
    assert mesh.axes.get_ylabel() == "latitude [degrees_north]"
    assert mesh.axes.get_xlim() == (-30, 330) and np.ma.count_masked(mesh.get_array()) == 1


@pytest.mark.parametrize(
    ("file", "name"), [("sst_ndjfm_anom.nc", "sst"), ("air_temperature.zarr", "air")]
)
def test_real_fields_make_the_round_trip(reference_data, file, name):
    options = {"engine": "zarr", "consolidated": False} if "zarr" in file else {}
    data = xarray.load_dataset(reference_data / file, **options)[name]
    source = {"path": str(reference_data / file)}
    if name == "air":
        summer = {"from": "2013-06", "to": "2013-08"}
        source["where"] = {"time": summer, "lat": {"from": 30, "to": 60}, "time.season": "JJA"}
        data = data.sel(time=slice("2013-06", "2013-08")).where((data.lat >= 30) & (data.lat <= 60))
    assert_eofs(exported(source), data)


def test_apply_writes_new_times(command):
    old = exported(written(maps()))
    written(maps()[5:9], path="new.nc")
    assert command("apply", "out", "new.nc", "scores.nc").status == 0
    xarray.testing.assert_allclose(xarray.load_dataset("scores.nc"), old.isel(time=slice(5, 9)))


def test_components_after_pca_are_maps_too():
    back = exported(written(maps()), [{"pca": {"n_components": 4}}, {"svd": {"n_components": 2}}])
    anomalies = maps() - maps().mean("time")
    assert_allclose(xarray.dot(anomalies, back.components), back.scores, atol=1e-9)


def test_rows_that_are_still_maps_are_written_as_maps():
    data = maps().where(lambda x: x.lon + x.lat != 70)
    back = exported(written(data), [{"standardize": {"with_std": False}}])
    assert_allclose(back.tas.transpose(*data.dims), data - data.mean("time"), atol=1e-12)


def test_variables_side_by_side_keep_their_maps():
    written(xarray.Dataset({"tas": maps(), "psl": maps(values=VALUES**2)}))
    back = exported({"path": "four.nc", "array": ["tas", "psl"]})
    assert_eofs(back, xarray.load_dataset("four.nc").to_dataarray().transpose("time", ...))


def test_a_table_keeps_its_labels_whatever_their_names_and_gaps():
    frame = pd.DataFrame(VALUES[:4, 0, :3], columns=["a", "b", "c"]).assign(
        id=list("wxyz"),
        mode=pd.array([1, None, 3, 4], "Int64"),
        day=pd.to_datetime(
            ["2020-01-01 00:00:00.5", None, "2021-01-01", "1900-01-01"], format="ISO8601"
        ),
        good=[True, False, True, True],
        **{"town / city": ["Åre", None, "Rome", "Rome"]},
    )
    frame.to_parquet("x.parquet")
    keep = ["mode", "day", "good", "town / city"]
    back = exported({"path": "x.parquet", "id": "id", "columns": list("abc"), "keep": keep})
    assert back.scores.dims == ("row", "mode") and back.feature.values.tolist() == list("abc")
    assert back.id.values.tolist() == list("wxyz") and back.good.dtype == bool
    assert_array_equal(back.mode_, [1, np.nan, 3, 4])
    assert_array_equal(back.day, frame.day)
    assert back.town___city.values.tolist() == ["Åre", "", "Rome", "Rome"]


def test_a_model_without_rows_gives_its_components():
    back = exported(written(maps()), output={"path": "out", "rows": False})
    assert back.components.shape == (2, 4, 6) and "scores" not in back


def test_rows_are_written_a_band_at_a_time(monkeypatch):
    monkeypatch.setattr("dimpipe.io.arrays.netcdf_writer.BAND_BYTES", 2**18)
    values = np.random.default_rng(0).random((20_000, 400))
    np.save("x.npy", values)
    dimpipe.run({"input": "x.npy", "steps": ["log1p"], "output": "out"})
    tracemalloc.start()
    dimpipe.export("out", "x.nc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert_allclose(xarray.load_dataset("x.nc").X, np.log1p(values))
