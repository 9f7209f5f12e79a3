import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA

import dimpipe
from tests.oracles import store, with_spectrum

X = with_spectrum(300, 10) + 3


@pytest.fixture
def job(command):
    store("x.zarr", X, (64, 10))
    Path("job.yaml").write_text("input: x.zarr\nsteps:\n- pca: {n_components: 3}\noutput: out\n")
    return "job.yaml"


def test_the_starter_job_runs_and_its_result_opens_without_dimpipe(command):
    assert command("init", "study/job.yaml").status == 0
    assert command("init", "study/job.yaml").status == 2
    printed = command("run", "study/job.yaml")
    assert printed.status == 0 and "40 components with 95.1% of the variance" in printed.out
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = xarray.open_zarr("study/results/digits/data.zarr")
        model = xarray.open_zarr("study/results/digits/model.zarr", group="pca")
    assert data.X.shape == (1797, 40) and data.column[0] == "pca0"
    assert_array_equal(data.target, load_digits().target)
    assert_allclose(data.X.var("row", ddof=1), model.explained_variance)
    assert model.attrs["n_components"] == 0.95
    assert "40 components" in command("inspect", "study/results/digits").out


def test_a_run_gives_scikit_learns_rows_in_the_passes_that_plan_said(command, job):
    assert "passes  2" in command("plan", job).out
    assert not Path("out").exists()
    assert command("run", job).status == 0
    assert_allclose(zarr.open_array("out/data.zarr/X")[:], PCA(3).fit_transform(X), atol=1e-10)
    manifest = json.loads(Path("out/run.json").read_text())
    assert manifest["passes"] == 2 and 0 < manifest["steps"][0]["error_estimate"] < 1e-9
    assert manifest["job"]["steps"][0]["pca"]["solver"] == "auto"


def test_apply_centres_new_rows_with_the_training_mean(command, job):
    command("run", job)
    np.save("new.npy", new := X[:40] + 100)
    assert command("apply", "out", "new.npy", "applied", "--memory", "20GB").status == 0
    assert_allclose(zarr.open_array("applied/data.zarr/X")[:], PCA(3).fit(X).transform(new))
    assert_allclose(dimpipe.load("out").transform(new), PCA(3).fit(X).transform(new))
    assert "Already done" in command("apply", "out", "new.npy", "applied").out


def test_apply_refuses_other_columns_and_leaves_nothing(command, job):
    command("run", job)
    np.save("new.npy", X[:, :4])
    printed = command("apply", "out", "new.npy", "deep/applied")
    assert printed.status == 2 and "new.npy has 4 features, but PCA is expecting 10" in printed.err
    assert not Path("deep").exists()


@pytest.mark.parametrize("change", ["steps=[covariance]", "output.rows=false"])
def test_a_model_alone_takes_one_pass_and_writes_no_rows(command, job, change):
    assert "1 pass," in command("run", job, "--set", change).out
    assert not Path("out/data.zarr").exists()


@pytest.mark.parametrize("source", ["first", "first/data.zarr"])
def test_one_result_is_the_input_of_another(command, source):
    dimpipe.run({"input": "example:wine", "steps": ["pca"], "evaluate": True, "output": "first"})
    second = dimpipe.run({"input": source, "steps": ["svd"], "output": "second"})
    assert_array_equal(dimpipe.read(second.path).target, load_wine().target)


def test_a_file_whose_name_is_not_valid_text_gives_a_result(command, job):
    np.save(name := os.fsdecode(b"caf\xe9.npy"), X)
    printed = command("run", job, "--set", "input=caf*.npy")
    assert printed.status == 0 and "caf" in printed.out
    assert json.loads(Path("out/run.json").read_text())["input"]["name"] == name


def test_what_is_not_a_whole_result_is_told_apart(command, job):
    command("run", job)
    assert "a part of one. Give out." in command("export", "out/data.zarr", "rows.csv").err
    Path("cut/.dimpipe-unfinished").mkdir(parents=True)
    assert "its run was cut off" in command("inspect", "cut").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml cannot be read"),
        (["run", "job.yaml", "--set", "input=y.zarr"], 'Did you mean "x.zarr"?'),
        (["run", "job.yaml", "--set", "input=example:digit"], 'Did you mean "example:digits"?'),
        (["plan", "job.yaml", "--set", "pca.n_components=11"], "at most 10"),
        (["plan", "job.yaml", "--set", "memory=50MB"], 'Set "memory: '),
        (["apply", "x.zarr", "x.zarr", "new"], "x.zarr is not a finished result"),
        (["apply", "job.yaml", "x.zarr", "new"], "job.yaml is not a finished result: it is a file"),
        (["plan", "job.yaml", "--memory", "50MB"], 'Set "memory: '),
        (["run", "job.yaml", "--set", "whiten=true"], 'Did you mean "pca.whiten"?'),
        (["inspect", "x.zarr", "--set", "target=y"], 'Did you mean "input.target"?'),
        (["run", "job.yaml", "--set", "output=rows.csv"], "output is a folder, not a file"),
        (["export", "out", "rows.csv", "--vector", "v"], "only for .parquet"),
        (["steps", "pcb"], 'Did you mean "pca"?'),
    ],
)
def test_a_fault_of_the_user_exits_2_with_one_message(command, job, arguments, message):
    printed = command(*arguments)
    assert printed.status == 2 and message in printed.err and printed.err.count("\n") == 1
    assert not Path("out").exists()


def test_inspect_steps_and_schema_describe(command, job):
    assert "300 rows x 10 columns, float64" in command("inspect", "x.zarr").out
    assert "n_components" in command("steps").out
    assert "steps" in json.loads(command("schema").out)["properties"]


def test_help_imports_nothing_heavy():
    code = "import sys, dimpipe.cli; sys.exit(bool({'numpy', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_plan_for_ten_terabytes_needs_only_metadata(command, job):
    zarr.create_array("huge.zarr", shape=(5 * 10**9, 512), chunks=(16_384, 512), dtype="f4")
    printed = command("plan", job, "--set", "input=huge.zarr", "--set", "memory=1GB")
    assert printed.status == 0 and "10.2 TB" in printed.out and "passes  2" in printed.out


@pytest.mark.parametrize("extra", ["s3", "http"])
def test_a_store_whose_extra_is_missing_gives_the_install_command(command, monkeypatch, extra):
    def not_installed(*arguments, **options):
        raise ImportError

    monkeypatch.setattr("upath.UPath", not_installed)
    refused = command("inspect", f"{extra}://127.0.0.1/x.csv")
    assert refused.status == 2 and f'pip install "dimpipe[{extra}]"' in refused.err
