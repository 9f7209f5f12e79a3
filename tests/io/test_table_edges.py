"""What lies above and below a table's samples: headers, units, axes, totals and footers."""

import re
from ast import literal_eval

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.csv import reader
from dimpipe.io.tables.summaries import Tally, find_suspects
from dimpipe.storage.source import MemorySource

COUNTS = np.random.default_rng(0).poisson(20, (50, 4))
HEAD = "sample,a,b,c,d\n"


def line(name, values):
    return ",".join([name, *map(str, values)]) + "\n"


BODY = "".join(line(f"s{at}", row) for at, row in enumerate(COUNTS))
TOTAL, MEAN = line("All", COUNTS.sum(axis=0)), line("Typical", COUNTS.mean(axis=0).round(1))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode())
        return dimpipe.read(tmp_path / "t.csv", **options)

    return read


def suspects(values):
    tally = Tally(values.shape[1])
    for part in np.array_split(values.astype(float), 3):
        tally.add(part)
    return find_suspects(tally, MemorySource(values, "t"), like_rows=True)


LEFT_OUT = {
    "total": (HEAD + BODY + TOTAL, "line 52 is the sum"),
    "total first": (HEAD + TOTAL + BODY, "line 2 is the sum"),
    "total at both ends": (HEAD + TOTAL + BODY + TOTAL, "line 53 is the sum"),
    "total and mean": (HEAD + BODY + TOTAL + MEAN, "2 rows left out"),
    "mean and total": (HEAD + BODY + "\n" + MEAN + TOTAL, "2 rows left out"),
    "total with gaps": (HEAD + BODY + line("", ["", *COUNTS.sum(axis=0)[1:]]), "is the sum"),
    "total and a note": (HEAD + BODY + TOTAL + "Source: a survey\n", "is the sum"),
    "end marker": (HEAD + BODY + "!table_end", '"!table_end"'),
    "padded notes": (HEAD + BODY + ",,,,\nSource: a survey,,,,\nPage 1,,,,\n", '"Source: a'),
    "second table": (HEAD + BODY + "\nAnnual\n" + HEAD + BODY, '"Annual"'),
    "narrower table": (HEAD + BODY + ",,,,\nkind,x,y,,\nk,1,2,,\n", '"kind x y"'),
    "units": (HEAD + ",cm,kg,kg,s\n" + BODY, "line 2 is left out as a row of units"),
    "units in brackets": (HEAD + "[-],[cm],[kg],[kg],[s]\n" + BODY, "units"),
}


@pytest.mark.parametrize("form", LEFT_OUT)
def test_what_is_no_sample_is_left_out_and_reported(read, form):
    content, notice = LEFT_OUT[form]
    data = read(content)
    assert_array_equal(data.to_numpy(), COUNTS)
    assert data.ids.tolist() == [f"s{at}" for at in range(50)]
    assert data.columns.tolist() == list("abcd")
    assert sum(notice in one for one in data.notices) == 1


def test_a_margin_leaves_no_trace_in_the_ids_or_the_target(read):
    frame = pd.DataFrame(COUNTS / 7).add_prefix("x").assign(id=range(50), y=[0, 1] * 25)
    table = frame.pivot_table(index=["id", "y"], aggfunc="sum", margins=True)
    data = read(table.to_csv(float_format="%.2f"), target="y")
    assert_allclose(data.to_numpy(), COUNTS / 7, atol=0.005)
    assert data.ids.tolist() == list(range(50)) and data.target.tolist() == [0, 1] * 25


def test_a_word_in_a_column_of_numbers_is_allowed_only_in_a_total(read):
    years = HEAD.replace("sample", "year") + re.sub("(?m)^s", "19", BODY)
    assert read(years + TOTAL).shape == (50, 5)
    with pytest.raises(DimpipeError, match='line 52, column "year": "All" is not a number'):
        read(years + "All,19,22,20,21\n")


