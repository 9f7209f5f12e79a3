import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

import dimpipe
from dimpipe import DimpipeError
from dimpipe.arrays.core import Workspace
from dimpipe.base.inputs import as_dataset
from dimpipe.storage.source import Tile
from dimpipe.storage.zarr.source import ZarrSource
from dimpipe.storage.zarr.writing import create_array, save_array, write_region
from tests.oracles import store

X = np.random.default_rng(0).standard_normal((50, 14)).astype(np.float32)

LAYOUTS = {
    "default": {},
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec()},
    "gzip with a checksum": {"compressors": [GzipCodec(), Crc32cCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": TransposeCodec(order=(1, 0))},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "sharded": {"shards": (16, 10)},
    "sharded, index first": {"shards": {"shape": (16, 10), "index_location": "start"}},
    "sharded and transposed": {"shards": (16, 10), "filters": TransposeCodec(order=(1, 0))},
    "v2": {"zarr_format": 2},
    "v2 raw": {"zarr_format": 2, "compressors": None},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4()},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 column-major": {"zarr_format": 2, "order": "F"},
    "v2 filtered": {"zarr_format": 2, "filters": numcodecs.Shuffle(4)},
    "v2 nested keys": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def spans(size):
    return st.tuples(st.integers(0, size - 1), st.integers(1, size)).map(
        lambda pair: slice(pair[0], min(pair[0] + pair[1], size))
    )


def chunk_file(array, path, position):
    return path / ZarrSource(array, "x").chunks.key(position)


@every_layout
@pytest.mark.parametrize("local", [True, False])
def test_any_tile_reads_as_it_was_written(layout, local, tmp_path):
    source = ZarrSource(store(tmp_path if local else {}, X, (8, 5), **layout), "x")

    @given(spans(50), spans(14))
    def check(rows, columns):
        assert_array_equal(source.read(Tile(rows, columns), Workspace()), X[rows, columns])

    check()


@every_layout
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_chunk_is_named(layout, kept, tmp_path):
    file = chunk_file(store(tmp_path, X, (8, 5), **layout), tmp_path, (2, 0))
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    with pytest.raises(DimpipeError, match=f"chunk {file.relative_to(tmp_path)} is damaged"):
        dimpipe.read(tmp_path).to_numpy()


def test_a_chunk_that_decodes_short_is_named(tmp_path):
    store(tmp_path, X, (8, 5), compressors=ZstdCodec())
    (tmp_path / "c/1/0").write_bytes(numcodecs.Zstd().encode(X[:2].tobytes()))
    with pytest.raises(DimpipeError, match="chunk c/1/0 is damaged"):
        dimpipe.read(tmp_path).to_numpy()


@every_layout
def test_absent_chunks_read_as_the_fill_value_and_are_counted(layout, tmp_path):
    x = X.copy()
    x[8:16, :10] = x[::2, :10] = 7
    store(tmp_path, x, (8, 5), fill_value=7, **layout)
    data = dimpipe.read(tmp_path)
    assert_array_equal(data.to_numpy(), x)
    assert "2 of 21 chunks are absent" in data.notices[0]


@every_layout
def test_a_band_with_no_chunk_is_refused_until_accepted(layout, tmp_path):
    x = X.copy()
    x[40:] = 0
    store(tmp_path, x, (8, 5), **layout)
    with pytest.raises(DimpipeError, match=r"rows 40 to 49.*accept_absent_rows=True"):
        dimpipe.read(tmp_path)
    with pytest.raises(DimpipeError, match="rows 40 to 49"):
        as_dataset(zarr.open_array(tmp_path))
    assert_array_equal(dimpipe.read(tmp_path, accept_absent_rows=True).to_numpy(), x)


def test_our_own_stores_notice_any_flipped_bit(tmp_path):
    save_array(zarr.create_group(tmp_path), "X", X, ("row", "column"))
    file = tmp_path / "X/c/0/0"
    whole = file.read_bytes()
    for place in range(0, len(whole), 97):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(DimpipeError, match="chunk c/0/0 is damaged"):
            dimpipe.read(tmp_path).to_numpy()


def test_our_own_stores_hold_even_empty_chunks_and_miss_none(tmp_path):
    save_array(zarr.create_group(tmp_path), "X", np.zeros((4, 3)), ("row", "column"))
    opened = dimpipe.read(tmp_path)
    assert opened.notices == ()
    shutil.rmtree(tmp_path / "X/c")
    for attempt in (opened.to_numpy, lambda: dimpipe.read(tmp_path, accept_absent_rows=True)):
        with pytest.raises(DimpipeError, match="chunk c/0/0 is missing"):
            attempt()


@pytest.mark.parametrize("dtype", ["f4", "i2", "?"])
def test_chunks_that_we_write_are_those_that_zarr_would(tmp_path, dtype):
    group, x = zarr.create_group(tmp_path), (X > 0 if dtype == "?" else 9 * X).astype(dtype)
    ours, theirs = (create_array(group, name, x.shape, dtype, (8, 5), ("r", "c")) for name in "ab")
    theirs[:] = x
    for rows in (slice(0, 16), slice(16, 50)):
        write_region(ours, (rows, slice(0, 14)), np.asfortranarray(x[rows]))
    files = [
        {file.relative_to(folder): file.read_bytes() for file in folder.glob("*/*")}
        for folder in (tmp_path / "a/c", tmp_path / "b/c")
    ]
    assert len(files[0]) == 21 and files[0] == files[1]


def test_a_shards_index_is_read_once_for_a_tile(tmp_path, monkeypatch):
    source, keys = ZarrSource(store(tmp_path, X, (2, 7), shards=(50, 7)), "x"), []
    index = source.chunks.shard_indexes
    monkeypatch.setattr(
        source.chunks, "shard_indexes", lambda *call: keys.extend(call[0]) or index(*call)
    )
    assert_array_equal(source.read(Tile(slice(0, 50), slice(0, 14)), Workspace()), X)
    assert keys == ["c/0/0", "c/0/1"]
