"""A job gives the same whether its labels and masks are held, or are read block by block."""

import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from dimpipe.engine.journal import Journal
from dimpipe.errors import BudgetError, DataError
from dimpipe.storage.labels import StoredLabels
from tests.bands import set_band

ROWS = 6000
RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((ROWS, 4))
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(
    kind=np.array(["None", "B cell", "été"])[np.digitize(X[:, 0] + X[:, 1] ** 3, [1.5, 3])],
    price=X[:, 2] + RANDOM.standard_normal(ROWS),
    code=(X[:, 3] + RANDOM.standard_normal(ROWS) > 0).astype(int),
    user=[f"user-{at // 3}" for at in range(ROWS)],
    w=RANDOM.random(ROWS).round(1),
    day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(ROWS) // 7, "D"),
)
FEATURES = {"columns": list("abcd")}
FILTER = {"select_filter": {"n_features": 2}}
ORDERED = {"cv": {"ordered": {"n_splits": 2}}}


@pytest.fixture
def lower_limits(monkeypatch):
    def lower():
        monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 1000)
        monkeypatch.setattr("dimpipe.storage.tally.MOST_LEVELS", 100)

    return lower


def written(folder, kind, frame=FRAME):
    path = folder / f"x.{kind}"
    if kind == "parquet":
        frame.to_parquet(path, row_group_size=700)
    elif kind == "csv":
        frame.to_csv(path, index=False)
    elif kind == "shards":
        path.mkdir()
        for at in range(0, ROWS, 800):
            frame[at : at + 800].to_parquet(path / f"{at:04}.parquet", index=False)
    else:
        group = zarr.open_group(path, mode="w")
        group.create_array("X", data=X, chunks=(500, 4))
        for name in ("kind", "price", "code", "user"):
            values = np.array(frame[name].tolist())
            dtype = str if values.dtype.kind == "U" else values.dtype
            group.create_array(name, shape=(ROWS,), dtype=dtype, chunks=(2500,))[:] = values
        return {"path": str(path)}
    return {"path": str(path), **FEATURES}


@pytest.mark.parametrize("kind", ["parquet", "shards", "csv", "zarr"])
def test_long_labels_stay_on_disk_and_keep_their_values(kind, tmp_path, lower_limits):
    lower_limits()
    options = written(tmp_path, kind)
    for target, groups in [("kind", "user"), ("price", "code")]:
        data = dimpipe.read(**options, target=target, groups=groups)
        for found, name in [(data.target, target), (data.groups, groups)]:
            assert isinstance(found, StoredLabels) and not found.nbytes
            assert (found.levels is not None) == (name in ("kind", "code"))
            assert found.tolist() == FRAME[name].tolist()


@pytest.mark.parametrize(
    ("options", "steps", "evaluate"),
    [
        ({"target": "kind", "groups": "user"}, [FILTER], ORDERED),
        ({"target": "price", "weights": "w", "where": {"code": 1}}, [FILTER], {}),
        ({"target": "kind", "weights": "w"}, [{"filter_rows": {"max_sum": 1}}, FILTER], ORDERED),
        ({"target": "code"}, [{"select_wrapper": {"n_features": 2, **ORDERED}}], ORDERED),
    ],
    ids=["groups", "where and dates", "filter_rows", "wrapper"],
)
def test_a_job_with_folds_in_order_gives_the_same(options, steps, evaluate, tmp_path, lower_limits):
    job = {"input": written(tmp_path, "parquet") | options, "steps": steps, "evaluate": evaluate}
    dimpipe.run(job | {"output": str(tmp_path / "held")})
    lower_limits()
    dimpipe.run(job | {"output": str(tmp_path / "lazy")})
    held, lazy = (tmp_path / name for name in ("held", "lazy"))
    scores = [pd.read_csv(one / "evaluation.csv").score for one in (lazy, held)]
    assert_allclose(*scores, atol=1e-4 if options["target"] == "kind" else 1e-10)
    assert_allclose(*(dimpipe.load(one)[-1].scores_ for one in (lazy, held)), rtol=1e-9)
    rows = [dimpipe.read(one / "data.zarr") for one in (lazy, held)]
    assert_array_equal(*(one.to_numpy() for one in rows))
    assert_array_equal(*(one.target for one in rows))


def test_workers_read_the_labels_and_draw_the_same_folds(tmp_path, lower_limits, cluster):
    lower_limits()
    options = written(tmp_path, "parquet") | {"target": "kind", "groups": "user"}
    job = {"input": options, "steps": ["pca"], "evaluate": {"test": 0.5, "scoring": "accuracy"}}
    dimpipe.run(job | {"output": str(tmp_path / "threads")})
    with cluster.as_current():
        dimpipe.run(job | {"output": str(tmp_path / "workers")})
    tables = [pd.read_csv(tmp_path / one / "evaluation.csv") for one in ("threads", "workers")]
    assert_allclose(*(table.score for table in tables))
    assert zarr.open(tmp_path / "workers/data.zarr")["groups"][:].tolist() == FRAME.user.tolist()


