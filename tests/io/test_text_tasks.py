"""Text that is parsed as tasks over byte ranges reads as it does from start to end."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io import request
from dimpipe.io.csv import reader, several, stretch
from dimpipe.job.cluster import start
from tests.bands import set_band

ROWS = 1500  # more than the lines by which a table is judged
X = np.random.default_rng(0).normal(size=(ROWS, 3)).round(3)


@pytest.fixture(autouse=True)
def small_spans(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reader, "SHORT_FILE", 0)
    monkeypatch.setattr(several, "SHORT_FILE", 0)
    monkeypatch.setattr(reader, "LARGEST_PIECE", 3000)
    monkeypatch.setattr(request, "MOST_UNSPILLED_BYTES", 100)
    with dimpipe.settings(threads=2):
        yield


def rows(**columns):
    body = zip(*X.T.tolist(), *columns.values(), strict=True)
    return [["a", "b", "c", *columns], *map(list, body)]


def write(table, name="t.csv", ending="\n"):
    csv.writer(text := io.StringIO(), lineterminator=ending).writerows(table)
    content = text.getvalue().encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


@pytest.fixture
def parsed(monkeypatch):
    """The spans that this process parses."""
    spans, parse = [], stretch._parse

    def spy(work, span, above):
        spans.extend([] if work.request.planning else [span])
        return parse(work, span, above)

    monkeypatch.setattr(stretch, "_parse", spy)
    return spans


@settings(max_examples=15)
@given(
    st.lists(st.text('x,"\n1', max_size=12), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
)
def test_quoted_line_ends_may_lie_across_spans(endings, ending):
    notes = [f"n{at}{endings[at % len(endings)]}." for at in range(ROWS)]
    data = dimpipe.read(write(rows(note=notes), ending=ending), id="note")
    assert_array_equal(data.to_numpy(), X)
    assert list(data.ids) == notes


def test_a_quoted_cell_of_lines_like_rows_is_one_cell(parsed):
    notes = [f"n{at}" + "\n1,2,3,x" * 100 * (at % 50 == 49) for at in range(ROWS)]
    data = dimpipe.read(write(rows(note=notes)), id="note")
    assert_array_equal(data.to_numpy(), X)
    assert list(data.ids) == notes
    assert len({start for start, _ in parsed}) < len(parsed), "some spans had to be joined"


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_first_fault_is_given_with_its_line(ending):
    table = rows(note=["two\nlines" if at == 7 else "one" for at in range(ROWS)])
    table[1200][1], table[1400][0] = "oops", "later"
    table.insert(600, [])
    with pytest.raises(DimpipeError, match=r'^t\.csv, line 1,203, column "b": "oops"'):
        dimpipe.read(write(table, ending=ending))


def test_a_gap_is_placed_by_its_line():
    table = rows()
    table[1300][2] = ""
    with pytest.raises(DimpipeError, match='line 1,301, column "c"'):
        dimpipe.PCA(1).fit(dimpipe.read(write(table)))


def test_a_column_that_begins_empty_takes_its_kind_from_its_first_cells():
    def late(first, second):
        return write(rows(late=[""] * 1100 + [first] * 200 + [second] * 200))

    assert list(dimpipe.read(late("word", "1")).columns) == ["a", "b", "c"]
    with pytest.raises(DimpipeError, match='line 1,302, column "late": "word" is not a number'):
        dimpipe.read(late("1", "word"))


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "2.5"], [1, 2.5]),
        (["1", "cat"], ["1", "cat"]),
        (["None", "cat"], ["None", "cat"]),
        (["1", "None"], [1, np.nan]),
    ],
)
def test_a_label_has_one_type_in_all_spans(cells, labels):
    counts = [1200, ROWS - 1200]
    ids = [*map(str, range(ROWS - 1)), "007"]
    data = dimpipe.read(write(rows(id=ids, y=np.repeat(cells, counts))), target="y")
    assert_array_equal(data.target[:], np.repeat(labels, counts))
    assert list(data.ids) == ids


def test_a_word_among_long_measurements_is_found_by_bands(monkeypatch):
    monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 100)
    set_band(monkeypatch, 16)
    table = rows(y=(np.arange(ROWS) + 0.5).tolist())
    table[1300][3] = table[1400][3] = "lost"
    with pytest.raises(DimpipeError, match='line 1,301, column "y": "lost"'):
        dimpipe.read(write(table), target="y")


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_totals_are_left_out_without_parsing_again(name, parsed):
    table = [*rows(y=["u", "v"] * (ROWS // 2)), [*X.sum(axis=0).round(3), "Total"]]
    data = dimpipe.read(write(table, name), target="y")
    assert_array_equal(data.to_numpy(), X)
    assert list(data.target) == ["u", "v"] * (ROWS // 2)
    assert "line 1,502 is the sum" in data.notices[-1]
    assert len(set(parsed)) == len(parsed)


def test_a_footer_may_have_spans_of_blank_rows_below_it():
    table = [*rows(), [], ["Source: a survey"], *[["", "", ""]] * 5000]
    assert_array_equal(dimpipe.read(write(table)).to_numpy(), X)


def test_workers_parse_text_and_decode_images(cluster, parsed):
    table = rows(y=["u", "v"] * (ROWS // 2), town=["p", "q", "r"] * (ROWS // 3))
    for number in range(3):
        write(table, f"part{number}.csv.gz")
    pixels = np.random.default_rng(0).integers(256, size=(210, 2, 2), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"{number}.png")
    with cluster.as_current():
        one = dimpipe.read(write(table), target="y", keep=["town"])
        many = dimpipe.read("part*.gz", target="y", keep=["town"])
        images = dimpipe.read("*.png")
    assert not parsed
    for data, copies in ((one, 1), (many, 3)):
        assert not data.source.resident_bytes
        assert_array_equal(data.to_numpy(), np.tile(X, (copies, 1)))
        assert list(data.target) == ["u", "v"] * (copies * ROWS // 2)
        assert list(data.obs["town"].texts()) == ["p", "q", "r"] * (copies * ROWS // 3)
    assert_array_equal(images.to_numpy(), pixels.reshape(210, 4))


def test_text_at_a_url_is_read_once_and_a_plan_reads_its_start(monkeypatch):
    content, asked = Path(write(rows() + rows()[1:] * 80)).read_bytes(), []
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().pipe("/t.csv", content)
    cat_file = MemoryFileSystem.cat_file

    def spy(*arguments, **options):
        asked.append(len(found := cat_file(*arguments, **options)))
        return found

    monkeypatch.setattr(MemoryFileSystem, "cat_file", spy)
    monkeypatch.setattr(reader, "LARGEST_PIECE", 50_000)
    monkeypatch.setattr(request, "QUICK_BYTES", 100_000)
    dimpipe.plan({"input": "memory://t.csv", "steps": ["covariance"], "output": "out"})
    assert sum(asked) < len(content) / 4
    asked.clear()
    assert_array_equal(dimpipe.read("memory://t.csv").to_numpy(), np.tile(X, (81, 1)))
    assert sum(asked) < 1.2 * len(content)


def test_scratch_goes_with_the_dataset(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with dimpipe.settings(scratch=scratch):
        data = dimpipe.read(write(rows()))
    assert any(scratch.iterdir())
    del data
    assert not any(scratch.iterdir())


def test_a_resumed_run_parses_only_what_was_damaged(monkeypatch, parsed):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    job = {"input": write(rows()), "steps": ["covariance"], "output": "out"}
    with monkeypatch.context() as cut_off, pytest.raises(KeyboardInterrupt):
        cut_off.setattr("dimpipe.job.run.plan_job", interrupt)
        dimpipe.run(job)
    assert len(parsed) > 2
    parsed.clear()
    kept = [path for path in Path("out").rglob("kept-parsed/*") if not path.suffix]
    longest = max(kept, key=lambda path: path.stat().st_size)
    longest.write_bytes(bytes(longest.stat().st_size))
    dimpipe.run(job)
    assert len(parsed) == 1
    assert_allclose(dimpipe.load("out")[0].covariance_, np.cov(X, rowvar=False))


def test_a_faulty_job_on_text_starts_no_worker(monkeypatch):
    monkeypatch.setattr(start, "_start_scheduler", lambda *_: pytest.fail("it was started"))
    job = {"input": write(rows()), "steps": [{"pca": {"n_components": 9}}], "output": "out"}
    with pytest.raises(DimpipeError, match="n_components"):
        dimpipe.run(job | {"cluster": {"local": {"workers": 2}}})
