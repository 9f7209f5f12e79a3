"""Results that earlier releases stored open whole, and give the rows that they gave then."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import dimpipe
from dimpipe.job.config.job import load_job
from dimpipe.job.inspection import describe
from dimpipe.registry import STEPS
from dimpipe.result.folder import check_integrity
from dimpipe.result.manifest import FORMAT_VERSION

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))


def results_in(archive):
    with tarfile.open(archive) as members:
        paths = [Path(name) for name in members.getnames()]
    return [path.name for path in paths if path.parent == Path("results")]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for archive in ARCHIVES:
        with tarfile.open(archive) as members:
            members.extractall(folder / archive.name, filter="data")
    return folder


def assert_exports(result, what, expected, folder):
    dimpipe.export(result, folder / expected.name, what)
    # Rows are computed again, perhaps on another processor; the other tables are only copied.
    tolerance = 1e-5 if expected.stem == "applied" else 1e-14
    found, then = pd.read_csv(folder / expected.name), pd.read_csv(expected)
    assert_frame_equal(found, then, rtol=tolerance, atol=tolerance / 10, check_dtype=False)


def assert_holds_what_was_stored(step, group):
    parameters = dict(group.attrs)
    learned = parameters.pop("dimpipe")["learned"]
    assert step.saved_parameters().keys() >= parameters.keys()
    assert step.learned().keys() >= set(learned)
    for name, array in group.arrays():
        if name in learned and array.size:
            assert_array_equal(step.learned()[name], np.asarray(array[...]).tolist())


@pytest.mark.parametrize(
    ("archive", "name"), [(path.name, name) for path in ARCHIVES for name in results_in(path)]
)
def test_a_stored_result_reads_as_it_did(unpacked, archive, name, tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked / archive)
    result, expected = Path("results", name), Path("expected", name)
    manifest = json.loads((result / "run.json").read_text())
    check_integrity(result, manifest)
    load_job(manifest["job"])

    pipeline = dimpipe.load(result)
    assert list(pipeline.named_steps) == [step["name"] for step in manifest["steps"]]
    for key, step in pipeline.named_steps.items():
        assert_holds_what_was_stored(step, zarr.open_group(result / "model.zarr", mode="r")[key])
    assert pipeline[-1].findings()

    source = manifest["job"]["input"]
    new = source | {"path": f"new/{source['path']}", "where": {}}
    if (expected / "applied.npy").exists():
        then = np.load(expected / "applied.npy")
    else:
        then = pd.read_csv(expected / "applied.csv")[pipeline.get_feature_names_out()]
    assert_allclose(pipeline.transform(dimpipe.read(**new)).to_numpy(), then, rtol=1e-5, atol=1e-6)
    applied = dimpipe.apply(result, new["path"], tmp_path / "applied")
    for table in expected.glob("*.csv"):
        of, what = (applied, "rows") if table.stem == "applied" else (result, table.stem)
        assert_exports(of, what, table, tmp_path)
    for table in expected.glob("*.parquet"):
        step = None if table.stem == "rows" else table.stem
        dimpipe.export(result, tmp_path / table.name, step=step)
        assert pq.read_table(tmp_path / table.name).equals(pq.read_table(table))

    described = describe(str(result), {})
    for line in (expected / "inspect.txt").read_text().splitlines():
        assert line.partition("  ")[2].strip() in described


@pytest.mark.parametrize("archive", [path.name for path in ARCHIVES])
def test_stored_rows_of_apply_still_export(unpacked, archive, tmp_path):
    applied = unpacked / archive / "applied/prepared"
    assert_exports(applied, "rows", unpacked / archive / "expected/prepared/applied.csv", tmp_path)
    assert "12 rows x 3 columns" in describe(str(applied), {})


def test_every_step_and_the_current_format_have_a_stored_result(unpacked):
    manifests = [json.loads(path.read_text()) for path in unpacked.glob("*/results/*/run.json")]
    assert {step["name"] for one in manifests for step in one["steps"]} >= set(STEPS)
    assert {one["format_version"] for one in manifests} == set(range(1, FORMAT_VERSION + 1))
