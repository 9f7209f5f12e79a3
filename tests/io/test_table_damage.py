"""A table that is cut or altered anywhere gives a result or a named error."""

import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dimpipe

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"s{at}" for at in range(12)],
        "date": pd.date_range("2024-01-25", periods=12),
        "town": RANDOM.choice(["Zürich", "Le Mans, Sarthe"], 12),
        "a": RANDOM.normal(size=12).round(2),
        "b": RANDOM.integers(0, 5000, 12),
        "y": ["good", "poor"] * 6,
    }
)
TEXTS = [
    FRAME.to_csv(index=False).encode(),
    FRAME.to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n").encode(),
    b"Title\n\n" + FRAME.to_csv(sep="\t", index=False).encode() + b"\nSource: none\n",
    FRAME[["a", "b"]].to_csv(sep=" ", index=False, header=False).encode(),
]
OPTIONS = st.sampled_from(
    [
        {},
        {"target": "y"},
        {"target": -1, "header": False},
        {"transpose": True},
        {"skip_rows": [2], "skip_footer": 1},
        {"keep": ["date"], "categorical": "auto"},
    ]
)
MARKS = [b"", b'"', b"\n", b"\n\n", b"\r", b",", b";", b"\t", b" ", b"\0", b"\xff", b"-", b"e999"]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 999),
        st.sampled_from([0, 1, 7, 60, 10**6]),
        st.sampled_from(MARKS) | st.sampled_from([b"9", b"9" * 20, b"<", b"x"]) | st.binary(),
    ),
    min_size=1,
    max_size=3,
)


def altered(content, edits):
    """Each edit replaces so many bytes, at a place given in thousandths of the length."""
    for place, length, new in edits:
        start = place * len(content) // 1000
        content = content[:start] + new + content[start + length :]
    return content


def assert_read_or_refused(path, options):
    try:
        data = dimpipe.read(path, **options)
        assert data.allowing_missing().to_numpy().shape == data.shape
        assert all(len(one) == data.shape[0] for one in data.obs.values())
    except dimpipe.DimpipeError as error:
        assert path.name in str(error)


@pytest.fixture(scope="module")
def workbook():
    FRAME.to_excel(content := io.BytesIO(), index=False)
    with zipfile.ZipFile(content) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member, zipfile.ZIP_DEFLATED)
    return content.getvalue()


@settings(max_examples=150)
@given(st.sampled_from(TEXTS), EDITS, OPTIONS)
def test_damaged_text_is_read_or_refused(tmp_path, text, edits, options):
    (path := tmp_path / "t.csv").write_bytes(altered(text, edits))
    assert_read_or_refused(path, options)


@settings(max_examples=80)
@given(st.sampled_from(["", "xl/worksheets/sheet1.xml", "xl/workbook.xml"]), EDITS, OPTIONS)
def test_a_damaged_workbook_is_read_or_refused(tmp_path, workbook, part, edits, options):
    if part:
        content = zipped(workbook | {part: altered(workbook[part], edits)})
    else:
        content = altered(zipped(workbook), edits)
    (path := tmp_path / "t.xlsx").write_bytes(content)
    assert_read_or_refused(path, options)


def test_a_stray_cell_in_the_far_corner_is_refused_before_it_fills_memory(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(dimpipe.DimpipeError, match="Clear any stray cell"):
        dimpipe.read(tmp_path / "t.xlsx")
