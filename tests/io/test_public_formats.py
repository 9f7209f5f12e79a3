"""ARFF, LIBSVM, GCT, old and open workbooks, SPSS and Stata, each against its own library."""

import datetime
import gzip
import sys

import arff
import numpy as np
import pandas as pd
import pyreadstat
import pytest
import scipy.io.arff
import scipy.sparse
import xlwt
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import dimpipe
from dimpipe import DimpipeError
from dimpipe.engine.session import using
from dimpipe.io import arff as arff_reader
from dimpipe.io import gct
from dimpipe.io.sparse import libsvm

_random = np.random.default_rng(0)
X = _random.random((40, 6)).round(3) * (_random.random((40, 6)) < 0.5)
Y = np.arange(40) % 3
NAMES = [f"v{at}" for at in range(6)]
CLASSES = np.array(["low", "it's high", "None"], object)
SVD = [{"svd": {"n_components": 2}}]


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    monkeypatch.setattr(arff_reader, "CELLS_AT_ONCE", 1)
    monkeypatch.setattr(libsvm, "PIECE_BYTES", 100)
    monkeypatch.setattr(gct, "PIECE_BYTES", 100)


def values(data):
    return data.allowing_missing().to_numpy()


def write_arff(path, rows, *more):
    attributes = [*((name, "REAL") for name in NAMES), *more, ("class", list(CLASSES))]
    path.write_text(arff.dumps({"relation": "r", "attributes": attributes, "data": rows}))
    return path


def test_dense_arff_has_the_values_and_classes_that_were_written(tmp_path):
    rows = [[*row, f"case {at}", CLASSES[Y[at]]] for at, row in enumerate(X.tolist())]
    rows[3][1] = None
    path = write_arff(tmp_path / "x.arff", rows, ("id", "STRING"))
    expected = np.array(arff.loads(path.read_text())["data"], object)
    data = dimpipe.read(path, target="class")
    assert_array_equal(values(data), expected[:, :6].astype(float))
    assert_array_equal(data.ids, expected[:, 6])
    assert_array_equal(data.target, expected[:, 7])
    assert data.name == str(path)
    assert dimpipe.read(path, categorical=["class"]).shape == (40, 9)


def test_arff_may_have_tabs_dates_and_compression(tmp_path):
    text = (
        "% iris has tabs\n@RELATION\tr\n@ATTRIBUTE\t'a b'\tREAL\n@attribute n integer\n"
        "@attribute day date 'yyyy-MM-dd'\n@attribute c {x, y}\n\n@DATA\n"
        "1.5,2,2024-01-31,x\n% a note\n?,3,2024-02-01,y\n"
    )
    (tmp_path / "x.arff").write_text(text)
    (path := tmp_path / "x.arff.gz").write_bytes(gzip.compress(text.encode()))
    expected, _ = scipy.io.arff.loadarff(tmp_path / "x.arff")
    data = dimpipe.read(path, columns=["a b", "n"])
    assert_array_equal(values(data), expected[["a b", "n"]].tolist())
    assert_array_equal(data.obs["day"], expected["day"])


def test_sparse_arff_stays_sparse_and_its_first_class_is_implied(tmp_path):
    rows = [{at: one for at, one in enumerate(row) if one} for row in X.tolist()]
    for row, label in zip(rows, Y, strict=True):
        row |= {6: "1", 7: CLASSES[label]} if label else {}
    path = write_arff(tmp_path / "x.arff", rows, ("flag", ["0", "1"]))
    expected = np.array(arff.loads(path.read_text())["data"], object)
    data = dimpipe.read(path, target="class")
    assert data.sparse
    assert_array_equal(values(data), expected[:, :7].astype(float))
    assert_array_equal(data.target, expected[:, 7])
    assert dimpipe.read(path, categorical="auto").shape == (40, 10)
    assert dimpipe.read(path, categorical="auto", exclude=["class", "v0"]).shape == (40, 6)


