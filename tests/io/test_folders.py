"""Which files of a folder or a pattern are read, and what is said of the others."""

import gzip
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import dimpipe
from dimpipe import DimpipeError

X = np.random.default_rng(0).random((12, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
IMAGE = Image.fromarray((255 * X).astype("u1"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])


def new(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def uploaded(pattern):
    MemoryFileSystem().put("d", "/lab/d", recursive=True)
    return f"memory://lab/{pattern}"


@pytest.mark.parametrize("name", ["000001_0", "b.parquet.gzip", "b.parquet.gz", "part-1.c000"])
def test_a_parquet_part_is_known_by_its_contents(name):
    FRAME[:6].to_parquet(new("d/0.parquet"))
    FRAME[6:].to_parquet(f"d/{name}", compression="gzip")
    assert_array_equal(dimpipe.read("d").to_numpy(), pd.read_parquet(["d/0.parquet", f"d/{name}"]))
    assert_array_equal(dimpipe.read(f"d/{name}").to_numpy(), X[6:])


def test_hadoops_parts_of_text_need_no_extension():
    FRAME[:6].to_csv(new("d/part-00000"), index=False)
    FRAME[6:].to_csv("d/part-00001.gz", index=False)
    assert_allclose(dimpipe.read("d").to_numpy(), X)


@pytest.mark.parametrize("pattern", ["d", "d/**/*.parquet", "d/*", "d/**"])
@pytest.mark.parametrize("place", [str, uploaded])
def test_sparks_unfinished_files_are_never_read(pattern, place):
    for name in ("d/1.parquet", "d/_temporary/0/2.parquet", "d/.staging/3.parquet", "d/_SUCCESS"):
        FRAME.to_parquet(new(name))
    data = dimpipe.read(place(pattern))
    assert_array_equal(data.to_numpy(), X)
    assert not data.notices
    assert_array_equal(dimpipe.read(place("d/_temporary/*/*.parquet")).to_numpy(), X)


def test_a_pattern_on_an_object_store_keeps_labels_and_keys():
    for year in (9, 10):
        FRAME.to_parquet(new(f"d/year={year}/0.parquet"))
        IMAGE.save(f"d/year={year}/0.png")
    assert (
        dimpipe.read(uploaded("d/*/*.parquet"), target="year").target.tolist()
        == [9] * 12 + [10] * 12
    )
    assert dimpipe.read("memory://lab/d/*/*.png").target.tolist() == ["year=9", "year=10"]


def test_every_image_is_read_and_every_other_file_is_reported():
    names = ["d/a/0.png", "d/a/1.jfif", "d/a/2"]
    for name, kind in zip(names, ["PNG", "JPEG", "PNG"], strict=True):
        IMAGE.save(new(name), kind)
    for name in ("d/_other/0.png", "d/a/0.png.bak"):
        IMAGE.save(new(name), "PNG")
    for name in ("d/a/0.json", "d/README.md", "d/.DS_Store"):
        Path(name).write_text("{}")
    Path("d/y.csv").write_text("id,y\na/2,5\na/1.jfif,6\na/0.png,7\n")
    data = dimpipe.read("d", target={"path": "d/y.csv"})
    assert_array_equal(data.to_numpy(), [np.ravel(Image.open(name)) for name in names])
    assert data.target.tolist() == [7, 6, 5]
    assert data.notices == ('d: left out, as not data: "_other", "a/0.json", "a/0.png.bak".',)


def test_the_stores_in_a_folder_are_stacked():
    for at in (0, 1):
        zarr.create_array(f"d/{at}.zarr", data=X[6 * at :][:6])
    assert_array_equal(dimpipe.read("d").to_numpy(), X)


def test_a_link_that_loops_does_not_repeat_the_rows():
    np.save(new("d/a/x.npy"), X)
    for name in ("d/a/up", "d/a/again"):
        Path(name).symlink_to("..")
    result = dimpipe.run({"input": "d", "steps": ["svd"], "output": "out"})
    assert dimpipe.read(result).shape[0] == len(X)


def test_a_pattern_may_match_an_emptied_partition():
    FRAME.to_parquet(new("d/year=9/0.parquet"))
    Path("d/year=10").mkdir()
    assert_array_equal(dimpipe.read("d/*").to_numpy(), X)


def zstd(path):
    path.write_bytes(pa.compress(FRAME.to_csv().encode(), "zstd", asbytes=True))


@pytest.mark.parametrize(
    ("first", "name", "write", "cause"),
    [
        ("0.csv", "1.csv.zst", zstd, "zstd.*Unpack"),
        ("0.csv", "000001_0", FRAME.to_orc, "an ORC file"),
        ("0.csv", "part-1.json", FRAME.to_json, "no known format"),
        ("0.png", "1.jp2", IMAGE.save, "JPEG 2000"),
        ("0.png", "1.scan", lambda path: IMAGE.save(path, "TIFF"), r"Rename it to end in \.tif"),
    ],
)
def test_a_data_file_that_cannot_be_read_is_never_passed_over(first, name, write, cause):
    (FRAME.to_csv if first == "0.csv" else IMAGE.save)(new(f"d/{first}"))
    write(Path("d", name))
    with pytest.raises(DimpipeError, match=f"{name}.*{cause}"):
        dimpipe.read("d")


CONTENTS = {
    "Feather": lambda path: FRAME.to_feather(path),
    "pickle": lambda path: path.write_bytes(pickle.dumps(X)),
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
    "web page": lambda path: path.write_text("<!DOCTYPE html>\n<html>Sign in</html>\n"),
    "gzip": lambda path: path.write_bytes(gzip.compress(X.tobytes())),
    "HDF4": lambda path: path.write_bytes(b"\x0e\x03\x13\x01" + bytes(999)),
}


@pytest.mark.parametrize("content", CONTENTS)
@pytest.mark.parametrize(
    "suffix", ["parquet", "hdf", "nc", "npy", "npz", "mat", "mtx", "png", "xlsx", "csv", "unknown"]
)
def test_a_healthy_file_of_another_kind_is_told_what_it_is(content, suffix):
    CONTENTS[content](path := Path(f"x.{suffix}"))
    with pytest.raises(DimpipeError, match=content) as raised:
        dimpipe.read(path)
    assert "opy it again" not in str(raised.value)


def test_an_unknown_format_is_told_the_known_ones():
    FRAME.to_json("x.json")
    with pytest.raises(DimpipeError, match=r"\.tsv .*\.parquet .*\.h5ad .*\.tif .*\.zarr\.zip"):
        dimpipe.read("x.json")


def test_the_folders_of_text_parts_give_annotations():
    years, sites = np.repeat([2020, 2021], 6), np.tile(np.repeat(["a/b", "c"], 3), 2)
    table = pa.Table.from_pandas(FRAME.assign(year=years, site=sites))
    keys = {"partitioning": ["year", "site"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, "t", format="csv", **keys)
    data = dimpipe.read("t", target="site", groups="year")
    assert_allclose(data.to_numpy(), X)
    assert_array_equal(data.target, sites)
    assert_array_equal(data.groups, years)
    assert_allclose(dimpipe.read("t", where={"year": {"from": 2021}}).to_numpy(), X[6:])
    assert dimpipe.read("t", categorical=["site"]).columns[-2:].tolist() == ["site=a/b", "site=c"]
    assert_array_equal(dimpipe.read("t/year=2020/site=c", target="year").target, [2020] * 3)


def test_a_table_with_the_same_header_and_no_extension_is_not_passed_over():
    FRAME.to_csv(new("t/east.csv"))
    FRAME.to_csv("t/west")
    with pytest.raises(DimpipeError, match=r"west has the header of east\.csv"):
        dimpipe.read("t")


@pytest.mark.parametrize("name", ["t.xls", "t.parquet", "t.mat", "t.h5", "t.nc", "t.npy"])
def test_text_under_another_name_is_not_called_damaged(name):
    FRAME.to_csv(name, sep="\t")
    with pytest.raises(DimpipeError, match="is plain text, whatever its name says"):
        dimpipe.read(name)
    FRAME.to_html(name)
    with pytest.raises(DimpipeError, match="is a web page"):
        dimpipe.read(name)
