"""The benchmarks and the survey run, and the survey leaves out no part of dimpipe."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from dimpipe.job.config.job import load_job
from dimpipe.params import OneOf
from dimpipe.registry import STEPS, step_class
from workflows.survey import tables, trials_by_module
from workflows.survey.growth import GROWTH

ROOT = Path(__file__).parents[1]
TRIALS = [trial for trials in trials_by_module().values() for trial in trials]


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_benchmarks_run(tmp_path):
    options = ["--scale", 0.005, "--rounds", 1, "--only", "dimpipe", "--folder", tmp_path]
    row = python("workflows.benchmarks", "tall", *options).strip().splitlines()[-1]
    assert float(row.split("|")[-2]) < 1e-4


def test_the_survey_runs(tmp_path):
    table = python(
        "workflows.survey", "pca-small", "growth-svd", "--scale", 0.001, "--folder", tmp_path
    )
    race, growth = (line.split(" | ") for line in table.splitlines() if line.startswith("| `"))
    ours, theirs = race[-1].removeprefix("Variance").strip(" |").split(" / ")
    assert ours == theirs and all("x)" in cell for cell in race[3:7])
    assert growth[0] == "| `svd`"


def test_the_survey_counts_a_loss_however_short_the_trial():
    figures = {"fit": 1.5, "peer_fit": 0.01, "transform": 0.1, "peer_transform": 0.3}
    assert "**1.50 (0.0x)**" in tables.races(TRIALS[0], figures)
    assert tables.summary([figures]).endswith("| Slower than the peer | 1 | 0 | 0 | 0 |")


def test_every_trial_is_a_valid_job_with_a_name_of_its_own():
    for trial in TRIALS + GROWTH:
        load_job({"input": "x.zarr", "output": "out", "steps": trial.steps, **trial.sections})
    assert len({trial.name for trial in TRIALS + GROWTH}) == len(TRIALS + GROWTH)


def written(name, trials):
    return json.dumps([step for trial in trials for step in trial.steps or () if name in step])


@pytest.mark.parametrize("name", STEPS)
def test_the_survey_times_each_step_and_choice(name):
    assert f'"{name}"' in written(name, TRIALS) and f'"{name}"' in written(name, GROWTH)
    everything = json.dumps([trial.steps for trial in TRIALS])
    for parameter, field in step_class(name).parameters().model_fields.items():
        inner = (mark for part in get_args(field.annotation) for mark in get_args(part))
        for mark in (*field.metadata, *inner):
            if isinstance(mark, OneOf) and parameter in ("search", "criterion", "learner"):
                assert [kind for kind in mark.kinds if f'"{kind}"' not in everything] == []