def test_nominal_numbers_are_features_when_they_are_named(tmp_path):
    rows = [[*row, ["10", "2.5", None][Y[at]], "low"] for at, row in enumerate(X.tolist())]
    path = write_arff(tmp_path / "x.arff", rows, ("dose", ["2.5", "10"]))
    assert dimpipe.read(path).shape == X.shape
    assert_array_equal(values(dimpipe.read(path, columns="dose"))[:3, 0], [10, 2.5, np.nan])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.arff", "@relation r\n@attribute a real\n@data\n1\nb\n", "line 5: Invalid numerical"),
        ("x.arff", "@relation r\n@attribute a {" + "a," * 99, "line 2: Bad @ATTRIBUTE type"),
        ("x.svm", "1 1:2\n" * 30 + "1,2 1:2\n" + "1 1:2\n" * 9, "line 31: .* one label"),
        ("x.svm", "1 2000000000:1\n", "naming its 2,000,000,000 columns needs"),
        ("x.gct", "#1.2\n1\t1\nName\tDescription\ta\ng\td\tq\n", 'column "a": "q" is not a'),
        ("x.gct", "#1.2\n1\t1\nName\tDescription\ta\ng\td\n", "x.gct: Expected 3 columns, got 2"),
        ("x.gct", "#1.2\n2\t1\nName\tDescription\ta\ng\td\t1\n", "1 rows .* second line says 2"),
    ],
)
def test_a_faulty_file_is_refused_with_its_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with using(memory=10**9), pytest.raises(DimpipeError, match=message):
        dimpipe.read(tmp_path / name)


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_is_read_as_scikit_learn_reads_it(tmp_path, zero_based):
    x = X.copy()
    x[:30, 0] = 0  # index 0 comes late
    path = str(tmp_path / "x.svm")
    dump_svmlight_file(x, Y, path, zero_based=zero_based, comment="a" * 300, query_id=Y // 2)
    expected, labels, queries = load_svmlight_file(path, query_id=True)
    data = dimpipe.read(path)
    assert data.sparse
    assert_array_equal(values(data), expected.toarray())
    assert_array_equal(data.target, labels)
    assert_array_equal(data.groups, queries)


@pytest.mark.parametrize("repeats", [1, 30])
def test_libsvm_is_known_by_its_first_line(tmp_path, repeats):
    for name in ("a9a", "a9a.txt"):
        dump_svmlight_file(np.tile(X + 1, repeats), Y, str(tmp_path / name))
    assert_allclose(values(dimpipe.read(tmp_path / "a9a")), np.tile(X + 1, repeats))
    with pytest.raises(DimpipeError, match=r"is a LIBSVM file.* end in \.svm"):
        dimpipe.read(tmp_path / "a9a.txt")
    (tmp_path / "shifts.txt").write_text("1 9:30 17:00\n2 8:45 16:15\n3 9:00 17:30\n")
    assert_array_equal(values(dimpipe.read(tmp_path / "shifts.txt")), [[1], [2], [3]])


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm_files_need_not_reach_the_same_columns(tmp_path, zero_based):
    narrow = X * [0, 1, 1, 1, 0, 0]
    paths = {}
    for name, x in {"all": X, "narrow": narrow, "wide": np.column_stack([X, Y + 1])}.items():
        paths[name] = str(tmp_path / f"{name}.libsvm")
        dump_svmlight_file(x, Y, paths[name], zero_based=zero_based)
    evaluate = {"test": paths["narrow"]}
    model = tmp_path / "model"
    dimpipe.run({"input": paths["all"], "steps": SVD, "evaluate": evaluate, "output": str(model)})
    axes = dimpipe.load(model)[0].components_
    for name, x in {"narrow": narrow, "wide": X}.items():
        dimpipe.apply(model, paths[name], tmp_path / name)
        assert_allclose(values(dimpipe.read(tmp_path / name)), x @ axes.T, atol=1e-12)
    stacked = dimpipe.read([paths["narrow"], paths["all"], paths["narrow"]])
    assert stacked.sparse
    assert_array_equal(values(stacked), np.vstack([narrow, X, narrow]))


def test_gct_1_2_has_a_row_for_each_sample(tmp_path):
    table = pd.DataFrame(X.T, pd.Index(NAMES, name="Name"), [f"s{at}" for at in range(40)])
    table.iloc[2, 5] = np.nan
    text = table.assign(Description='a 5" gene')[["Description", *table]].to_csv(
        sep="\t", quoting=3
    )
    (path := tmp_path / "x.gct.gz").write_bytes(
        gzip.compress(f"#1.2\n6\t40\n{text}\t\t\r\n".encode())
    )
    data = dimpipe.read(path)
    assert_array_equal(values(data), table.T)
    assert_array_equal(data.ids, table.columns)
    assert_array_equal(data.columns, NAMES)
    assert set(data.var["Description"].decoded()) == {'a 5" gene'}


def test_gct_1_3_is_read_as_cmappy_reads_it(tmp_path):
    write = pytest.importorskip("cmapPy.pandasGEXpress.write_gct").write
    from cmapPy.pandasGEXpress.GCToo import GCToo
    from cmapPy.pandasGEXpress.parse_gct import parse

    table = pd.DataFrame(X.T, NAMES, [f"s{at}" for at in range(40)])
    genes = pd.DataFrame({"symbol": list("abcdef"), "landmark": [1, 0, 1] * 2}, NAMES)
    samples = pd.DataFrame({"kind": CLASSES[Y % 2], "dose": np.where(Y, Y, np.nan)}, table.columns)
    write(GCToo(table, genes, samples), path := str(tmp_path / "x.gct"))
    expected = parse(path)
    data = dimpipe.read(path, target="kind", where={"landmark": 1})
    assert_allclose(values(data), expected.data_df[expected.row_metadata_df.landmark == 1].T)
    assert_array_equal(data.target, expected.col_metadata_df.kind)
    assert_array_equal(data.obs["dose"], expected.col_metadata_df.dose.astype(float))


def write_xls(frame, path):
    book = xlwt.Workbook()
    sheet, style = book.add_sheet("data"), xlwt.easyxf(num_format_str="yyyy-mm-dd")
    for row, cells in enumerate([list(frame), *frame.to_numpy(object).tolist()]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, *[style] * isinstance(cell, datetime.date))
    book.save(path)


WRITERS = {
    ".xls": write_xls,
    ".ods": lambda frame, path: frame.to_excel(path, index=False, engine="odf"),
    ".sav": pyreadstat.write_sav,
    ".zsav": lambda frame, path: pyreadstat.write_sav(frame, path, compress=True),
    ".dta": pyreadstat.write_dta,
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_table_keeps_its_ids_classes_and_dates_unless_it_is_too_large(tmp_path, suffix):
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(at) for at in range(40)]
    ids = 12_345_678_900 + np.arange(40)
    frame = pd.DataFrame(X, columns=NAMES).assign(id=ids, kind=CLASSES[Y % 2], seen=days)
    WRITERS[suffix](frame, path := tmp_path / f"x{suffix}")
    data = dimpipe.read(path, target="kind")
    assert_array_equal(values(data), X)
    assert_array_equal(data.ids, ids)
    assert_array_equal(data.target, frame.kind)
    assert_array_equal(data.obs["seen"], np.array(days, "M8[D]"))
    with using(memory=10_000), pytest.raises(DimpipeError, match="loading it needs"):
        dimpipe.read(path)


def test_a_new_workbook_may_have_the_old_extension(tmp_path):
    pd.DataFrame(X, columns=NAMES).to_excel(tmp_path / "x.xlsx", index=False)
    assert_array_equal(values(dimpipe.read((tmp_path / "x.xlsx").rename(tmp_path / "x.xls"))), X)


LABELS = {
    "region": {1: "north", 2: "east", 3: "south", 9: "refused"},
    "agree": {1: "no", 2: "unsure", 3: "yes"},
    "score": {1: "lowest"},
}


def survey():
    codes = Y + 1.0
    return pd.DataFrame(
        {"age": np.arange(40) + 20.5, "region": codes, "agree": codes, "score": codes}
    )


def test_spss_value_labels_and_user_missing_codes_are_honoured(tmp_path):
    frame = survey()
    frame.loc[[4, 5], ["age", "region"]] = [[-1, 9], [998, 9]]
    missing = {"age": [-1, {"lo": 990, "hi": 999}], "region": [9]}
    pyreadstat.write_sav(
        frame,
        path := tmp_path / "x.sav",
        variable_value_labels=LABELS,
        missing_ranges=missing,
        variable_measure={"region": "nominal", "agree": "ordinal"},
    )
    codes, labelled = pyreadstat.read_sav(path)[0], pd.read_spss(path)
    data = dimpipe.read(path, exclude="region")
    assert_array_equal(values(data), codes[["age", "agree", "score"]])
    assert codes.age.isna().sum() == 2
    data = dimpipe.read(path, target="region", drop_incomplete_rows=True)
    assert_array_equal(data.target, labelled.region.dropna().astype(object))
    assert_array_equal(values(dimpipe.read(path, columns="reg*"))[:, 0], codes.region)


def test_stata_labels_and_extended_missing_values_are_honoured(tmp_path):
    frame = survey().astype({"age": object})
    frame.loc[4, "age"] = "a"
    path, options = tmp_path / "x.dta", {"variable_value_labels": LABELS}
    pyreadstat.write_dta(frame, path, missing_user_values={"age": ["a"]}, **options)
    expected = pd.read_stata(path)
    data = dimpipe.read(path, target="region", exclude="agree")
    assert_array_equal(values(data), np.column_stack([expected.age, frame.score]))
    assert_array_equal(data.target, expected.region.astype(object))
    assert data.obs["agree"].levels.tolist() == ["no", "unsure", "yes"]

    # New rows in which every score has a label are read as those of training were.
    job = {"path": str(path), "categorical": ["region"], "exclude": "agree"}
    dimpipe.run({"input": job, "steps": ["impute"], "output": str(model := tmp_path / "model")})
    pyreadstat.write_dta(survey()[::3], tmp_path / "new.dta", **options)
    dimpipe.apply(model, tmp_path / "new.dta", tmp_path / "new")
    assert_array_equal(values(dimpipe.read(tmp_path / "new")), values(dimpipe.read(model))[::3])


def test_without_pyreadstat_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    pyreadstat.write_sav(survey(), path := tmp_path / "x.sav")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DimpipeError, match=r'pip install "dimpipe\[readstat\]"'):
        dimpipe.read(path)


def test_long_query_ids_stay_distinct_as_groups(tmp_path):
    queries = [2**60, 2**60, 2**60 + 1]
    (tmp_path / "x.svm").write_text("".join(f"1 qid:{query} 1:0.5\n" for query in queries))
    assert dimpipe.read(tmp_path / "x.svm", groups="qid").groups.tolist() == queries
