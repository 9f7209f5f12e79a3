"""`plan` tells the truth: each job is planned and run, under budgets at and above its least."""

from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import zarr
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import dimpipe
from dimpipe.errors import BudgetError
from dimpipe.io.dispatch import open_input
from dimpipe.io.options import Input
from dimpipe.units import MB

PCA = {"pca": {"n_components": 3}}
ROWS = {"filter_rows": {"min_sum": 1}}
COLUMNS = {"filter_columns": {"min_nonzero": 1, "max_correlation": 0.999}}
SELECT = {"select_filter": {"criterion": "f_test", "n_features": 2}}
WITHOUT_SHRINKING = Phase.explicit, Phase.generate
# Large enough to be cached, and for kept rows to count beside the least budget.
SHAPES = {"tall": (20_000, 56), "short": (400, 12), "wide": (90, 2000)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("plans"), np.random.default_rng(0)
    for name, (rows, width) in SHAPES.items():
        x = random.random((rows, 4)) @ random.random((4, width)) + random.random((rows, width))
        x[::50] /= 1e4  # for filter_rows to drop
        group = zarr.open_group(folder / f"{name}.zarr", mode="w")
        group.create_array("X", data=x.astype("f4"), chunks=(rows // 4, width), compressors=None)
        group.create_array("classes", data=(x[:, 0] > np.median(x[:, 0])).astype(int))
        group.create_array("numbers", data=x[:, 1] + random.random(rows))
        group.create_array("site", data=np.minimum(np.arange(rows) % 5, 1))
    return folder


def job(name="short", steps=(PCA,), target="classes", options=(), **keys):
    source = {"path": f"{name}.zarr", "target": target, **dict(options)}
    return {"input": source, "steps": list(steps), "output": {}, **keys}


def scored(learner, **options):
    return {"learner": learner, "cv": 2, **options}


@st.composite
def jobs(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    name = one_of(*SHAPES)
    first = one_of([], ["standardize"], [ROWS], ["impute", ROWS, "standardize"], ["log1p"])
    first = first + one_of([], [COLUMNS] * (name != "wide"))
    last, sweep = one_of(
        ([PCA], {}),
        ([{"svd": {"n_components": 3}}], {}),
        ([SELECT], {}),
        ([PCA], {"pca.n_components": [2, 4]}),
        ([SELECT], {"select_filter.n_features": [2, 3]}),
        ([PCA, SELECT], {"pca.n_components": [3, 5], "select_filter.n_features": [1, 2]}),
    )
    target, evaluate = one_of(
        ("numbers", scored("ridge")),
        ("numbers", scored("auto", max_rows=60)),
        ("classes", scored("lda")),
        ("classes", scored("ridge", scoring="accuracy")),
        ("classes", {"learner": "logistic", "test": 0.3, "max_rows": 300}),
        ("classes", bool(sweep)),
    )
    options = one_of({}, {"where": {"site": 1}}, {"drop_incomplete_rows": True})
    earlier = [one if isinstance(one, str) else next(iter(one)) for one in first]
    output = {"rows": one_of(True, False, earlier or True)}
    return job(name, first + last, target, options, evaluate=evaluate, output=output) | (
        {"sweep": sweep} if sweep else {}
    )


def placed(job, folder, output):
    source = job["input"] | {"path": folder / job["input"]["path"]}
    return job | {"input": source, "output": job["output"] | {"path": Path(output, "out")}}


def least_budget(job):
    """The figure in a refusal, under a budget in which the input can be opened."""
    opens = 285 * MB if job["input"].get("drop_incomplete_rows") else 257 * MB
    try:
        dimpipe.plan(job | {"memory": opens})
    except BudgetError as refusal:
        return -(-refusal.needed // MB) * MB
    return opens


@settings(max_examples=12, phases=WITHOUT_SHRINKING)
@given(jobs(), st.sampled_from([0, 3, 12, 40, 2000]), st.sampled_from([1, 2]))
@example(job("tall", ["standardize", PCA], evaluate=scored("ridge")), 0, 2)
@example(job("tall", ["pca"], evaluate=scored("lda"), sweep={"pca.n_components": [2, 50]}), 0, 2)
@example(job(steps=[ROWS, PCA], target=None, evaluate={"cv": 2}), 40, 2)
@example(job("tall", [COLUMNS, PCA], evaluate=scored("ridge", scoring="accuracy")), 3, 2)
@example(job("wide", target="numbers", evaluate=scored("auto")), 2000, 2)
def test_what_is_planned_runs_in_just_so_many_passes(folder, job, spare, threads):
    with TemporaryDirectory() as output, dimpipe.settings(threads=threads):
        job = placed(job, folder, output)
        job["memory"] = least_budget(job) + spare * MB
        assert dimpipe.run(job).manifest["passes"] == dimpipe.plan(job).passes


@settings(max_examples=6, phases=WITHOUT_SHRINKING)
@given(jobs(), st.lists(st.integers(0, 150), min_size=5, max_size=5))
def test_more_memory_is_never_refused(folder, job, spares):
    with TemporaryDirectory() as output, dimpipe.settings(threads=2):
        job = placed(job, folder, output)
        least = least_budget(job)
        for memory in (least + spare * MB for spare in spares):
            assert dimpipe.plan(job | {"memory": memory}).peak_memory <= memory


def test_a_plan_counts_all_that_pca_learns(folder, tmp_path):
    """The mean was left out, so a tight run could need a scratch copy that its plan did not."""
    wide = placed(job("wide"), folder, tmp_path)
    dimpipe.run(wide)
    assert dimpipe.plan(wide).steps["pca"].model_bytes >= dimpipe.load(tmp_path / "out").model_bytes


def test_a_text_table_takes_the_same_part_of_every_budget(tmp_path):
    """Its threads and its parsed values once took more of a larger one than that had gained."""
    line = ",".join(["0.123456789"] * 30)
    rows = (f"{line},{at}.5\n" for at in range(12_000))
    (tmp_path / "x.csv").write_text(",".join(f"x{at}" for at in range(31)) + "\n" + "".join(rows))
    taken = set()
    for memory, planning in product([340, 4000], [False, True]):
        with dimpipe.settings(memory=memory * MB, threads=4, scratch=tmp_path):
            options = Input.model_validate(str(tmp_path / "x.csv"))
            taken.add(round(open_input(options, planning=planning).held_bytes / MB))
    assert len(taken) == 1


def test_a_solvers_cache_gives_way_to_what_follows(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("dimpipe.engine.memory._PERSISTED_SHARE", 1)
    monkeypatch.setattr("dimpipe.engine.nested._SMALL_STORED_BYTES", 0)
    steps = [{"pca": {"n_components": 3, "solver": "randomized"}}]
    tight = placed(job("tall", steps, evaluate=scored("lda")), folder, tmp_path)
    with dimpipe.settings(threads=1):
        result = dimpipe.run(tight | {"memory": least_budget(tight)})
    assert result.manifest["output_shape"] == [20_000, 3]


def test_a_plan_allows_for_levels_further_down_a_sorted_file(tmp_path, monkeypatch):
    monkeypatch.setattr("dimpipe.io.request.QUICK_BYTES", 1000)
    rows = (f"{at % 977}.25,{'abcdefghij'[at // 60_000] * 3}\n" for at in range(600_000))
    (tmp_path / "x.csv").write_text("size,kind\n" + "".join(rows))
    source = {"path": tmp_path / "x.csv", "categorical": ["kind"]}
    sorted_job = {"input": source, "steps": ["pca"], "output": tmp_path / "out"}
    assert dimpipe.plan(sorted_job).data.shape[1] < 10
    assert dimpipe.plan(sorted_job, {"pca.n_components": 10}).steps["pca"].output.shape[1] == 10
    with pytest.raises(dimpipe.DimpipeError, match="Lower n_components"):
        dimpipe.plan(sorted_job, {"pca.n_components": 100_000})
