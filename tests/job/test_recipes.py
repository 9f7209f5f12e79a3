"""`init --data` writes a job that runs, and `plan` foresees a gap that stops one."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import yaml
from bed_reader import to_bed

RANDOM = np.random.default_rng(0)


def suited(command, data, *options):
    """The job, which is in another folder than the data, and the names of its steps."""
    assert command("init", "jobs/first.yaml", "--data", data, *options).status == 0
    job = yaml.safe_load(Path("jobs/first.yaml").read_text())
    ran = command("run", "jobs/first.yaml")
    assert ran.status == 0, ran.err
    return job, [step if isinstance(step, str) else next(iter(step)) for step in job["steps"]]


def table(rows=60):
    frame = pd.DataFrame(RANDOM.normal(size=(rows, 3)), columns=["a", "b", "c"])
    frame.loc[4, "b"] = np.nan
    return frame


def test_a_table_with_gaps_text_and_a_target(command):
    name = "it's #1: {x}.csv"
    table().assign(site=np.resize(["n", "s", "e"], 60), y=np.arange(60) % 2).to_csv(
        name, index=False
    )
    job, steps = suited(command, name, "--set", "input.target=y")
    assert job["input"] == {"path": f"../{name}", "target": "y", "categorical": "auto"}
    assert steps == ["impute", "standardize", "pca"] and job["evaluate"]


def test_an_example_is_data_too(command):
    job, steps = suited(command, "example:wine")
    assert steps == ["standardize", "pca"] and job["input"] == {"path": "example:wine"}


def test_a_bare_matrix_is_taken_to_have_one_unit(command):
    np.save("x.npy", RANDOM.normal(size=(30, 4)))
    job, steps = suited(command, "x.npy")
    assert steps == ["pca"] and job["input"] == {"path": "../x.npy"}


@pytest.mark.parametrize("counts", [True, False])
def test_cells_are_normalized_only_if_they_are_counts(command, counts):
    x = RANDOM.poisson(RANDOM.gamma(1, 1, 40), (80, 40)).astype(np.float32)
    genes = pd.DataFrame(index=["mt-Co1", *(f"g{at}" for at in range(39))])
    x = scipy.sparse.csr_matrix(x if counts else np.log1p(x))
    anndata.AnnData(x, var=genes).write_h5ad("cells.h5ad")
    job, steps = suited(command, "cells.h5ad")
    preparing = ["filter_rows", "filter_columns", "normalize", "log1p"] * counts
    assert steps == [*preparing, "standardize", "pca", "umap"]
    assert ("mt-*" in str(job)) == counts


def test_samples_that_differ_in_their_genes_keep_those_they_share(command):
    for name, width in {"a": 40, "b": 30}.items():
        anndata.AnnData(RANDOM.normal(size=(30, width))).write_h5ad(f"{name}.h5ad")
    assert suited(command, "*.h5ad")[0]["input"] == {"path": "../*.h5ad", "join": "inner"}


@pytest.mark.parametrize(
    ("chromosomes", "left_out"),
    [
        (["2", "X", "MT"], ["X", "MT"]),
        (["chr22", "chrX"], ["chrX"]),
        (["22", "23"], ["23"]),
        (["23", "27", "X"], ["X"]),
        (["X"], None),
    ],
)
def test_genotypes_are_held_to_the_autosomes(command, chromosomes, left_out):
    calls = RANDOM.binomial(2, 0.3, (40, 60)).astype(float)
    to_bed("cohort.bed", calls, {"chromosome": np.resize(chromosomes, 60)})
    where = suited(command, "cohort.bed")[0]["input"].get("where")
    assert where == (left_out and {"chromosome": {"not": left_out}})


def test_genotypes(command):
    calls = RANDOM.binomial(2, 0.3, (40, 200)).astype(float)
    calls[0, 0] = np.nan
    to_bed("cohort.bed", calls)
    assert suited(command, "cohort.bed")[1] == ["filter_columns", "impute", "standardize", "pca"]


def test_genotypes_of_low_coverage_keep_their_better_called_variants(command):
    calls = RANDOM.binomial(2, 0.3, (40, 200)).astype(float)
    calls[RANDOM.random(calls.shape) < 0.6] = np.nan
    to_bed("cohort.bed", calls)
    job, _ = suited(command, "cohort.bed")
    assert 0.5 < job["steps"][0]["filter_columns"]["max_missing"] < 0.7


def test_variable_genes_are_not_chosen_if_too_few_pass_the_filter(command):
    x = np.hstack([RANDOM.poisson(2, (60, 100)), np.zeros((60, 2400))])
    anndata.AnnData(scipy.sparse.csr_matrix(x)).write_h5ad("cells.h5ad")
    assert "select_filter" not in suited(command, "cells.h5ad")[1]


@pytest.mark.parametrize(
    "line", ["init job.yaml --data x.npz", "inspect x.npz", "convert x.npz x.zarr"]
)
def test_a_command_with_no_job_says_how_to_give_an_option_of_the_input(command, line):
    np.savez("x.npz", first=np.eye(5), second=np.eye(5))
    assert "--set input.OPTION=VALUE" in command(*line.split()).err
    assert command(*line.split(), "--set", "input.array=first").status == 0


@pytest.mark.parametrize(("frequency", "seasonal"), [("MS", True), ("YS", False), ("D", False)])
def test_maps_lose_the_seasonal_cycle_if_they_span_several(command, frequency, seasonal):
    time = pd.date_range("2001", periods=48, freq=frequency)
    places = {"time": time, "lat": [10.0, 50.0], "lon": [0.0, 10.0, 20.0]}
    xarray.DataArray(RANDOM.normal(size=(48, 2, 3)), places, name="tas").to_netcdf("tas.nc")
    assert suited(command, "tas.nc")[1] == ["regress_out"] * seasonal + ["weight", "pca"]


def test_no_job_is_written_for_data_that_cannot_be_read(command):
    refused = command("init", "job.yaml", "--data", "absent.csv")
    assert refused.status == 2 and "absent.csv" in refused.err and not Path("job.yaml").exists()


@pytest.mark.parametrize("parsed_whole", [True, False])
def test_a_plan_names_the_gap_that_stops_the_run(command, monkeypatch, parsed_whole):
    if not parsed_whole:
        monkeypatch.setattr("dimpipe.io.request.QUICK_BYTES", 100)
    table(60 if parsed_whole else 150_000).to_csv("x.csv", index=False)
    job = "input: {path: x.csv, exclude: a}\nsteps: [%s]\noutput: out"
    Path("job.yaml").write_text(job % "pca")
    planned = " ".join(command("plan", "job.yaml").out.split())
    assert ("estimated" in planned) != parsed_whole
    assert command("run", "job.yaml").err.partition(". Start")[0] in planned
    Path("job.yaml").write_text(job % "impute, pca")
    assert "would stop" not in command("plan", "job.yaml").out


@pytest.mark.parametrize(
    ("steps", "stops"),
    [
        ("filter_columns: {min_nonzero: 1}, pca", True),
        ("select_filter: {n_features: 3}, pca", True),
        ("select_wrapper", True),
        ("filter_rows: {max_missing: 0}, pca", False),
        ("filter_columns: {min_nonzero: 1}, impute, pca", False),
        ("select_filter", False),
    ],
)
def test_a_plan_warns_of_a_gap_that_passes_the_first_step(command, steps, stops):
    table().assign(y=np.arange(60) % 2).to_csv("x.csv", index=False)
    Path("job.yaml").write_text(f"input: {{path: x.csv, target: y}}\nsteps: [{steps}]\noutput: out")
    assert ("may stop at x.csv, line 6" in command("plan", "job.yaml").out) == stops
    assert command("run", "job.yaml").status == 2 * stops
