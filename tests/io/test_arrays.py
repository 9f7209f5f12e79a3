import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import dimpipe
from dimpipe import DimpipeError
from dimpipe.arrays.core import Workspace
from dimpipe.io.arrays import hdf5_array
from dimpipe.storage.source import Tile

CUBE = np.random.default_rng(0).random((14, 5, 6))
LABELS = np.array(["a", "b"] * 7)


def save_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/X", data=x, **options)
        file["group/Y"] = LABELS.astype(object)


def save_matlab_73(path, x):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_dataset("X", data=x.T).attrs["MATLAB_class"] = b"double"
        for label in "ab":
            cell = file.create_dataset(f"#refs#/{label}", data=[[ord(label)]], dtype="u2")
            cell.attrs["MATLAB_class"] = b"char"
        cells = [[file[f"#refs#/{label}"].ref for label in LABELS]]
        file.create_dataset("Y", data=cells, dtype=h5py.ref_dtype).attrs["MATLAB_class"] = b"cell"
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_zarr(path, x):
    group = zarr.create_group(path)
    group.create_array("X", data=x, chunks=(4, 2, 4))
    group.create_array("Y", shape=14, dtype=str)[:] = LABELS


WRITERS = {
    "x.npz": lambda path, x: np.savez(path, X=x, Y=LABELS),
    "packed.npz": lambda path, x: np.savez_compressed(
        path, X=np.asfortranarray(x, ">f8"), Y=LABELS
    ),
    "x.mat": lambda path, x: scipy.io.savemat(path, {"X": x, "Y": LABELS.astype(object)}),
    "v73.mat": save_matlab_73,
    "x.h5": save_hdf5,
    "big-endian.h5": lambda path, x: save_hdf5(path, x.astype(">f8"), chunks=(4, 2, 4)),
    "gzip.h5": lambda path, x: save_hdf5(path, x, chunks=(4, 2, 4), compression=1, shuffle=True),
    "x.zarr": save_zarr,
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_tile_of_a_container_is_that_of_the_flattened_array(name, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_array, "SMALLEST_INFLATED_CHUNK", 0)
    WRITERS[name](tmp_path / name, CUBE)
    data = dimpipe.read(tmp_path / name, target="Y")
    assert data.grid.shape == (5, 6) and data.target.tolist() == LABELS.tolist()
    turned = dimpipe.read(tmp_path / name, transpose=True)
    assert_array_equal(turned.to_numpy(), np.moveaxis(CUBE, 2, 0).reshape(6, -1))

    @given(*(st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True) for n in (14, 30)))
    def check(rows, columns):
        tile = Tile(slice(*sorted(rows)), slice(*sorted(columns)))
        expected = CUBE.reshape(14, -1)[tile.rows, tile.columns]
        assert_array_equal(data.source.read(tile, Workspace()), expected)

    check()


def test_several_matrices_are_listed_with_their_shapes(tmp_path):
    np.savez(path := tmp_path / "x.npz", a=CUBE[0], b=CUBE, y=LABELS)
    with pytest.raises(DimpipeError, match=r"a \(5, 6\), b \(14, 5, 6\)\. Name one"):
        dimpipe.read(path)
    with pytest.raises(DimpipeError, match="one value for each of 5 rows"):
        dimpipe.read(path, array="a", target="y")


def test_a_bare_matrix_gives_up_a_column_as_its_target(tmp_path):
    np.save(tmp_path / "x.npy", [[1, -99, 3, 0], [4, 5, 6, 1]])
    data = dimpipe.read(tmp_path / "x.npy", target=-1, exclude=0, missing_values=-99)
    assert_array_equal(data.allowing_missing().to_numpy(), [[np.nan, 3], [5, 6]])
    assert data.target.tolist() == [0, 1]


def climate():
    values = 280 + 10 * CUBE
    values[:, 1, 2] = np.nan
    coordinates = {
        "time": pd.date_range("2001-01-01", periods=14),
        "lat": np.linspace(-60.1, 60.1, 5),
        "lon": np.arange(6.0),
    }
    return xarray.Dataset({"t": (("time", "lat", "lon"), values)}, coordinates)


