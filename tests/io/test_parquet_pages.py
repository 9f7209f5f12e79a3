"""Lists of floats that are decoded from their pages are those that were written."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe.arrays.core import Workspace
from dimpipe.engine.memory import NUMBA_BYTES
from dimpipe.errors import DataError
from dimpipe.io.parquet import pages
from dimpipe.io.parquet.runs import expand
from dimpipe.io.parquet.source import ParquetSource
from dimpipe.storage.source import Tile

X = np.random.default_rng(0).normal(size=(300, 13))
X[40:60], X[100, :4] = 0, [np.nan, np.inf, -6e-8, 65504]


@pytest.fixture(autouse=True)
def paged(monkeypatch):
    monkeypatch.setattr("dimpipe.io.parquet.lists._FEWEST_PAGED_CELLS", 0)


def written(path, column, **options):
    options = {"data_page_size": 300, "write_batch_size": 50} | options
    pq.write_table(pa.table({"id": range(len(column)), "v": column}), path, **options)
    return path


def rows_of(path, start=0, stop=None):
    source = dimpipe.read(path).source
    rows = slice(start, stop or source.shape[0])
    return source.read(Tile(rows, slice(0, source.shape[1])), Workspace())


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["float16", "float32", "float64"]),
    kind=st.sampled_from([pa.list_, pa.large_list, lambda item: pa.list_(item, 13)]),
    nullable=st.booleans(),
    rows=st.lists(st.integers(0, 300), min_size=2, max_size=2, unique=True).map(sorted),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from(["none", "snappy", "zstd", "gzip", "brotli"]),
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "use_dictionary": st.booleans(),
            "dictionary_pagesize_limit": st.sampled_from([1000, 10**6]),
            "row_group_size": st.sampled_from([20, 130, 300]),
            "write_page_checksum": st.booleans(),
        }
    ),
)
def test_any_rows_of_any_layout(tmp_path, monkeypatch, dtype, kind, nullable, rows, options):
    monkeypatch.setattr(ParquetSource, "_fill", None)  # Arrow's way
    x = X.astype(dtype)
    item = pa.field("element", pa.from_numpy_dtype(x.dtype), nullable)
    path = written(tmp_path / "x.parquet", pa.array(list(x), kind(item)), **options)
    assert_array_equal(rows_of(path, *rows), x[slice(*rows)])


@pytest.mark.parametrize("null", [None, [1.0] * 12 + [None]])
def test_nulls_are_gaps(tmp_path, null):
    rows, expected = X.tolist(), X.copy()
    rows[170], expected[170] = null, np.array(null, float)
    assert_array_equal(rows_of(written(tmp_path / "x.parquet", rows, row_group_size=130)), expected)


@pytest.mark.parametrize(
    "options", [{"compression": "lz4"}, {"use_byte_stream_split": True, "use_dictionary": False}]
)
def test_other_encodings_are_read_too(tmp_path, options):
    assert_array_equal(rows_of(written(tmp_path / "x.parquet", X.tolist(), **options)), X)


def test_unequal_lists_with_the_right_total_are_refused(tmp_path):
    rows = X.tolist()
    rows[201].append(rows[200].pop())
    with pytest.raises(DataError, match=r"row 200.*has 12 values"):
        rows_of(written(tmp_path / "x.parquet", rows))


@pytest.mark.parametrize("checksum", [True, False])
def test_a_damaged_byte_is_refused_or_read_as_arrow_reads_it(tmp_path, monkeypatch, checksum):
    def outcome():
        try:
            return rows_of(path).tobytes()
        except DataError:
            return None

    options = {"write_page_checksum": checksum, "compression": "none"}
    path = written(tmp_path / "x.parquet", list(X.astype("float16")), **options)
    good, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(1)
    expected = outcome()
    for at in range(chunk.data_page_offset + 1500, chunk.data_page_offset + 1900, 5):
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x44]) + good[at + 1 :])
        found = outcome()
        with monkeypatch.context() as patch:
            patch.setattr("dimpipe.io.parquet.lists._FEWEST_PAGED_CELLS", 10**9)
            assert found in (outcome(), expected)


def test_the_budget_counts_numba_unless_it_is_too_small_for_it(tmp_path):
    path = written(tmp_path / "x.parquet", X.tolist())
    with dimpipe.settings(memory="400MB"):
        small = dimpipe.read(path).held_bytes
    with dimpipe.settings(memory="1GB"):
        assert dimpipe.read(path).held_bytes == small + NUMBA_BYTES


def test_a_wrong_count_in_one_page_is_refused(tmp_path):
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 39}
    path = written(tmp_path / "x.parquet", X.tolist(), data_page_version="1.0", **options)
    # The start of a data page's own header, with 39 values and then with 26.
    right, wrong = b"\x2c\x15\x4e", b"\x2c\x15\x34"
    good = path.read_bytes()
    at = good.index(right, len(good) // 2)
    path.write_bytes(good[:at] + wrong + good[at + 3 :])
    with pytest.raises(DataError, match="row group 0 does not have the rows"):
        rows_of(path, 280)


def test_a_repeated_code_with_too_many_bits_is_refused():
    five_times_code_nine = np.array([10, 9, *[0] * 8], np.uint8)
    with pytest.raises(ValueError, match="damaged"):
        expand(five_times_code_nine, 3, np.arange(8.0), 0, np.empty(5))


@pytest.mark.parametrize("fault", ["short", "checksum", "offset"])
def test_a_chunk_that_is_not_as_stated_is_left_to_arrow(tmp_path, monkeypatch, fault):
    path = written(tmp_path / "x.parquet", X.tolist(), compression="brotli", use_dictionary=False)
    [chunk], parse = dimpipe.read(path).source.list_chunks, pages._page
    if fault == "offset":
        chunk = replace(chunk, span=(-4, chunk.span[1]))
    else:
        change = {2: 1000} if fault == "short" else {4: [1]}
        monkeypatch.setattr(pages, "_page", lambda header, start: parse(header | change, start))
    pages._pages.cache_clear()
    assert not chunk.fill(0, np.empty(X.shape), Workspace())
