"""Climate data: what CF attributes state is read as Xarray and netCDF4 read it."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.data.cf import same_units
from dimpipe.storage.stored import Loaded, cropped

VALUES = np.random.default_rng(0).normal(size=(24, 4, 6))
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
WRITERS = {
    "classic.nc": lambda data, path: data.to_netcdf(path, engine="scipy"),
    "four.nc": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "characters.nc": lambda data, path: data.to_netcdf(path, format="NETCDF4_CLASSIC"),
    "two.zarr": lambda data, path: data.to_zarr(path, zarr_format=2, consolidated=False),
    "three.zarr": lambda data, path: data.to_zarr(path, consolidated=False),
}
PCA = {"pca": {"n_components": 2}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def maps(calendar="standard", name="tas", units="K", values=VALUES):
    coordinates = {
        "time": xarray.date_range("2012-01-01", periods=24, freq="MS", calendar=calendar),
        "lat": ("lat", [-20.0, 10, 35, 60], NORTH),
        "lon": ("lon", np.arange(6) * 60.0, EAST),
    }
    return xarray.DataArray(values, coordinates, name=name, attrs={"units": units})


def stations(order=(0, 1, 2, 3), ids=("Oslo", "Åre", "Rome", "Lima")):
    coordinates = {
        "time": maps().time,
        "code": (
            "site",
            np.array(ids, type(ids[0]) if ids[0] == 7 else object),
            {"cf_role": "timeseries_id"},
        ),
        "phi": ("site", [59.9, 63.4, 41.9, -12.0], NORTH),
    }
    rain = xarray.DataArray(VALUES[:, :, 0], coordinates, ("time", "site"), name="rain")
    return rain.isel(site=list(order))


def curvilinear():
    true = np.linspace(-70, 70, 4)[:, None] + VALUES[0]
    coordinates = {"lat": np.arange(4), "lon": np.arange(6), "phi": (("lat", "lon"), true, NORTH)}
    return maps().assign_coords(coordinates)


def written(data, name="four.nc", path=None):
    WRITERS[name](data, path or name)
    return path or name


def flat(array):
    return array.values.reshape(len(array), -1)


def fitted(path, *steps, **options):
    job = {"input": {"path": path, **options}, "steps": [*steps, PCA], "output": "out"}
    return dimpipe.run(job, overwrite=True).path


@pytest.mark.parametrize("marks", [{}, {"axis": "T"}, {"standard_name": "time"}])
def test_time_is_found_by_its_attributes_under_any_name(marks):
    data = maps().rename(time="counter").transpose("lat", "lon", "counter")
    if marks:
        data = data.assign_coords(counter=("counter", np.arange(24), marks))
    assert_array_equal(dimpipe.read(written(data)).to_numpy(), flat(maps()))


def test_time_may_be_an_auxiliary_coordinate():
    data = maps().rename(time="step").assign_coords(valid=("step", maps().time.values))
    data = data.drop_vars("step").assign_coords(time=pd.Timestamp("2011-12-31"))
    data.valid.attrs["standard_name"] = "time"
    data.time.attrs["standard_name"] = "forecast_reference_time"
    read = dimpipe.read(written(data.transpose("lat", "step", "lon")))
    assert_array_equal(read.to_numpy(), flat(maps()))
    assert read.ids[1] == "2012-02-01T00:00:00" and set(read.own_obs) == {"time", "valid"}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("series", [maps(), stations()], ids=["maps", "stations"])
def test_files_of_one_time_are_a_row_each(name, series):
    paths = [written(series[day], name, f"{day}{name}") for day in range(3)]
    data = dimpipe.read(paths)
    assert_array_equal(data.to_numpy(), flat(series[:3]))
    assert_array_equal(data.obs["time"], series.time[:3])
    assert data.ids[1] == "2012-02-01T00:00:00"


def test_members_of_one_time_are_rows_but_levels_are_not():
    cube = maps().rename(time="k").assign_coords(time=pd.Timestamp("2020-01-01"))
    for marks, rows in (({"standard_name": "realization"}, 24), ({"positive": "down"}, 1)):
        path = written(cube.assign_coords(k=("k", np.arange(24), marks)))
        assert dimpipe.read(path).shape[0] == rows


def test_a_map_without_time_is_not_taken_apart():
    cube = maps().rename(time="month").assign_coords(month=np.arange(24))
    assert_array_equal(dimpipe.read(written(cube.transpose(..., "month"))).to_numpy(), flat(cube))
    assert dimpipe.read(written(cube[0].drop_vars("month"))).shape == (1, 24)


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(("dtype", "packing"), [("i2", {"scale_factor": 0.01}), ("i4", {})])
@pytest.mark.parametrize("unlimited", [False, True])
def test_integers_that_were_never_written_are_missing(format, dtype, packing, unlimited):
    with netCDF4.Dataset("x.nc", "w", format=format) as file:
        for name, size in (("time", 6), ("cell", 4)):
            file.createDimension(name, None if unlimited and name == "time" else size)
            file.createVariable(name, "i4", (name,))[:] = np.arange(size)
        variable = file.createVariable("v", dtype, ("time", "cell"))
        variable.setncatts(packing)
        variable[:4] = 10 * VALUES[:4, :, 0]
        expected = np.ma.filled(variable[:].astype(float), np.nan)
    data = dimpipe.read("x.nc")
    assert_allclose(data.allowing_missing().to_numpy(), expected)
    assert np.isnan(expected[4:]).all() and data.ids.dtype.kind == "i"


def test_integers_without_gaps_stay_integers_and_stack_with_others(monkeypatch):
    monkeypatch.setattr("dimpipe.io.arrays.cf._SEARCHED_BYTES", 250)
    whole = (100 * maps()).astype("i2")
    gapped = whole.copy()
    gapped[-1, 0, 0] = netCDF4.default_fillvals["i2"]
    paths = [written(whole, "classic.nc"), written(gapped, "classic.nc", "b.nc")]
    assert dimpipe.read(paths[0]).dtype == np.int16
    expected = np.vstack([flat(whole), flat(gapped.where(gapped == whole))])
    assert_array_equal(dimpipe.read(paths).allowing_missing().to_numpy(), expected)


def test_coslat_takes_the_stated_latitude():
    radians = np.radians(stations().phi).assign_attrs(units="radian", standard_name="latitude")
    in_radians = stations().assign_coords(phi=("site", radians.values, radians.attrs))
    rotated = curvilinear().assign_coords(
        lat=("lat", [-9.0, -3, 3, 9], {"standard_name": "grid_latitude", "units": "degrees"})
    )
    for data, degrees in (
        (curvilinear(), curvilinear().phi.values),
        (stations(), stations().phi.values),
        (in_radians, stations().phi.values),
        (maps().rename(lat="j"), np.repeat(maps().lat.values, 6)),
        (rotated, np.repeat(rotated.lat.values, 6)),
    ):
        weights = dimpipe.Weight("coslat").fit(dimpipe.read(written(data))).weights_
        assert_allclose(weights, np.sqrt(np.cos(np.radians(degrees))).ravel())


@pytest.mark.parametrize("name", ["classic.nc", "four.nc", "three.zarr"])
def test_places_repeated_for_every_time_describe_the_columns(name):
    degrees = np.broadcast_to(np.arange(24.0).reshape(4, 6) + 30, VALUES.shape)
    axes = ("time", "south_north", "west_east")
    coordinates = {"time": maps().time, "XLAT": (axes, degrees, {"units": "degree_north"})}
    wrf = xarray.DataArray(VALUES, coordinates, axes, "T2")
    data = dimpipe.read(written(wrf, name))
    assert_array_equal(data.var["XLAT"], degrees[0].ravel())
    weights = dimpipe.Weight("coslat").fit(data).weights_
    assert_allclose(weights, np.sqrt(np.cos(np.radians(degrees[0]))).ravel())
    moving = wrf.assign_coords(XLAT=wrf.XLAT.copy(data=degrees + np.arange(24)[:, None, None]))
    assert "XLAT" not in dimpipe.read(written(moving, name, f"moving{name}")).var


def test_the_steps_of_a_forecast_are_its_rows():
    times = maps().time.values
    forecast = maps().drop_vars("time").rename(time="step")
    forecast = forecast.assign_coords(time=times[0], valid_time=("step", times))
    data = dimpipe.read(written(forecast))
    assert_array_equal(data.to_numpy(), VALUES.reshape(24, -1))
    assert_array_equal(data.obs["valid_time"], times)


def test_a_long_coordinate_is_read_from_its_file(monkeypatch):
    monkeypatch.setattr("dimpipe.io.arrays.hdf5._SHORT_COORDINATE", 0)
    data = dimpipe.read(written(curvilinear()))
    assert_array_equal(data.grid.along("phi"), curvilinear().phi.values.ravel())
    assert_array_equal(data.obs["time"], maps().time)


def test_coslat_refuses_an_index():
    with pytest.raises(DimpipeError, match='"lat" counts from 0'):
        dimpipe.Weight("coslat").fit(dimpipe.read(written(curvilinear().drop_vars("phi"))))


@pytest.mark.parametrize("name", ["classic.nc", "four.nc", "characters.nc", "two.zarr"])
@pytest.mark.parametrize("ids", [("Oslo", "Åre", "Rome", "Lima"), (7, 3, 11, 5)])
def test_stations_are_matched_by_their_role(name, ids):
    paths = [
        written(stations(order, ids), name, f"{order[0]}{name}")
        for order in ([0, 1, 2, 3], [2, 0, 3, 1])
    ]
    assert_array_equal(dimpipe.read(paths).to_numpy(), np.tile(flat(stations()), (2, 1)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (maps(), maps(units="degC"), 'is in "degC", but .* is in "K"'),
        (maps(), maps(name="psl"), 'holds "psl", but .* has "tas"'),
        (stations().assign_attrs(units="mm"), stations().assign_attrs(units="in"), 'is in "in"'),
        (
            curvilinear(),
            curvilinear().assign_coords(phi=lambda x: x.phi.copy(data=x.phi + 1)),
            "has phi",
        ),
        (stations().drop_vars("code"), stations([1, 0, 2, 3]).drop_vars("code"), "cf_role"),
        (*(maps().assign_coords(p=((), p, {"units": "hPa"})) for p in (500, 850)), 'has p "850"'),
    ],
)
def test_other_quantities_and_places_are_refused_in_stacking_and_in_apply(first, second, message):
    paths = [written(first, path="a.nc"), written(second, path="b.nc")]
    with pytest.raises(DimpipeError, match=message):
        dimpipe.read(paths)
    with pytest.raises(DimpipeError, match=message):
        dimpipe.apply(fitted("a.nc"), "b.nc", "new")


def test_a_model_applies_to_a_variable_that_is_named_for_it():
    result, other = fitted(written(maps())), written(maps(name="t2m", units="kelvin"), path="b.nc")
    applied = dimpipe.apply(result, other, "new", {"input.array": "t2m"}).path
    assert_allclose(dimpipe.read(applied).to_numpy(), dimpipe.read(result).to_numpy())


def test_spellings_of_one_unit():
    for pair in (
        ("m/s", "m s**-1"),
        ("kg/m^2/s", "kg m-2 s-1"),
        ("degrees C", "degC"),
        ("K", "degK"),
    ):
        assert same_units(*pair)
    for pair in (
        ("m/s", "m s"),
        ("hPa", "Pa"),
        ("mm", "Mm"),
        ("1", "%"),
        ("0.1 K", "0.01 K"),
        ("1e-3", "1"),
    ):
        assert not same_units(*pair)


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
@pytest.mark.parametrize("name", ["classic.nc", "four.nc", "three.zarr"])
def test_where_picks_what_xarray_does(calendar, name):
    data = maps(calendar)
    where = {
        "time": {"from": "2012-07", "to": "2013-06"},
        "lat": {"from": 30, "to": 60},
        "time.season": "JJA",
    }
    expected = data.sel(time=slice("2012-07", "2013-06"), lat=slice(30, 60))
    expected = expected[expected.time.dt.season == "JJA"]
    read = dimpipe.read(written(data, name), where=where)
    assert_array_equal(read.to_numpy(), flat(expected))
    assert_array_equal(read.obs["time.dayofyear"], expected.time.dt.dayofyear)


@pytest.mark.parametrize(
    ("units", "numbers"),
    [
        ("hours since 1-1-1 00:00:0.0", [17_522_904, 17_522_910]),
        ("days since 1850-01-01", [60_000 + 1 / 24, 60_001 - 1 / 3]),
        ("days since 1500-02-28", [0, 1]),
        ("seconds since 2000-01-01 00:00:00 +02:00", [0, 0.25]),
    ],
)
def test_times_are_those_of_netcdf4(units, numbers):
    data = maps()[:2].assign_coords(time=("time", np.array(numbers, float), {"units": units}))
    expected = [time.isoformat() for time in netCDF4.num2date(numbers, units)]
    assert dimpipe.read(written(data)).ids.tolist() == expected


@pytest.mark.parametrize(
    ("lon", "condition", "kept"),
    [
        ([0, 60, 120, 180, 240, 300], {"from": -80, "to": 60}, [0, 1, 5]),
        ([0, 60, 120, 180, 240, 300], {"not": {"from": -120, "to": -60}}, [0, 1, 2, 3]),
        ([-180, -120, -60, 0, 60, 120], [{"from": 120, "to": 260}], [0, 1, 5]),
        ([0, 60, 120, 180, 232.3, 300], {"from": -127.7, "to": -60}, [4, 5]),
        ([0, 60, 120, 180, 240, 300], {"from": 200}, [4, 5]),
        ([0, 100, 200, 300, 400, 500], {"from": 0, "to": 150}, [0, 1]),
    ],
)
def test_a_range_of_longitudes_holds_in_either_convention(lon, condition, kept):
    data = dimpipe.read(written(maps().assign_coords(lon=lon)), where={"lon": condition})
    assert_array_equal(data.to_numpy(), flat(maps().isel(lon=kept)))


@pytest.mark.parametrize(("name", "ending"), [("lat", 'under "from".$'), ("lon", "-80 to 40")])
def test_a_range_that_runs_downwards_is_explained(name, ending):
    with pytest.raises(DimpipeError, match=ending):
        dimpipe.read(written(maps()), where={name: {"from": 60, "to": 10}})


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_files_that_overlap_in_time_are_noticed(calendar):
    written(maps(calendar)[:12], path="a.nc")
    written(maps(calendar)[12:], path="b.nc")
    assert not dimpipe.read("*.nc").notices
    written(maps(calendar)[10:], path="b.nc")
    (notice,) = dimpipe.read("*.nc").notices
    assert "overlap at 2 times, first at 2012-11-01" in notice


def test_coordinates_and_other_arrays_are_annotations():
    data = curvilinear().to_dataset().assign(nino=("time", VALUES[:, 0, 0]))
    data["sea"] = ("lon", "lat"), VALUES[1].T > 0
    read = dimpipe.read(written(data), array="tas")
    assert read.own_obs == ("time",) and set(read.obs) == {"time", "nino"}
    assert_array_equal(read.obs["nino"], data.nino)
    assert_array_equal(read.var["phi"], data.phi.values.ravel())
    assert_array_equal(read.var["sea"], VALUES[1].ravel() > 0)
    assert read.var["phi"].attributes == NORTH
    assert {*read.var["variable"].texts(), *read.var["units"].texts()} == {"tas", "K"}


def test_a_vector_of_any_container_with_a_value_for_each_row_is_an_annotation():
    days = np.arange("2020-01-20", "2020-02-13", dtype="M8[D]")
    np.savez("x.npz", x=VALUES[:, 0], day=days, site=list("ab") * 12, good=np.arange(24) > 14)
    data = dimpipe.read("x.npz", where={"day.month": 2, "site": "a", "good": True})
    assert_array_equal(data.to_numpy(), VALUES[16::2, 0])


@pytest.mark.parametrize("files", [1, 2])
def test_where_reads_only_the_chunks_that_it_needs(files, tmp_path):
    data = maps().to_dataset()
    paths = [f"{number}.zarr" for number in range(files)]
    for path in paths:
        data.to_zarr(
            path, zarr_format=2, consolidated=False, encoding={"tas": {"chunks": (12, 2, 2)}}
        )
        for chunk in (tmp_path / path / "tas").glob("[0-9]*"):
            if chunk.name not in ("1.1.0", "1.1.2"):
                chunk.write_bytes(b"unreadable")
    where = {"time": {"from": 2013}, "lat": {"from": 30}, "lon": [0, 300]}
    expected = np.tile(flat(data.tas[12:, 2:, [0, 5]]), (files, 1))
    assert_array_equal(dimpipe.read(paths, where=where).to_numpy(), expected)


def test_a_gap_in_a_region_is_named_by_its_place_in_the_file():
    data = maps().copy()
    data[5, 3, 1] = np.nan
    data.to_zarr("x.zarr", consolidated=False, encoding={"tas": {"chunks": (12, 2, 2)}})
    with pytest.raises(DimpipeError, match=r'row 5, column "?19'):
        fitted("x.zarr", where={"lat": 60})


@settings(max_examples=30)
@given(st.lists(st.integers(0, 23), min_size=1, unique=True), st.integers(1, 4), st.integers(1, 6))
def test_cropping_keeps_every_chosen_value(columns, height, width):
    stored = Loaded(VALUES)
    stored.chunks = 1, height, width
    values, places = cropped(stored, np.array(columns))
    assert_array_equal(values.whole().reshape(24, -1)[:, places], flat(maps())[:, columns])


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file each"])
@pytest.mark.parametrize("lats", [4, 3], ids=["one grid", "two grids"])
def test_arrays_lie_side_by_side(apart, lats):
    tas, psl = maps(), maps(name="psl", units="Pa", values=VALUES**2)[:, :lats]
    psl[:, 0, 0] = np.nan
    psl = psl if apart or lats == 4 else psl.rename(lat="half")
    paths = [written(one, path=f"{one.name}.nc") for one in (psl, tas)]
    paths = paths if apart else [written(xarray.merge([tas, psl], combine_attrs="override"))]
    data = dimpipe.read(paths, array=["tas", "psl"])
    assert_array_equal(data.to_numpy(), np.hstack([flat(tas), flat(psl)[:, 1:]]))
    assert data.var["units"].texts().tolist() == ["K"] * 24 + ["Pa"] * (6 * lats - 1)
    only = dimpipe.read(paths, array=["tas", "psl"], where={"variable": "tas"})
    assert_array_equal(only.to_numpy(), flat(tas))
    if apart == (lats == 3):
        result = fitted(paths, {"weight": "coslat"}, array=["tas", "psl"])
        applied = dimpipe.apply(result, paths, "new").path
        assert_allclose(dimpipe.read(applied).to_numpy(), dimpipe.read(result).to_numpy())


def test_arrays_at_other_times_are_refused():
    later = maps(name="psl").assign_coords(time=lambda x: x.time + pd.Timedelta("1D"))
    paths = [written(maps(), path="a.nc"), written(later, path="b.nc")]
    with pytest.raises(DimpipeError, match='row 0 is "2012-01-02'):
        dimpipe.read(paths, array=["tas", "psl"])
    with pytest.raises(DimpipeError, match='has no array "pr"'):
        dimpipe.read(paths, array=["tas", "pr"])


@pytest.mark.filterwarnings("ignore:.*1 column left out")
@pytest.mark.parametrize(
    ("form", "calendar"),
    [("numpy", "360_day"), ("dask", "standard"), ("dataset", "standard"), ("file", "noleap")],
)
def test_a_data_array_is_read_as_its_file_is(form, calendar):
    data = maps(calendar).where(lambda x: x.lon + x.lat != 70).transpose("lat", "time", "lon")
    path = written(data)
    given = {"numpy": data, "dask": data.chunk(time=7, lon=4), "dataset": data.to_dataset()}
    with xarray.open_dataarray(path) as lazy:
        x = given.get(form, lazy)
        pipeline = dimpipe.Pipeline([dimpipe.Weight("coslat"), dimpipe.PCA(2)]).fit(x)
        scores = np.asarray(pipeline.transform(x.isel(lat=slice(None, None, -1))))
        assert isinstance(pipeline.transform(x), np.ndarray) == (form != "dask")
        one = np.asarray(pipeline.transform(x.isel(time=3)))
    expected = dimpipe.read(fitted(path, {"weight": "coslat"})).to_numpy()
    assert_allclose(scores, expected, atol=1e-10)
    assert_allclose(one, expected[3:4], atol=1e-10)
    with pytest.raises(DimpipeError, match='is in "degC"'):
        pipeline.transform(data.assign_attrs(units="degC"))


def test_coordinates_of_pandas_types_are_read():
    time = pd.date_range("2020", periods=24, tz="Europe/Oslo")
    data = maps().assign_coords(time=time, phase=("time", pd.Categorical(list("ab") * 12)))
    read = dimpipe.read(data.stack(cell=("lat", "lon")), where={"phase": "b", "lat": 60})
    assert_array_equal(read.to_numpy(), VALUES[1::2, 3])
    assert_array_equal(read.obs["time"], time[1::2].tz_convert(None))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_time_beyond_any_calendar_is_a_gap(calendar):
    about = {"units": "days since 2000-01-01", "calendar": calendar}
    data = dimpipe.read(written(maps()[:2].assign_coords(time=("time", [0, -1e30], about))))
    assert data.ids.tolist() == ["2000-01-01T00:00:00", ""]


def test_a_packed_valid_range_holds_for_an_unpacked_data_array():
    data = maps().assign_attrs(valid_range=np.int16([-150, 150]))
    data.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 0.5, "_FillValue": -999}
    with netCDF4.Dataset(written(data)) as file:
        expected = np.ma.count_masked(file["tas"][:].reshape(24, -1), axis=0)
    assert_array_equal(dimpipe.Impute().fit(xarray.load_dataarray("four.nc")).n_missing_, expected)
