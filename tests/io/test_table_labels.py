"""Names, classes and dates of tables, as people write them."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.csv import reader


@pytest.fixture
def read(tmp_path):
    def read(table, name="t.csv", **options):
        if isinstance(table, str):
            (tmp_path / name).write_text(table, "utf-8")
        else:
            frame = pd.DataFrame(table)
            frame.insert(0, "x", np.random.default_rng(0).random(len(frame)))
            write = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}
            write[name.split(".")[1]](tmp_path / name, index=False)
        return dimpipe.read(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("separator", ";\t|")
def test_a_point_beside_whole_numbers_may_group_thousands(read, separator):
    table = "a,b\n1.382,7\n527,2\n4.120,3\n".replace(",", separator)
    with pytest.raises(DimpipeError, match=r'line 2: "1\.382" may have a decimal mark'):
        read(table)
    assert read(table, decimal=",").to_numpy()[:, 0].tolist() == [1382, 527, 4120]
    assert read(table.replace("4.120", "0.120")).to_numpy()[0, 0] == 1.382


def test_none_is_a_class_among_words_and_a_gap_among_numbers(read, monkeypatch):
    monkeypatch.setattr(reader, "LARGEST_PIECE", 100)
    classes = ["None"] * 30 + ["Apnea", "Insomnia"] * 5
    assert read({"y": classes}, target="y").target.tolist() == classes
    levels = read({"y": classes}, categorical="auto").columns[1:]
    assert levels.tolist() == ["y=Apnea", "y=Insomnia", "y=None"]
    listed = read({"y": classes}, target="y", missing_values="None", drop_incomplete_rows=True)
    assert listed.shape[0] == 10
    for values in (["1.5", "None", "2.5"], ["True", "None", "False"]):
        assert read({"y": values}, target="y", drop_incomplete_rows=True).shape[0] == 2
    assert read({"y": ["1.5", "None"]}, keep="y").obs["y"].gaps().tolist() == [False, True]


CODES = ["007", "250.00", "12", "1.1", "1.10"] * 20 + ["V45", "007", "250.00"]


@pytest.mark.parametrize("most_held", [50, 2**20])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_late_word_leaves_earlier_codes_as_they_were_written(read, monkeypatch, name, most_held):
    monkeypatch.setattr(reader, "LARGEST_PIECE", 100)
    monkeypatch.setattr("dimpipe.io.parquet.reader.BAND", 10)
    monkeypatch.setattr("dimpipe.io.parquet.labels._FIRST_CELLS", 10)
    monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", most_held)
    assert read({"code": CODES}, name, groups="code").groups[:].tolist() == CODES


def test_a_file_whose_codes_are_all_numbers_shares_its_groups_with_others(read, tmp_path):
    read({"code": CODES[:3]}, "1.csv", groups="code")
    read({"code": CODES[-3:]}, "2.csv", groups="code")
    groups = dimpipe.read(tmp_path / "*.csv", groups="code").groups
    assert groups.tolist() == CODES[:3] + CODES[-3:]


@pytest.mark.parametrize(
    "slip", ["très bon", "Très  bon", "Très bon.", unicodedata.normalize("NFD", "Très bon")]
)
@pytest.mark.parametrize("use", [{"target": "y"}, {"groups": "y"}, {"categorical": "auto"}])
def test_a_rare_spelling_of_a_class_is_refused_unless_accepted(read, slip, use):
    table = {"y": ["Très bon", "poor"] * 20 + [slip]}
    with pytest.raises(DimpipeError, match=f'"{slip}" .1 row. and "Très bon" .*accept_rare_sp'):
        read(table, **use)
    assert "two classes" in read(table, accept_rare_spellings=True, **use).notices[-1]


def test_a_spelling_that_occurs_once_is_rare_in_a_small_table_too(read):
    with pytest.raises(DimpipeError, match="differ only in spelling"):
        read({"y": ["good", "poor"] * 6 + ["Good"]}, target="y")


def test_common_classes_may_differ_in_case_alone(read):
    genotypes = ["AA", "Aa", "aa", "Aa"] * 10
    assert read({"y": genotypes}, "t.parquet", target="y").target.tolist() == genotypes


def test_repeated_gene_symbols_do_not_cost_the_other_names(read):
    genes = [f"G{at}" for at in range(30)] + ["G1", "G2"]
    table = "gene,s1,s2\n" + "".join(f"{one},{at % 7},{at % 5}\n" for at, one in enumerate(genes))
    assert read(table).ids.tolist() == genes
    assert read(table, transpose=True).columns.tolist() == genes
    assert read("gene,s1\nA,1\nA,2\nB,3\n", transpose=True).columns.tolist() == ["A", "A", "B"]


def test_a_genes_position_and_length_do_not_become_samples(read):
    table = "Geneid,Chr,Start,End,Length,s1,s2\nA,1,100,900,801,5,6\nB,2,30,70,41,7,9\n"
    data = read(table, transpose=True)
    assert data.ids.tolist() == ["s1", "s2"] and '"Start", "End", "Length"' in data.notices[0]
    assert read(table, transpose=True, columns=["Length", "s1"]).ids.tolist() == ["Length", "s1"]
    assert read(table).shape == (2, 6)


def test_a_header_in_another_case_serves_the_job_and_its_model(command, read):
    table = "name,age,bmi,kind,y\n" + "".join(
        f"n{at},{at * 7 % 11},{at * 3 % 5},{'ab'[at % 2]},{at % 3}\n" for at in range(9)
    )
    options = {"target": "y", "exclude": "bmi", "categorical": ["kind"], "keep": "name"}
    expected = read(table, **options)
    header, rows = table.split("\n", 1)
    data = read(f"{header.upper()}\n{rows}", "upper.csv", **options)
    assert_array_equal(data.to_numpy(), expected.to_numpy())
    assert_array_equal(data.target, expected.target)
    dimpipe.run({"input": {"path": "t.csv", **options}, "steps": ["pca"], "output": "out"})
    assert command("apply", "out", "upper.csv", "new").status == 0
    assert_allclose(dimpipe.read("new").to_numpy(), dimpipe.read("out").to_numpy())
    assert read("Y,y\n1,2\n3,4\n", target="y").columns.tolist() == ["Y"]


DAYS = pd.date_range("2024-01-01", periods=12, freq="5D")
TIMES = DAYS + pd.to_timedelta(np.arange(12) * 2, "h")


@pytest.mark.parametrize(
    ("dates", "written"),
    [
        *((DAYS, DAYS.strftime(form)) for form in ["%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d"]),
        *((DAYS, DAYS.strftime(form)) for form in ["%d %b %Y", "%B %d, %Y"]),
        (DAYS[:3], DAYS[:3].strftime("%d.%m.%Y")),
        (DAYS, [f"{day.month}/{day.day}/{day.year}" for day in DAYS]),
        (TIMES, TIMES.strftime("%m/%d/%Y %I:%M %p")),
        (DAYS, (DAYS - pd.Timestamp("1899-12-30")).days),
        (TIMES, (TIMES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)),
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_dates_are_read_as_people_save_them(read, dates, written, name):
    data = read({"date": [*written, None]}, name, keep="date", categorical="auto")
    assert data.columns.tolist() == ["x"]
    assert_array_equal(data.obs["date"].values[:], [*dates.to_numpy(), np.datetime64("NaT", "s")])


@pytest.mark.parametrize(
    "written",
    [["01/02/2024", "03/02/2024"], ["31/01/2024", "01/31/2024"], ["30.02.2024"], ["1/31/24"]],
)
def test_dates_in_doubt_stay_text_and_are_no_categories(read, written):
    data = read({"when": written * 2}, categorical="auto")
    assert data.columns.tolist() == ["x"] and data.obs["when"].texts().tolist() == written * 2


def test_day_numbers_under_another_name_are_features_but_remarked_on(read):
    data = read({"visit": range(45000, 45100, 5)})
    assert data.shape[1] == 2 and '"visit" may be dates' in data.notices[0]
