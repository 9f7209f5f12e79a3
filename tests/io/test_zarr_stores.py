"""Zarr in a zip file, on a web server on loopback, and with absurd metadata."""

import json
import pickle
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal
from zarr.storage import ZipStore

import dimpipe
from dimpipe import DimpipeError

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Duplicate name")

X = np.random.default_rng(0).random((40, 6))
LAYOUTS = [{"zarr_format": 2}, {}, {"shards": (20, 6)}]
LABELLED = xarray.Dataset({"x": (("sample", "band"), X)}, {"sample": np.arange(40) + 100})


def write(store, **layout):
    zarr.create_array(store, data=X, chunks=(10, 3), **layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x.zarr.zip", "x.zip"])
def test_a_zipped_store_is_read_in_place_by_any_process(tmp_path, layout, name):
    with ZipStore(tmp_path / name, mode="w") as store:
        write(store, **layout)
    assert_array_equal(pickle.loads(pickle.dumps(dimpipe.read(tmp_path / name))).to_numpy(), X)


def test_a_zipped_folder_keeps_its_labels(tmp_path):
    LABELLED.to_zarr(tmp_path / "x.zarr", consolidated=False)
    data = dimpipe.read(shutil.make_archive(tmp_path / "x.zarr", "zip", tmp_path, "x.zarr"))
    assert_array_equal(data.to_numpy(), X)
    assert_array_equal(data.ids, LABELLED["sample"])


def test_a_damaged_member_of_a_zip_is_named(tmp_path):
    with ZipStore(path := tmp_path / "x.zarr.zip", mode="w") as store:
        write(store, compressors=None)
    path.write_bytes(path.read_bytes().replace(X[10, 0].tobytes(), bytes(8)))
    with pytest.raises(DimpipeError, match="c/1/0 is damaged"):
        dimpipe.read(path).to_numpy()


class Site(SimpleHTTPRequestHandler):
    """Python's own server, which sends whole files whatever range is asked for."""

    absent = 404
    lists = False

    def list_directory(self, path):
        return super().list_directory(path) if self.lists else self.send_error(404)

    def send_error(self, code, *details):
        super().send_error(self.absent)

    def log_message(self, *details):
        pass


@pytest.fixture
def site(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=tmp_path)) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_array_needs_no_listing_and_a_lost_chunk_is_still_found(tmp_path, site, layout):
    write(tmp_path / "x", **layout)
    assert_array_equal(dimpipe.read(f"{site}/x").to_numpy(), X)
    (tmp_path / "x" / ("1.0" if "zarr_format" in layout else "c/1/0")).unlink()
    with pytest.raises(DimpipeError, match="interrupted copy"):
        dimpipe.read(f"{site}/x")


@pytest.mark.parametrize("absent", [403, 404])
def test_a_group_needs_consolidated_metadata_or_a_listing(tmp_path, site, monkeypatch, absent):
    monkeypatch.setattr(Site, "absent", absent)
    LABELLED.to_zarr(tmp_path / "x.zarr")
    result = dimpipe.run({"input": f"{site}/x.zarr", "steps": ["svd"], "output": f"{tmp_path}/o"})
    assert_array_equal(dimpipe.read(result).ids, LABELLED["sample"])
    LABELLED.to_zarr(tmp_path / "y.zarr", consolidated=False)
    with pytest.raises(DimpipeError, match="does not list its arrays"):
        dimpipe.read(f"{site}/y.zarr")
    monkeypatch.setattr(Site, "lists", True)
    assert_array_equal(dimpipe.read(f"{site}/y.zarr").to_numpy(), X)


def test_a_withheld_chunk_is_never_the_fill_value(tmp_path, site, monkeypatch):
    monkeypatch.setattr(Site, "absent", 403)
    write(tmp_path / "x.zarr", fill_value=np.nan)
    (tmp_path / "x.zarr/c/1/0").unlink()
    with pytest.raises(PermissionError, match="403"):
        dimpipe.read(f"{site}/x.zarr")


def test_a_changed_file_on_a_server_is_not_taken_for_done(tmp_path, site):
    job = {"input": f"{site}/x.npy", "steps": ["svd"], "output": f"{tmp_path}/out"}
    np.save(tmp_path / "x.npy", X)
    dimpipe.run(job)
    np.save(tmp_path / "x.npy", X[:30])
    with pytest.raises(DimpipeError, match="overwrite"):
        dimpipe.run(job)


def described(shape, chunk):
    grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
    return {"shape": shape, "chunk_grid": grid}


@pytest.mark.parametrize("inside", ["", "/x"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (described([10**15, 6], [1, 6]), "1,000,000,000,000,000 chunks"),
        (described([40, 6], [10**14, 6]), "one chunk has"),
        (described([10**12, 10**12], [10**9, 10**9]), "one chunk has"),
        (described([40, 10**12], [1, 10**7]), "more than can be read"),
        (described([10**15, 6], [10**8, 6]), "more than can be read"),
        (described([40, 6], [0, 6]), "no size|cannot be read|damaged"),  # by Zarr's version
        (described([1] * 99, [1] * 99), "99 axes"),
        (described([-4, 6], [2, 6]), "cannot be read"),
        ({"attributes": "DEEP"}, "nested absurdly deep"),
        ({"attributes": [1]}, "cannot be read"),
        ({"codecs": [{"name": "bytes"}, {"name": "rare"}]}, "codec that is not installed"),
    ],
)
def test_absurd_metadata_is_refused_at_once(command, change, cause, inside):
    zarr.create_group("x.zarr")
    zarr.create_array(f"x.zarr{inside}", data=X, fill_value=np.nan, overwrite=True)
    file = Path(f"x.zarr{inside}/zarr.json")
    text = json.dumps(json.loads(file.read_text()) | change)
    file.write_text(text.replace('"DEEP"', '{"a":' * 200_000 + "1" + "}" * 200_000))
    with pytest.raises(DimpipeError, match=cause):
        dimpipe.read("x.zarr")
    assert command("inspect", "x.zarr").status == 2


def test_groups_that_loop_are_refused(tmp_path):
    zarr.create_group(tmp_path)
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    with pytest.raises(DimpipeError, match="link that loops"):
        dimpipe.read(tmp_path)
