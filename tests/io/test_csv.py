import bz2
import gzip
import lzma
import re
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io import request
from dimpipe.io.csv import reader as text

TABLE = (
    "sample_id,town,height,income,score\n"
    "S1,Zürich,1.72,25300.5,-3\n"
    "S2,Paris,1.65,1200.25,4\n"
    "S3,Lyon,1.8,980,5\n"
    "S4,Paris,1.55,43000,-7\n"
)
VALUES = np.array([[1.72, 25300.5, -3], [1.65, 1200.25, 4], [1.8, 980, 5], [1.55, 43000, -7]])
EUROPEAN = TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return dimpipe.read(tmp_path / name, **options)

    return read


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "SHORT_FILE", 0)
    monkeypatch.setattr(text, "SMALLEST_PIECE", 64)
    monkeypatch.setattr(text, "LARGEST_PIECE", 2000)
    monkeypatch.setattr(request, "MOST_UNSPILLED_BYTES", 100)


SAME = {
    "tabs": TABLE.replace(",", "\t"),
    "bars": TABLE.replace(",", "|"),
    "spaces": TABLE.replace(",", "   "),
    "space after commas": TABLE.replace(",", ", "),
    "decimal commas": EUROPEAN,
    "decimal commas and spaces": EUROPEAN.replace(";", " "),
    "quoted decimal commas": re.sub("([^;\n]+)", r'"\1"', EUROPEAN).replace(";", ","),
    "byte-order mark": "\ufeff" + TABLE,
    "crlf": TABLE.replace("\n", "\r\n"),
    "cr": TABLE.replace("\n", "\r"),
    "no last newline": TABLE.rstrip(),
    "blank rows": "\n" + TABLE.replace("S3", "\n  \n,,,,\nS3") + ",,,,\n\n",
    "title": "Survey, spring 2024\n\n" + TABLE,
    "padded title": "Survey,,,,\n,,,,\n" + TABLE,
    "comments": "# made in 2024\n# by hand\n" + TABLE,
    "trailing separators": TABLE.replace("\n", ",\n"),
    "newline in a cell": TABLE.replace("Lyon", '"Ly\non, 3"'),
    "minus signs": TABLE.replace("-", "\N{MINUS SIGN}"),
    "spaces between thousands": EUROPEAN.replace("25300", "25 300"),
    "tabs, a title and spaces": "Survey of spring, made 2024\n"
    + TABLE.replace(",", "\t").replace("Paris", "Le Mans").replace("Lyon", "La Baule"),
    "tabs and numbered names": re.sub("(ich|Paris|Lyon)", r"\1 1", TABLE.replace(",", "\t")),
    "aligned, with a byte-order mark": "\ufeff"
    + TABLE.replace(",", " \t ").replace("\n", " \r\n  "),
    "totals": TABLE + "Total,,6.72,70480.75,-1\n",
    "totals and means": TABLE + "Total,,6.72,70480.75,-1\nMean,,1.68,17620.19,-0.25\n",
}


@pytest.mark.parametrize("form", SAME)
def test_a_table_saved_another_way_reads_the_same(read, form):
    data = read(SAME[form])
    assert_array_equal(data.to_numpy(), VALUES)
    assert data.columns.tolist() == ["height", "income", "score"]
    assert data.ids.tolist() == ["S1", "S2", "S3", "S4"]
    assert any('1 column left out as text or dates: "town"' in one for one in data.notices)