CLIMATE_WRITERS = {
    "classic.nc": lambda data, path: data.to_netcdf(path, engine="scipy"),
    "records.nc": lambda data, path: data.to_netcdf(path, engine="scipy", unlimited_dims=["time"]),
    "four.nc": lambda data, path: data.to_netcdf(path, engine="h5netcdf"),
    "time-last.nc": lambda data, path: data.transpose(..., "time").to_netcdf(path, engine="scipy"),
    "two.zarr": lambda data, path: data.to_zarr(path, zarr_format=2, consolidated=False),
    "three.zarr": lambda data, path: data.to_zarr(path, consolidated=False),
}
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}


@pytest.mark.parametrize("encoding", [PACKED, {"dtype": "float32", "_FillValue": 1e20}])
@pytest.mark.parametrize("name", CLIMATE_WRITERS)
def test_a_climate_file_is_decoded_as_xarray_decodes_it(name, encoding, tmp_path):
    written = climate()
    written.t.encoding = encoding
    CLIMATE_WRITERS[name](written, tmp_path / name)
    data = dimpipe.read(tmp_path / name)
    with xarray.open_dataset(
        tmp_path / name, **{"consolidated": False} if "zarr" in name else {}
    ) as back:
        assert_allclose(data.grid.unflatten(data.to_numpy()), back.t.transpose("time", ...))
    assert data.shape == (14, 29) and "1 column left out" in data.notices[0]
    assert data.ids[1] == "2001-01-02T00:00:00"
    assert_array_equal(data.grid.coordinates["lat"], written.lat)


def test_maps_are_lined_up_by_coordinate(tmp_path):
    maps = climate()
    turned = maps.isel(lat=slice(None, None, -1)).transpose("time", "lon", "lat")
    maps.to_netcdf(tmp_path / "a1.nc")
    turned.assign_coords(lat=turned.lat.astype("f4")).to_netcdf(tmp_path / "a2.nc")
    maps.assign_coords(lon=maps.lon + 1).to_netcdf(tmp_path / "shifted.nc")
    stacked = dimpipe.read(tmp_path / "a*.nc").to_numpy()
    assert_array_equal(stacked[:14], stacked[14:])
    steps = [{"weight": "coslat"}, "pca"]
    result = dimpipe.run({"input": tmp_path / "a1.nc", "steps": steps, "output": tmp_path / "out"})
    applied = dimpipe.apply(result, tmp_path / "a2.nc", tmp_path / "new")
    rows = [dimpipe.read(one.path / "data.zarr").to_numpy() for one in (result, applied)]
    assert_allclose(*rows, atol=1e-9)
    with pytest.raises(DimpipeError, match=r'shifted\.nc/t has no lon "0\.0"'):
        dimpipe.apply(result, tmp_path / "shifted.nc", tmp_path / "other")


def test_images_are_labelled_by_their_folders_in_natural_order(tmp_path):
    pixels, names = (
        (255 * CUBE).astype(np.uint8),
        ["s2/1.pgm", "s2/2.png", "s2/10.png", "s10/1.bmp"],
    )
    for name, image in zip(names, pixels, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / name)
    (tmp_path / "README.txt").write_text("Faces")
    data = dimpipe.read(tmp_path)
    assert_array_equal(data.grid.unflatten(data.to_numpy()), pixels[:4])
    assert data.ids.tolist() == names and data.target.tolist() == ["s2", "s2", "s2", "s10"]
    Image.fromarray(pixels[0].T).save(tmp_path / "s10/2.png")
    with pytest.raises(DimpipeError, match=r"s10/2\.png is 5 x 6"):
        dimpipe.read(tmp_path)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_netcdfs_default_fill_is_missing_though_undeclared(tmp_path, dtype):
    with scipy.io.netcdf_file(tmp_path / "x.nc", "w") as file:
        file.createDimension("time", 3)
        file.createDimension("cell", 2)
        file.createVariable("sst", dtype, ("time", "cell"))[:] = [[1, 9.969209968386869e36]] * 3
    assert_array_equal(dimpipe.read(tmp_path / "x.nc").to_numpy(), np.ones((3, 1)))