AMBIGUOUS = {
    "mean": (HEAD + BODY + MEAN, "line 52 is the mean"),
    "mean first": (HEAD + MEAN + BODY, "line 2 is the mean"),
    "total and deviation": (HEAD + BODY + TOTAL + "SD,4,4,5,4\n", "line 52 is the sum"),
    "total and a rate": (HEAD + BODY + TOTAL.rsplit(",", 1)[0] + ",20\n", "in most columns"),
    "mean and a note": (HEAD + BODY + MEAN + "\nSource: a survey\n", "line 52 is the mean"),
    "total of more rows": (HEAD + BODY + "All,1500,1400,1600,1450\n", "line 52 lies far"),
    "axis": (HEAD + "nm,1100,1300,1700,2500\n" + BODY, "line 2 lies far"),
    "two axes": (HEAD + "nm,1100,1300,1700,2500\nk,9091,7692,5882,4000\n" + BODY, "lies far"),
    "gene numbers": ("sample,7157,1956,672,3845\n" + BODY, "line 1 lies far"),
    "numbers above names": (",1,2,,3\n" + HEAD + BODY, '"a" is not a number'),
    "wordy note": (HEAD + BODY + "Made in May, by hand\nPage 1\n", "has 2 cells"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_the_first_option_that_a_refusal_names_gives_the_samples(read, form):
    content, complaint = AMBIGUOUS[form]
    with pytest.raises(DimpipeError, match=complaint) as refusal:
        read(content)
    option, value = re.search(r"(header|skip_\w+)=(True|\d+|\[.*?\])", str(refusal.value)).groups()
    assert_array_equal(read(content, **{option: literal_eval(value)}).to_numpy(), COUNTS)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (HEAD + BODY + MEAN, {"skip_footer": 0}),
        (HEAD + BODY + TOTAL, {"skip_footer": 0}),
        (HEAD + TOTAL + BODY, {"skip_rows": 0}),
        (HEAD + MEAN + BODY, {"header": True}),
        ("sample,7157,1956,672,3845\n" + BODY, {"header": False}),
    ],
)
def test_an_option_keeps_a_suspect_row(read, content, options):
    data = read(content, **options)
    assert data.shape == (51, 4) and any("is read as data" in one for one in data.notices)


def test_a_second_axis_is_not_settled_by_naming_the_first_as_the_header(read):
    content = "nm,1100,1300,1700,2500\nk,9091,7692,5882,4000\n" + BODY
    with pytest.raises(DimpipeError, match=r"line 2 lies far.*skip_rows=\[2\]"):
        read(content, header=True)
    assert_array_equal(read(content, header=True, skip_rows=[2]).to_numpy(), COUNTS)


def test_a_sample_named_sum_is_a_sample(read):
    assert read(HEAD + BODY + "Sum,19,22,20,21\n").ids[-1] == "Sum"


@pytest.mark.parametrize(
    "tail",
    ["s5", "\nEurope\n" + BODY, "\n" + HEAD + BODY, "s50;1;2;3;4\n", "\ns50,low,3,4,5\n" + BODY],
    ids=["cut short", "section", "header again", "other separator", "word"],
)
def test_more_data_is_never_taken_for_a_footer(read, tail):
    with pytest.raises(DimpipeError, match=r"line 5[23]"):
        read(HEAD + BODY + tail)


@pytest.mark.parametrize("size", [64, 150, 333])
def test_footers_do_not_depend_on_pieces(read, monkeypatch, size):
    monkeypatch.setattr(reader, "LARGEST_PIECE", size)
    second = "\nAnnual\n" + HEAD + BODY
    assert_array_equal(read(HEAD + BODY + second, skip_footer=52).to_numpy(), COUNTS)
    assert_array_equal(read(HEAD + TOTAL + BODY + "!end\n").to_numpy(), COUNTS)