@pytest.mark.parametrize(
    ("content", "complaint", "options"),
    [
        (TABLE.encode("cp1252"), 'line 2: .*"encoding"', {"encoding": "cp1252"}),
        (TABLE.encode("utf-16"), '"encoding"', {"encoding": "utf-16"}),
        (TABLE.replace("25300", '"25,300').replace(".5,", '.5",'), '"decimal"', {"decimal": "."}),
        (EUROPEAN.replace("43000", "43.000"), 'line 5, .*"decimal"', {"decimal": ","}),
        ("a,b,c,d,e\n" + TABLE, 'line 2, column "c": "height" is not', {"skip_rows": 1}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(read, content, complaint, options):
    with pytest.raises(DimpipeError, match=complaint):
        read(content)
    data = read(content, target="town", **options)
    assert_array_equal(data.to_numpy(), VALUES)
    assert data.target[0] == "Zürich"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a;b\n1,234;5\n2,345;6\n", 'line 2: "1,234" may have a decimal mark'),
        ("0,1\n3,3\n1,1\n", "header=True"),
        ("1.5,?,3\n4,5,6\n7,8,9\n", "header=True"),
        (TABLE.replace("1.8,", "tall,"), 'line 4, column "height": "tall" is not a number'),
        ("a,b\n1,5%\n2,7%\n", 'line 2, column "b": "5%"'),
        ("a,b\n1,?\n2,?\n3,4\n", 'line 2, column "b": .*"missing_values"'),
        (TABLE[:-10], "line 5: the row has 3 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "line 3: a quote is not closed"),
        ("a,b\n", "is empty"),
        ("a,b\nx,y\n", "no column of numbers"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(read, content, complaint):
    with pytest.raises(DimpipeError, match=complaint):
        read(content)


@pytest.mark.parametrize(
    ("content", "columns", "ids"),
    [
        (",a,b\n7,1.5,2\n8,3,4\n", ["a", "b"], [7, 8]),
        ('"a" "b"\n"New York" 1.5 2\n"Ohio" 3 4\n', ["a", "b"], ["New York", "Ohio"]),
        ("a,patient_id,b\n1.5,007,2\n3,010,4\n", ["a", "b"], ["007", "010"]),
        ("a,patient_id,b\n1.5,7,2\n3,7,4\n", ["a", "b"], None),
        ("acid,lipid\n1.5,2\n3,4\n", ["acid", "lipid"], None),
        ("country,1990,1991\nChad,1.5,2\nPeru,3,4\n", ["1990", "1991"], ["Chad", "Peru"]),
        (",0,1\n0,1.5,2\n1,3,4\n", ["0", "1"], [0, 1]),
        ("# a b\n1.5 2\n3 4\n", ["a", "b"], None),
        ("1.5,2,x\n3,4,y\n", ["0", "1"], None),
        ("1,5;2\n3;4\n", ["0", "1"], None),
    ],
)
def test_headers_and_row_names_are_told_from_features(read, content, columns, ids):
    data = read(content)
    assert_array_equal(data.to_numpy(), [[1.5, 2], [3, 4]])
    assert data.columns.tolist() == columns
    assert (data.ids if ids is None else data.ids.tolist()) == ids


@pytest.mark.parametrize("gap", ["", "NA", "NaN", " NA ", "-99", "-99.0", "refused"])
def test_a_gap_is_named_with_both_remedies_and_either_works(read, gap):
    content, codes = TABLE.replace("980", gap), {"missing_values": [-99, "refused"]}
    with pytest.raises(DimpipeError, match=r'line 4, column "income".*impute.*drop_incomplete'):
        read(content, **codes).to_numpy()
    complete = read(content, drop_incomplete_rows=True, **codes)
    assert_array_equal(complete.to_numpy(), VALUES[[0, 1, 3]])
    assert complete.ids.tolist() == ["S1", "S2", "S4"]
    assert (
        dimpipe.Impute("median").fit_transform(read(content, **codes)).to_numpy()[2, 1] == 25300.5
    )
    assert read(content, exclude="income", drop_incomplete_rows=True, **codes).shape == (4, 2)


def test_a_missing_target_is_not_a_class(read):
    with pytest.raises(DimpipeError, match='line 4: "target" has no value'):
        dimpipe.FilterSelector().fit(read(TABLE.replace("Lyon", ""), target="town"))
    data = read(TABLE.replace("Lyon", "NA"), target="town", drop_incomplete_rows=True)
    assert data.target.tolist() == ["Zürich", "Paris", "Paris"]


def test_columns_are_chosen_by_name_pattern_range_and_position(read):
    def chosen(**options):
        return read(TABLE, **options).columns.tolist()

    assert chosen(columns=["score", "h*"]) == ["score", "height"]
    assert chosen(columns={"from": "town", "to": "income"}) == ["height", "income"]
    assert chosen(exclude="*e") == ["height"]
    assert chosen(target=-1, groups="town") == ["height", "income"]
    with pytest.raises(DimpipeError, match='Did you mean "height"'):
        chosen(columns="heigth")
    with pytest.raises(DimpipeError, match='column "town": "Zürich" is not a number'):
        chosen(columns=["town", "score"])


def test_a_transposed_table_has_its_header_for_ids(read):
    data = read("gene,s1,s2\ng1,1,2\ng2,3,4\nclass,0,1\n", transpose=True, target="class")
    assert_array_equal(data.to_numpy(), [[1, 3], [2, 4]])
    assert (data.ids.tolist(), data.columns.tolist()) == (["s1", "s2"], ["g1", "g2"])
    assert data.target.tolist() == [0, 1]


def test_what_lies_past_the_first_rows_is_not_lost(read, small_pieces):
    rows = [f"{at}.5,,,,{at % 2 == 0},{at % 3}" for at in range(3000)]
    rows[2500] = "2500.5,7,a remark,,True,X"
    content = "a,late,remark,never,flag,label\n" + "\n\n".join(rows)
    data = read(content, target="label")
    assert data.columns.tolist() == ["a", "late", "flag"]
    assert data.allowing_missing().to_numpy()[2500].tolist() == [2500.5, 7, 1]
    assert set(data.target) == {"0", "1", "2", "X"}
    assert '"remark"' in data.notices[0] and '"never"' in data.notices[1]
    with pytest.raises(DimpipeError, match='line 5,002, column "label": "X" is not a number'):
        read(content)


@given(
    seed=st.integers(0, 99),
    separator=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n"]),
    packed=st.booleans(),
)
def test_pieces_do_not_change_what_pandas_wrote(read, small_pieces, seed, separator, end, packed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.standard_normal((300, 3)), columns=["a", "b", "c"])
    frame["note"] = random.choice(["one\ntwo", 'a "b", c;\td', "é"], 300)
    decimal = "," if separator == ";" else "."
    content = frame.to_csv(sep=separator, lineterminator=end, decimal=decimal).encode()
    arguments = (gzip.compress(content), "t.csv.gz") if packed else (content,)
    data = read(*arguments, target="note")
    assert_array_equal(data.to_numpy(), frame[["a", "b", "c"]])
    assert data.target.tolist() == frame.note.tolist() and data.ids.tolist() == list(range(300))


def test_text_is_parsed_once_to_scratch_and_a_plan_parses_only_its_start(
    tmp_path, small_pieces, monkeypatch
):
    x = np.random.default_rng(0).random((2000, 4))
    np.savetxt(tmp_path / "x.csv", x, delimiter=",")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(request, "QUICK_BYTES", 5000)
    with dimpipe.settings(scratch=scratch):
        plan = dimpipe.plan(
            {"input": tmp_path / "x.csv", "steps": ["pca"], "output": scratch / "o"}
        )
        assert plan.data.shape == pytest.approx((2000, 4), rel=0.1) and "estimated" in str(plan)
        assert not any(scratch.iterdir())
        data = dimpipe.read(tmp_path / "x.csv")
    (tmp_path / "x.csv").unlink()
    assert_array_equal(data.to_numpy(), x)
    assert any(scratch.iterdir())


def test_a_workbook_reads_as_its_table(tmp_path, read):
    read(TABLE)
    frame, path = pd.read_csv(tmp_path / "t.csv"), tmp_path / "t.xlsx"
    frame["day"] = pd.date_range("2024-01-01", periods=4)
    with pd.ExcelWriter(path) as workbook:
        frame.to_excel(workbook, sheet_name="clean", index=False, startrow=2, startcol=1)
        dirty = frame.assign(score=[1, 2, "many", 4])
        dirty.to_excel(workbook, sheet_name="dirty", index=False, startrow=2)
    with pytest.raises(DimpipeError, match=r"several sheets: clean \(5, 6\), dirty"):
        dimpipe.read(path)
    data = dimpipe.read(path, array="clean")
    assert_array_equal(data.to_numpy(), VALUES)
    assert data.ids[0] == "S1" and '"town", "day"' in data.notices[0]
    with pytest.raises(DimpipeError, match=r't\.xlsx, row 6, column "score": "many"'):
        dimpipe.read(path, array="dirty")


def workbook_of(path, rows, formats=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for column, style in formats:
        for cell in workbook.active[column][1:]:
            cell.number_format = style
    workbook.save(path)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "style", ["yyyy-mm-dd", "mm-dd-yy", "d-mmm", "yyyy", "h:mm", "[h]:mm:ss", "[$-409]mmmm d, yyyy"]
)
def test_cells_formatted_as_dates_are_no_feature(tmp_path, style):
    rows = [["a", "when"], [1.5, 45000], [2, 45001.25], [3, 0.5]]
    data = dimpipe.read(workbook_of(tmp_path / "t.xlsx", rows, [("B", style)]))
    assert data.columns.tolist() == ["a"] and '"when"' in data.notices[0]


def test_a_decimal_comma_does_not_regroup_a_workbooks_true_numbers(tmp_path):
    path = workbook_of(tmp_path / "t.xlsx", [["a", "b"], [1.234, "2,5"], [5.678, "1.000,5"]])
    assert_array_equal(dimpipe.read(path, decimal=",").to_numpy(), [[1.234, 2.5], [5.678, 1000.5]])


def test_a_failed_formula_is_not_taken_for_a_gap(tmp_path):
    path = workbook_of(tmp_path / "t.xlsx", [["a", "b"], [1, 2], [3, "#DIV/0!"], [5, "#N/A"]])
    with pytest.raises(DimpipeError, match='row 3, column "b": "#DIV/0!" is not a number'):
        dimpipe.read(path)
    data = dimpipe.read(path, missing_values="#DIV/0!", drop_incomplete_rows=True)
    assert data.shape == (1, 2)


@pytest.mark.parametrize("names", ["0,2,8,24", "1045,1003,1077,1010", "1,2,3,4"])
def test_a_header_of_codes_is_not_taken_for_data(read, names):
    content = f"gene,{names}\ng1,1.5,0.2,3.1,1\ng2,2.5,0.1,7.5,2\n"
    with pytest.raises(DimpipeError, match=r"line 1: .*header=True"):
        read(content)
    assert read(content, header=True).columns.tolist() == names.split(",")


@pytest.mark.parametrize(
    "content",
    [
        ",,a,b\n0,0,1.5,2\n0,1,3,4\n",
        "Unnamed: 0.1,Unnamed: 0,a,b\n0,0,1.5,2\n1,1,3,4\n",
        "index,a,b\n0,1.5,2\n1,3,4\n",
        "patient_id,a,b\n1001.0,1.5,2\n1002.0,3,4\n",
        "visit_date,a,b\n20240131,1.5,2\n20240131,3,4\n",
    ],
)
def test_indexes_and_dates_written_as_numbers_are_no_features(read, content):
    assert read(content).columns.tolist() == ["a", "b"]


@pytest.mark.parametrize("cell", ["?", "$4.50"])
def test_a_word_does_not_turn_a_numeric_target_into_classes(read, tmp_path, cell):
    content = f"a,y\n1,0.5\n2,1.5\n3,{cell}\n4,2.5\n"
    complaint = f'line 4, column "y": "{re.escape(cell)}" is not a number'
    with pytest.raises(DimpipeError, match=complaint):
        read(content, target="y")
    labels = {"path": tmp_path / "t.csv", "column": "y", "id": "a"}
    with pytest.raises(DimpipeError, match=complaint):
        read("a,b\n1,2\n2,3\n3,4\n4,5\n", "x.csv", target=labels)
    assert read("a,b\n1,2\n2,3\n3,4\n4,5\n", "x.csv", groups=labels).groups[2] == cell
    data = read(content, target="y", missing_values=cell, drop_incomplete_rows=True)
    assert data.target.tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize("content", ["Lee, Ann;1,5\nWu, Li;2,5\n", "Lee, Ann\t1,5\nWu, Li\t2,5\n"])
def test_commas_in_names_and_numbers_are_no_separators(read, content):
    assert read(content).to_numpy().tolist() == [[1.5], [2.5]]


@pytest.mark.parametrize("blank_rows", [0, 300])
def test_totals_are_left_out_wherever_the_pieces_end(read, monkeypatch, blank_rows):
    rows = "".join(f"s{at:02},{at:02}.5\n" for at in range(40))
    content = f"name,a\n{rows}Total,800.0\nMean,20.0\n" + ",\n" * blank_rows
    for size in range(100, 140):
        monkeypatch.setattr(text, "LARGEST_PIECE", size)
        assert read(content).to_numpy().ravel().tolist() == [at + 0.5 for at in range(40)]


@pytest.mark.parametrize("note", ["plain", "a, b", "one\ntwo"])
@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, -2)])
def test_a_wide_table_reads_as_pandas_wrote_it(read, monkeypatch, note, chosen):
    monkeypatch.setattr(text, "LARGEST_PIECE", 30_000)
    x = np.random.default_rng(0).random((12, 600))
    x[3, 0] = x[4, -1] = x[5, 77] = np.nan
    frame = pd.DataFrame(x, [f"r{at}" for at in range(12)]).add_prefix("g")
    names = frame.columns[chosen].tolist()
    frame.insert(0, "note", ["plain"] * 11 + [note])
    content = frame.assign(y=np.arange(12) % 3).to_csv()
    data = read(content, columns=names, target="y", groups="note")
    assert_array_equal(data.allowing_missing().to_numpy(), x[:, chosen])
    assert data.ids.tolist() == frame.index.tolist() and data.groups[-1] == note
    assert data.target.tolist() == [0, 1, 2] * 4
    with pytest.raises(DimpipeError, match='line 11, column "g301": "x" is not a number'):
        read(content.replace(repr(float(x[9, 301])), "x"), columns=names)


@pytest.mark.parametrize(
    ("name", "is_date"),
    [
        ("date", True),
        ("visitDate", True),
        ("DOB", True),
        ("updates", False),
        ("sales_to_date", False),
    ],
)
def test_a_spreadsheets_day_numbers_are_dates_under_a_dates_name(read, tmp_path, name, is_date):
    rows = [["a", name], [1.5, 45000], [2, 45001.25], [3, 20040]]
    frame = pd.DataFrame(rows[1:], columns=rows[0])
    frame.to_parquet(tmp_path / "t.parquet")
    for path in (workbook_of(tmp_path / "t.xlsx", rows), tmp_path / "t.parquet"):
        assert dimpipe.read(path).columns.tolist() == ["a", name][: 2 - is_date]
        assert dimpipe.read(path, columns=["a", name]).shape == (3, 2)


def test_ids_turn_to_text_when_a_late_one_is_no_integer(read, small_pieces):
    ids = [*map(str, range(1500)), "007"]
    data = read("id,a\n" + "".join(f"{one},1.5\n" for one in ids))
    assert data.ids.tolist() == ids


def test_tables_are_read_without_importing_pandas(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    frame = pd.read_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet", partition_cols=["score"])
    frame.assign(v=list(VALUES)).to_parquet(tmp_path / "v.parquet")
    script = (
        "import sys, dimpipe\n"
        "for name in sys.argv[1:]: dimpipe.read(name, target='town', groups='score').to_numpy()\n"
        "sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_compressed_text_is_whole_or_refused(read, module):
    name = "t.csv." + {gzip: "gz", bz2: "bz2", lzma: "xz"}[module]
    packed = module.compress(TABLE[:50].encode()) + module.compress(TABLE[50:].encode())
    assert_array_equal(read(packed, name).to_numpy(), VALUES)
    for damaged in (packed[:-9], packed[:30] + bytes(9) + packed[39:], TABLE):
        with pytest.raises(DimpipeError, match="is not a whole"):
            read(damaged, name)


def test_stacked_tables_that_begin_alike_may_still_differ(tmp_path):
    whole = "".join(f"{at};{at}\n" for at in range(40))
    for part, last in enumerate(["1.5;2", "1,5;2", "1.5;2", "1.5;2"]):
        (tmp_path / f"{part}.csv").write_text(f"a;b\n{whole}{last}\n")
    (tmp_path / "4.csv").write_text(f"b,a\n{whole.replace(';', ',')}2,1.5\n")
    expected = [[at, at] for at in range(40)] + [[1.5, 2]]
    assert dimpipe.read(tmp_path).to_numpy().tolist() == expected * 5