def netcdf_of(path, values, **attributes):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("time", len(values))
        file.createDimension("cell", values.shape[1])
        variable = file.createVariable("t", values.dtype, ("time", "cell"))
        variable[:] = values
        for name, value in attributes.items():
            setattr(variable, name, value)
    return path


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"valid_range": np.int16([0, 20])}, [np.nan, 0, 20, np.nan]),
        ({"valid_min": np.int16(0)}, [np.nan, 0, 20, 21]),
        ({"valid_max": np.int16(20), "scale_factor": 0.5}, [-0.5, 0, 10, np.nan]),
        (
            {"valid_range": np.float32([100, 110]), "scale_factor": 0.5, "add_offset": 100.0},
            [np.nan, 100, 110, np.nan],
        ),
        ({"valid_min": np.float32(-10), "scale_factor": -0.5}, [0.5, 0, -10, np.nan]),
        ({"valid_range": np.int16([0, -6]), "_Unsigned": "true"}, [np.nan, 0, 20, 21]),
        ({"valid_range": "0 to 20"}, [-1, 0, 20, 21]),
    ],
)
def test_values_outside_the_valid_range_are_missing(tmp_path, attributes, expected):
    values = np.int16([[-1, 0, 20, 21], [5, 5, 5, 5]])
    data = dimpipe.read(netcdf_of(tmp_path / "x.nc", values, **attributes))
    assert_array_equal(data.allowing_missing().to_numpy()[0], expected)


def test_a_valid_range_in_other_units_is_ignored_but_a_large_mask_is_not(tmp_path):
    kelvin, celsius = np.array([185.0, 331.0]), 30 * CUBE.reshape(14, 30)
    data = dimpipe.read(netcdf_of(tmp_path / "x.nc", celsius, valid_range=kelvin))
    assert_array_equal(data.to_numpy(), celsius)
    assert "valid range is ignored" in data.notices[0]
    masked = np.where(np.arange(30) < 3, celsius + 273, -1)
    data = dimpipe.read(netcdf_of(tmp_path / "y.nc", masked, valid_range=kelvin))
    assert_array_equal(data.to_numpy(), masked[:, :3])


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_gzip_is_inflated_once_for_several_passes(tmp_path, monkeypatch, small_blocks, dtype):
    monkeypatch.setattr(hdf5_array, "SMALLEST_INFLATED_CHUNK", 0)
    monkeypatch.setattr("dimpipe.engine.persist.LEAST_CACHED_BYTES", 0)
    x = (200 * np.random.default_rng(0).random((300, 7))).astype(dtype)
    save_hdf5(tmp_path / "x.h5", x, chunks=(40, 2), compression=1, shuffle=True)
    data = dimpipe.read(tmp_path / "x.h5")
    on_a_worker = pickle.loads(pickle.dumps(data))
    assert_array_equal(data.to_numpy(), x)
    assert_array_equal(on_a_worker.to_numpy(), x)
    (tmp_path / "x.h5").unlink()
    assert_array_equal(data.to_numpy(), x)


def test_images_are_turned_as_their_metadata_says(tmp_path):
    pixels, exif = (255 * CUBE[0]).astype(np.uint8), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    for name in ("1.png", "2.tif"):
        Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / name, exif=exif)
    data = dimpipe.read(tmp_path)
    assert_array_equal(data.to_numpy(), [pixels.ravel()] * 2)
    assert data.ids.tolist() == ["1.png", "2.tif"] and data.target is None


@pytest.mark.parametrize("x", [CUBE, np.zeros((300, 7))])
def test_a_compressed_npz_is_unpacked_in_parts_and_checked(tmp_path, monkeypatch, x):
    monkeypatch.setattr("dimpipe.io.arrays.numpy.UNPACKED_AT_ONCE", 50)
    np.savez_compressed(path := tmp_path / "x.npz", x)
    assert_array_equal(dimpipe.read(path).to_numpy(), x.reshape(len(x), -1))
    np.savez_compressed(path, np.random.default_rng(0).integers(0, 256, (200, 100), np.uint8))
    whole = path.read_bytes()
    path.write_bytes(whole[:-999] + bytes([whole[-999] ^ 1]) + whole[-998:])
    with pytest.raises(DimpipeError, match="not a whole NPZ"):
        dimpipe.read(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_arrays_beside_a_matrix_can_be_sent_to_workers(tmp_path, save):
    x = CUBE[:, 0]
    save(tmp_path / "x.npz", x=x, kind=LABELS, size=np.asfortranarray(x[:, :1]))
    data = pickle.loads(pickle.dumps(dimpipe.read(tmp_path / "x.npz")))
    assert_array_equal(data.to_numpy(), x)
    assert_array_equal(data.obs["kind"], LABELS)
    assert_array_equal(data.obs["size"], x[:, 0])