def test_skipping_what_is_not_there_is_refused(read):
    with pytest.raises(DimpipeError, match=r'only 51 lines\. Lower "skip_footer"'):
        read(HEAD + BODY, skip_footer=60)
    with pytest.raises(DimpipeError, match="lists line 9, but the data starts at line 2"):
        read(HEAD + BODY, skip_rows=[9])


def test_a_first_row_whose_text_never_recurs_is_a_header(read):
    rows = "".join(line(str(row[0]), [*row[1:], "xy"[at % 2]]) for at, row in enumerate(COUNTS))
    assert read("21,18,25,19,group\n" + rows).columns.tolist() == ["21", "18", "25", "19"]
    assert read("21,18,25,19,x\n" + rows).shape == (51, 4)


def test_tabs_that_align_are_one_separator_but_a_gap_stays_a_gap(read):
    table = (HEAD + BODY).replace(",", "\t")
    assert_array_equal(read(re.sub("(s.7)\t", "\\1\t\t", table)).to_numpy(), COUNTS)
    gap = read(re.sub("(s.7)\t[0-9]+", "\\1\t", table), drop_incomplete_rows=True)
    assert gap.shape == (46, 4)


def ordinary_tables(random, height, width):
    shape = height, width
    sizes = np.sort(random.pareto(1, height) + 1)[::-1, None]
    series = random.normal(size=shape).cumsum(axis=0).round(2)
    shock = series.copy()
    shock[-1] -= 8 * np.ptp(series, axis=0)
    design = random.choice([-1, 1], (height // 2, width))
    return {
        "sorted": (100 * sizes * random.uniform(0.8, 1.2, shape)).round(),
        "sorted, smallest first": (sizes**2 * random.uniform(0.8, 1.2, shape)).round(2)[::-1],
        "doubling": 2.0 ** np.arange(height)[:, None] * np.arange(1, width + 1),
        "series": series,
        "shock": shock,
        "binary": random.random(shape) < 0.3,
        "sparse": random.poisson(0.1, shape) * random.integers(1, 50, shape),
        "shares": random.dirichlet(np.ones(width), height).round(3),
        "ratings": random.integers(1, 6, shape),
        "centred design": np.vstack([design, -design, np.zeros(width)]),
    }


@pytest.mark.parametrize("height", [5, 8, 40, 300])
@pytest.mark.parametrize("width", [2, 5, 30])
def test_ordinary_tables_have_no_suspects(height, width):
    for seed in range(3):
        tables = ordinary_tables(np.random.default_rng(seed), height, width)
        assert [name for name, values in tables.items() if suspects(values)] == []


@pytest.mark.parametrize("height", [5, 40, 3000])
@pytest.mark.parametrize("width", [3, 700])
@pytest.mark.parametrize("decimals", [0, 2, 15])
def test_a_total_is_found_through_rounding_and_gaps(height, width, decimals):
    values = np.random.default_rng(0).lognormal(3, 1, (height, width))
    values[2, 1] = np.nan
    [found] = suspects(np.vstack([values, np.nansum(values, axis=0)]).round(decimals))
    assert found.certain and found.row == height


def test_a_last_shock_is_data_if_an_earlier_one_was_as_large():
    values = np.random.default_rng(0).normal(size=(1000, 5))
    values[-1] = 500
    assert suspects(values)
    values[500] = 400
    assert not suspects(values)


def test_each_of_several_files_loses_its_own_summaries(tmp_path):
    bodies = [BODY + TOTAL, BODY, TOTAL + BODY, ",cm,kg,kg,s\n" + BODY, BODY + "!end\n"]
    for at, body in enumerate(bodies):
        (tmp_path / f"{at}.csv").write_text(f"Plate {10**at}\n{HEAD}{body}")
    (tmp_path / "5.csv").write_text(HEAD.upper() + BODY)
    assert_array_equal(dimpipe.read(tmp_path).to_numpy(), np.tile(COUNTS, (6, 1)))