def test_a_second_run_would_find_the_passes_of_the_first(tmp_path, lower_limits, monkeypatch):
    lower_limits()
    keys, next_key = [], Journal.next_key
    monkeypatch.setattr(Journal, "next_key", lambda *a: keys.append(next_key(*a)) or keys[-1])
    options = written(tmp_path, "parquet") | {"target": "kind", "groups": "user"}
    job = {"input": options | {"where": {"code": 1}}, "steps": ["pca"], "evaluate": {"cv": 2}}
    for _ in range(2):
        dimpipe.run(job | {"output": str(tmp_path / "out")})
        shutil.rmtree(tmp_path / "out")
    assert all(keys) and keys[: len(keys) // 2] == keys[len(keys) // 2 :]


def test_the_error_of_an_area_from_bins_is_that_from_all_the_rows(tmp_path, lower_limits):
    options = written(tmp_path, "parquet") | {"target": "code"}
    job = {"input": options, "steps": ["pca"], "evaluate": {"test": 0.5, "scoring": "roc_auc"}}
    dimpipe.run(job | {"output": str(tmp_path / "held")})
    lower_limits()
    job["output"] = str(tmp_path / "lazy")
    assert dimpipe.plan(job).passes == dimpipe.run(job).manifest["passes"]
    tables = [pd.read_csv(tmp_path / one / "evaluation.csv") for one in ("lazy", "held")]
    assert_allclose(*(table.standard_error for table in tables), rtol=0.01)


def test_names_are_refused_as_a_target_without_being_loaded(tmp_path, lower_limits):
    lower_limits()
    data = dimpipe.read(**written(tmp_path, "parquet"), target="user")
    with pytest.raises(DataError, match="too many to be classes"):
        dimpipe.FilterSelector(n_features=1).fit(data)


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("column", ["kind", "user", "price"])
def test_a_gap_far_down_is_found_and_can_be_dropped(kind, column, tmp_path, lower_limits):
    lower_limits()
    frame = FRAME.assign(**{column: FRAME[column].mask(FRAME.index == 5432)})
    options = written(tmp_path, kind, frame) | {"groups": column}
    with pytest.raises(DataError, match=r'5,43\d.*"groups" has no value \(in 1 row\)'):
        dimpipe.read(**options)
    data = dimpipe.read(**options, drop_incomplete_rows=True)
    assert_allclose(data.to_numpy(), np.delete(X, 5432, axis=0))


def test_labels_of_another_file_are_joined_or_refused_at_once(tmp_path, lower_limits, monkeypatch):
    lower_limits()
    frame = FRAME.assign(id=[f"s{at}" for at in range(ROWS)])
    frame[["id", "kind"]].sample(frac=1, random_state=0).to_csv(tmp_path / "y.csv", index=False)
    frame[["user"]].to_csv(tmp_path / "groups.csv", index=False)
    target = {"path": str(tmp_path / "y.csv"), "column": "kind", "id": "id"}
    groups = {"path": str(tmp_path / "groups.csv"), "column": "user"}
    options = written(tmp_path, "parquet", frame) | {"target": target, "groups": groups}
    data = dimpipe.read(**options)
    assert (data.target.tolist(), data.groups.tolist()) == (list(frame.kind), list(frame.user))
    monkeypatch.setattr("dimpipe.io.label_files._BYTES_PER_ID", 10**6)
    (tmp_path / "y.csv").write_text("never read")
    with pytest.raises(BudgetError, match="matching its ids"):
        dimpipe.plan({"input": options, "steps": [FILTER], "output": "out", "memory": "1GB"})


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize(("dtype", "base"), [("Int16", 0), ("Int64", 2**60), ("boolean", 0)])
def test_a_results_column_with_a_late_gap_is_a_target(dtype, base, long, tmp_path, monkeypatch):
    """The gap once became a 0, since the first band had made integers of them all."""
    kept = pd.Series(FRAME.code + base, dtype=dtype).mask(FRAME.index == 5432)
    options = written(tmp_path, "parquet", FRAME.assign(kept=kept)) | {"keep": ["kept"]}
    dimpipe.run({"input": options, "steps": ["standardize"], "output": str(tmp_path / "out")})
    set_band(monkeypatch, 4096)
    if long:
        monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 1000)
    data = dimpipe.read(tmp_path / "out/data.zarr", target="obs/kept", drop_incomplete_rows=True)
    assert [int(one) for one in data.target] == np.delete(FRAME.code + base, 5432).tolist()


def test_lazy_labels_refuse_a_position_that_they_lack():
    with pytest.raises(IndexError):
        StoredLabels(np.arange, 10)[[3, 10]]
