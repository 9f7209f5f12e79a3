"""The benchmarks run, are fair, and leave out no part of dimpipe."""

import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from sklearn.datasets import load_iris

import dimpipe
from benchmarks import published, tables
from benchmarks.__main__ import chosen_cases
from benchmarks.cases import SUBJECTS, cases_of, wrappers
from benchmarks.contestants import from_steps, sklearn
from dimpipe.job.config.job import load_job
from dimpipe.params import OneOf
from dimpipe.registry import STEPS, step_class

ROOT = Path(__file__).parents[1]
CASES = [case for subject in SUBJECTS for case in cases_of(subject)]
GROWTH = cases_of("growth")
SURVEY = [case for case in CASES if case.job and case not in GROWTH]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def run(folder, *arguments):
    """The cells of each contestant's row."""
    text = python("-m", "benchmarks", *arguments, "--rounds", 1, "--folder", folder)
    rows = [line.split("|")[1:-1] for line in text.splitlines() if "(one run)" in line]
    return [[cell.strip() for cell in row] for row in rows]


def test_a_tuned_case_runs(tmp_path):
    [row] = run(tmp_path, "tall", "--scale", 0.001, "--only", "dimpipe")
    assert float(row[-1]) < 1e-4


def test_the_survey_runs(tmp_path):
    rows = run(tmp_path, "pca-small", "growth-svd", "--scale", 0.001)
    ours, commands, peer, small, tall, wide = rows
    assert float(ours[-1]) == float(peer[-1])
    assert commands[5].endswith(" s") and all("x" in ratio for ratio in peer[2:9:2])
    assert small[1].endswith(" s") and tall[2].endswith("x") and wide[2].endswith("x")


def test_a_loss_counts_however_short_the_case():
    rest = {"peak": 1e8, "passes": None, "runs": 3}
    results = {
        "dimpipe": {"fit": 1.5, "transform": 0.1, **rest},
        "peer": {"fit": 0.01, "transform": 0.3, **rest},
    }
    assert "| peer | 0.01 s | **0.0x** | 0.3 s | 3.0x |" in tables.table(SURVEY[0], results)
    assert tables.summary([results]).endswith("| Slower than the peer | 1 | 0 | 0 | 0 |")


def test_no_contestant_pays_for_the_imports_of_another():
    modules = ", ".join(f"benchmarks.cases.{subject}" for subject in SUBJECTS)
    loaded = python("-c", f"import sys, benchmarks.child, {modules}; print(*sys.modules)").split()
    assert {"dimpipe", "sklearn", "scipy", "zarr", "dask", "pandas"}.isdisjoint(loaded)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("auto", wrappers.SHRUNK_LDA),
        ("gaussian_nb", wrappers.BAYES),
        ("logistic", wrappers.LOGISTIC),
        ("knn", sklearn("neighbors.KNeighborsClassifier")),
        (None, sklearn(wrappers.TREE)),
    ],
)
def test_a_wrappers_peer_ranks_classes_on_the_same_score(ours, theirs):
    fitted = dimpipe.WrapperSelector(ours or theirs(), n_features=1).fit(
        *load_iris(return_X_y=True)
    )
    assert wrappers.scoring_for(theirs()) == fitted.scoring_


def test_names_tell_cases_and_inputs_apart():
    assert len({case.name for case in CASES} - set(SUBJECTS)) == len(CASES)
    inputs = {(case.input.name, case.input.title) for case in CASES}
    assert len(dict(inputs)) == len(inputs)


def test_the_documented_commands_name_cases():
    lines = (ROOT / "docs/reference/benchmarks.md").read_text().split('CASES="')[1:]
    for line in lines:
        assert chosen_cases(line.partition('"')[0].partition(" --")[0].split())
    assert lines


def test_the_page_shows_the_published_figures():
    assert published.main_table(published.published()) in published.PAGE.read_text()
    assert len(published.ROWS) <= 50


def test_every_job_of_the_survey_is_valid():
    for case in SURVEY + GROWTH:
        load_job(case.job | {"input": "x.zarr", "output": "out"})


def name_of(choice):
    return next(iter(choice)) if isinstance(choice, dict) else choice


def steps_of(cases):
    return [step for case in cases for step in case.job.get("steps", ())]


@pytest.mark.parametrize("name", STEPS)
def test_the_survey_times_each_step_and_choice(name):
    assert name in map(name_of, steps_of(SURVEY)) and name in map(name_of, steps_of(GROWTH))
    assert from_steps(name)().name == name
    settings = [step[name_of(step)] for step in steps_of(SURVEY) if isinstance(step, dict)]
    for parameter, field in step_class(name).parameters().model_fields.items():
        inner = (mark for part in get_args(field.annotation) for mark in get_args(part))
        for mark in (*field.metadata, *inner):
            if isinstance(mark, OneOf) and parameter in ("search", "criterion", "learner"):
                timed = {name_of(setting.get(parameter)) for setting in settings}
                assert set(mark.kinds) - timed == set()
