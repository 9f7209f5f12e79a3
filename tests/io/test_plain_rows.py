"""The compiled loop for plain rows reads what Python and Arrow read, or leaves it to Arrow."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.csv import reader
from dimpipe.io.csv.cells import MISSING
from dimpipe.io.csv.plain import parse_plain

RANDOM = np.random.default_rng(0)
VALUES = (RANDOM.normal(size=3000) * 10.0 ** RANDOM.integers(-40, 12, 3000)).tolist()


def numbers(*cells):
    found = parse_plain("\n".join(cells).encode(), len(cells), ",", MISSING, np.array([0]), [])
    return found and found[0].ravel()


@pytest.mark.parametrize("form", ["{!r}", "{:.18e}", "{:.6f}", "{:.0f}", "{:.9G}", "{:#.0e}"])
def test_numbers_are_pythons_to_the_bit(form):
    cells = list(map(form.format, VALUES))
    assert numbers(*cells).tobytes() == np.array(list(map(float, cells))).tobytes()


def test_numbers_near_a_tie_round_as_in_python():
    middles = [(Decimal(one) + Decimal(np.nextafter(one, np.inf))) / 2 for one in VALUES]
    cells = [f"{one:.18e}" for one in middles]
    assert numbers(*cells).tolist() == list(map(float, cells))


@pytest.mark.parametrize(
    "cell",
    ["9007199254740993", "1" * 20, "1e400", "1e-99", "1e", "e1", "-", ".", "1.2.3", "1,2", "NAx"],
)
def test_ties_extremes_and_faults_are_left_to_arrow(cell):
    assert numbers("1", cell, "2") is None


def outcome(**options):
    try:
        data = dimpipe.read("t.csv", id="id", **options)
        values = data.allowing_missing().to_numpy()
        return values.tobytes(), list(data.ids), list(data.target), data.notices
    except DimpipeError as error:
        return str(error)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    "row",
    [
        b'"r, x",NA,"a b",,u',
        b"r,-99,,-0,caf\xc3\xa9",
        b'"r""x", 1,"two\nlines",+2,u',
        b"",
        b",,,,",
        b"r,1,n,2",
        b"r,1,n,2,u,3",
        b"r,1,n,oops,u",
        b"r,inf,n,1,u",
        b'"r,1,n,2,u',
        b"r\xff,1,n,2,u",
    ],
)
def test_a_table_reads_as_it_does_by_arrow(row, ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [b"r%d,%r,note,%d,u" % (at, one, at % 7) for at, one in enumerate(VALUES[:1200])]
    Path("t.csv").write_bytes(ending.join([b"id,a,note,b,y", *rows[:1100], row, *rows[1100:]]))
    options = {"target": "y", "missing_values": [-99]}
    expected = outcome(**options)
    monkeypatch.setattr(reader, "_LEAST_COMPILED_BYTES", 0)
    assert outcome(**options) == expected


def test_plain_rows_need_no_arrow(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text('id,a,b\n"p",1.5,NA\nq,-2e3,4\n')
    monkeypatch.setattr(reader, "_LEAST_COMPILED_BYTES", 0)
    monkeypatch.delattr("pyarrow.csv.read_csv")
    data = dimpipe.read(tmp_path / "t.csv")
    assert_array_equal(data.allowing_missing().to_numpy(), [[1.5, np.nan], [-2000, 4]])
    assert list(data.ids) == ["p", "q"]


def test_more_memory_never_leaves_a_job_less(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("a,b\n1.5,2\n3.5,5\n")
    monkeypatch.setattr(reader, "_LEAST_COMPILED_BYTES", 0)
    left = []
    for memory in range(700_000_000, 1_100_000_000, 50_000_000):
        with dimpipe.settings(memory=memory):
            left.append(memory - dimpipe.read(tmp_path / "t.csv").held_bytes)
    assert left == sorted(left)


def test_empty_lines_in_a_wide_table_take_no_memory():
    width, gap = 1000, 10_000
    text = b",".join([b"1"] * width) + b"\n" * gap
    values, _ = parse_plain(text, gap, ",", MISSING, np.arange(width), [])
    assert_array_equal(values, np.ones((1, width)))
    assert values.base.size < 2 * len(text)
