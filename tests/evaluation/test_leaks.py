"""A target's own column, repeated ids and copied rows do not raise a held-out score."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.errors import DataError
from dimpipe.learners.folds import Labels
from dimpipe.learners.prescan import Prescan
from dimpipe.learners.splitters import Holdout, Ordered, PerClass, Shuffled
from dimpipe.learners.target import Target
from dimpipe.stats.duplicates import find_duplicates

STEPS = [{"pca": {"n_components": 3}}]


def frame(rows=120, seed=0, **more):
    random = np.random.default_rng(seed)
    features = {name: random.normal(size=rows) for name in "abcd"}
    return pd.DataFrame(more | features | {"y": random.integers(0, 2, rows)})


def saved(table, path):
    if path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False)
    return str(path)


def job(tmp_path, source, **more):
    return {"input": source, "steps": STEPS, "evaluate": {}, "output": tmp_path / "out"} | more


def copied(distinct=200, rows=800, width=6):
    random = np.random.default_rng(0)
    at = random.integers(0, distinct, rows)
    return random.normal(size=(distinct, width))[at], random.integers(0, 2, distinct)[at], at


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("label", ["target", "groups"])
@pytest.mark.parametrize("where", ["same", "by position", "other", "lone"])
def test_the_column_of_a_label_is_never_a_feature(tmp_path, suffix, label, where):
    table = frame(id=np.arange(120))
    path = saved(table, tmp_path / f"rows{suffix}")
    other = saved(table[["id", "y"]], tmp_path / f"labels{suffix}")
    file = {
        "same": {"path": path, "column": "y"},
        "by position": {"path": path, "column": -1},
        "other": {"path": other, "column": "y"},
        "lone": {"path": other},
    }[where]
    data = dimpipe.read(path, **{label: file})
    assert data.columns.tolist() == list("abcd")
    assert getattr(data, label).tolist() == table.y.tolist()


def test_without_headers_only_a_column_of_the_same_file_is_left_out(tmp_path):
    rows, labels = tmp_path / "rows.csv", tmp_path / "labels.csv"
    frame(id=[f"r{row}" for row in range(120)]).to_csv(rows, index=False, header=False)
    frame().y.to_csv(labels, index=False, header=False)
    assert dimpipe.read(rows, target={"path": labels}).shape[1] == 5
    assert dimpipe.read(rows, target={"path": rows, "column": 5}).shape[1] == 4


def test_test_rows_and_new_rows_need_not_hold_the_target_as_a_feature(tmp_path):
    train, test = (
        saved(frame(seed=at, id=np.arange(120)), tmp_path / f"{at}.csv") for at in range(2)
    )
    source, held = ({"path": one, "target": {"path": one, "column": "y"}} for one in (train, test))
    result = dimpipe.run(job(tmp_path, source, evaluate={"test": held}))
    assert result.manifest["evaluation"]["rows"][1]["n_features"] == 4
    new = saved(frame().drop(columns="y"), tmp_path / "new.csv")
    dimpipe.apply(tmp_path / "out", new, tmp_path / "applied")
    assert dimpipe.read(tmp_path / "applied").shape == (120, 3)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("name", "spelled", "options"),
    [
        ("patient_id", int, {}),
        ("subjectID", "s{}".format, {"columns": ["a", "b", "c", "d"]}),
        ("subject", "s{}".format, {"id": "subject"}),
    ],
)
def test_repeated_ids_are_refused_and_both_remedies_work(tmp_path, suffix, name, spelled, options):
    table = frame(**{name: [spelled(row // 3) for row in range(120)]})
    source = {"path": saved(table, tmp_path / f"rows{suffix}"), "target": "y"} | options
    for attempt in (dimpipe.plan, dimpipe.run):
        with pytest.raises(DataError, match=f'"groups: {name}".*"exclude: {name}"'):
            attempt(job(tmp_path, source))
    for remedy in ("groups", "exclude"):
        result = dimpipe.run(job(tmp_path, source | {remedy: name}), overwrite=True)
        assert result.manifest["evaluation"]["rows"][1]["n_features"] == 4
    assert dimpipe.plan(job(tmp_path, source, evaluate=False)).data.shape == (120, 4)


def test_an_id_may_repeat_only_across_files_or_far_down(tmp_path):
    for visit in range(2):
        saved(frame(seed=visit, patient_id=np.arange(120)), tmp_path / f"visit{visit}.csv")
    long = saved(frame(70_000, user_id=np.arange(70_000) % 69_999), tmp_path / "long.parquet")
    for path in (str(tmp_path / "visit*.csv"), long):
        with pytest.raises(DataError, match='_id": "0" is on several rows'):
            dimpipe.run(job(tmp_path, {"path": path, "target": "y"}))


def test_a_repeated_index_of_pandas_is_refused(tmp_path):
    table = frame(patient_id=np.arange(120) // 2).set_index("patient_id")
    source = {"path": saved(table, tmp_path / "rows.parquet"), "target": "y"}
    with pytest.raises(DataError, match="groups: patient_id"):
        dimpipe.plan(job(tmp_path, source))


def test_blank_ids_and_a_target_named_like_an_id_are_no_repeats(tmp_path):
    table = frame(order_id=[f"o{row}" if row % 2 else "" for row in range(120)])
    path = saved(table.rename(columns={"y": "class_id"}), tmp_path / "rows.csv")
    for target in ("class_id", {"path": path, "column": "class_id", "id": "a"}):
        source = {"path": path, "target": target}
        assert dimpipe.plan(job(tmp_path, source)).evaluation is not None


@settings(max_examples=15)
@given(st.integers(1, 800), st.sampled_from(["dense", "sparse", "chunked", "standardized"]))
def test_copies_are_found_however_the_rows_are_held(chunk, form):
    x, _, at = copied(width=20)
    x = np.where(x > 0, x, -0.0 if form == "dense" else 0.0)
    data = as_dataset(x)
    if form == "sparse":
        data = as_dataset(scipy.sparse.csr_array(x))
    elif form == "chunked":
        data = as_dataset(da.from_array(x, chunks=(max(chunk, 40), 7)))
    elif form == "standardized":
        data = dimpipe.Standardize().fit_transform(data)
    _, firsts, places = np.unique(at, return_index=True, return_inverse=True)
    assert find_duplicates(data).tolist() == firsts[places].tolist()


@pytest.mark.parametrize(("width", "share"), [(3, 0.5), (12, 0.5), (20, 0.5), (600, 0.003)])
def test_rows_that_repeat_by_chance_are_not_copies(width, share):
    x = (np.random.default_rng(0).random((4000, width)) < share) * 1.0
    assert len(np.unique(np.packbits(x > 0, axis=1), axis=0)) < len(x)
    assert find_duplicates(as_dataset(x)) is None


def test_copies_are_found_beside_empty_rows_that_are_left_alone():
    x = (np.random.default_rng(0).random((500, 800)) < 0.003) * 1.0
    x = np.vstack([x, x])
    firsts, filled = find_duplicates(as_dataset(scipy.sparse.csr_array(x))), x[500:].sum(axis=1)
    assert (firsts[500:][filled > 1] < 500).all()
    assert (firsts[500:][filled == 0] >= 500).all()


def test_different_rows_in_memory_take_no_pass():
    x = np.random.default_rng(0).random((5000, 30)).round(1)
    with dimpipe.settings() as session:
        assert Prescan(shuffles=True).run(as_dataset(x)).duplicates_known
    assert session.passes == []


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("splitter", [Shuffled(), Holdout(), PerClass(per_class=3)])
def test_copies_share_a_part(splitter, grouped):
    _, y, at = copied(distinct=2000, rows=400)
    groups = np.arange(400) // 2 if grouped else None
    part = splitter.folds(Labels("X", 400, Target(y, np.arange(2)), groups, 0, at)).part
    assert len(set(zip(at, part, strict=True))) == len(set(at)) < 400
    assert not grouped or (part[::2] == part[1::2]).all()


def test_ordered_folds_keep_their_order_despite_copies():
    _, _, at = copied()
    assert (np.diff(Ordered().folds(Labels("X", 800, None, None, 0, at)).part) >= 0).all()


@pytest.mark.parametrize("more", [{}, {"sweep": {"pca.n_components": [2, 3]}}])
def test_copied_rows_of_noise_score_at_chance(tmp_path, more):
    x, y, at = copied(distinct=400, rows=1600)
    x[at % 7 == 0, 0] = np.nan
    np.savez(tmp_path / "rows.npz", x=x, y=y)
    source = {"path": tmp_path / "rows.npz", "target": "y"}
    evaluate = {"learner": "knn", "scoring": "accuracy"}
    whole = job(tmp_path, source, steps=["impute", *STEPS], evaluate=evaluate, **more)
    evaluation = dimpipe.run(whole).manifest["evaluation"]
    assert max(row["score"] for row in evaluation["rows"]) < 0.6
    said = f"identical rows share a fold: {1600 - len(set(at)):,} of 1,600 repeat an earlier one"
    assert said in evaluation["findings"]


def test_the_plan_counts_the_prescan_whatever_the_budget(tmp_path):
    source = {"path": saved(frame(), tmp_path / "rows.csv"), "target": "y"}
    small, large = (dimpipe.plan(job(tmp_path, source, memory=size)) for size in ("2GB", "9GB"))
    assert small.prescan.passes == 1
    assert small.prescan.access.peak == large.prescan.access.peak


def test_a_wrapper_keeps_copies_in_one_fold():
    x, y, _ = copied(distinct=400, rows=1600)
    selector = dimpipe.WrapperSelector("knn", n_features=2, scoring="accuracy").fit(x, y)
    assert selector.search_score_ < 0.62
    assert any("identical rows share a fold" in line for line in selector.findings())


def test_later_rows_of_the_same_file_can_be_the_test(tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 2))
    years = np.repeat([2022, 2023, 2024], 30)
    table = np.column_stack([x, years, np.where(years < 2024, 1, -1) * x[:, 0]])
    np.savetxt(tmp_path / "x.csv", table, delimiter=",", header="a,b,year,y", comments="")
    source = {"path": tmp_path / "x.csv", "target": "y", "exclude": "year"}
    job = {"input": source | {"where": {"year": {"to": 2023}}}, "steps": ["standardize"]}

    def score(first):
        evaluate = {"learner": "linear", "test": {"where": {"year": {"from": first}}}}
        result = dimpipe.run(job | {"evaluate": evaluate, "output": tmp_path / str(first)})
        return result.manifest["evaluation"]["rows"][0]["score"]

    held_out = table[60:, 3]
    assert score(2024) == pytest.approx(1 - 4 * np.mean(held_out**2) / held_out.var())
    with pytest.raises(dimpipe.DimpipeError, match=r"30 rows .* both trained and tested"):
        score(2023)
