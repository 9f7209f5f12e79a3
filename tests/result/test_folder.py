import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import dimpipe
from dimpipe import DimpipeError
from dimpipe.result.folder import ResultFolder
from dimpipe.result.manifest import find_manifest
from tests.oracles import store, with_spectrum

X = with_spectrum(60, 5)
JOB = {"input": "data/x.zarr", "steps": [{"pca": {"n_components": 2}}], "output": "out"}
OTHER = {"pca.n_components": 3}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store("data/x.zarr", X, (20, 5))


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_finished_job_is_not_run_again():
    assert not dimpipe.run(JOB).reused
    before = contents()
    again = dimpipe.run(JOB, {"memory": "20GB", "input": Path("data/x.zarr").absolute()})
    assert again.reused and "Already done" in str(again)
    assert contents() == before
    assert not dimpipe.run(JOB, overwrite=True).reused


@pytest.mark.parametrize("change", ["job", "input", "result"])
def test_a_finished_result_is_replaced_only_on_request(change):
    dimpipe.run(JOB)
    Path("out/notes.txt").write_text("mine")
    if change == "input":
        store("data/x.zarr", X * 2, (20, 5))
    if change == "result":
        shutil.rmtree("out/data.zarr")
    overrides, before = OTHER if change == "job" else {}, contents()
    with pytest.raises(DimpipeError, match="Add --overwrite"):
        dimpipe.run(JOB, overrides)
    assert contents() == before
    dimpipe.run(JOB, overrides, overwrite=True)
    assert Path("out/notes.txt").read_text() == "mine"
    assert dimpipe.run(JOB, overrides).reused


def test_a_failed_overwrite_leaves_the_old_result_whole():
    dimpipe.run(JOB)
    before = contents("out")
    store("data/x.zarr", np.where(X[50, 1] == X, np.nan, X), (20, 5))
    with pytest.raises(DimpipeError, match="row 50, column 1"):
        dimpipe.run(JOB, overwrite=True)
    assert contents("out") == before


@pytest.mark.parametrize("moves", range(4))
def test_a_replacement_that_was_cut_off_is_finished_by_the_next_run(moves, monkeypatch):
    dimpipe.run(JOB)
    draft = ResultFolder(Path("out"), []).draft
    replace, left = Path.replace, iter(range(moves))

    def replace_until_cut_off(path, target):
        if find_manifest(draft) and next(left, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_cut_off)
        dimpipe.run(JOB, OTHER, overwrite=True)
    assert dimpipe.run(JOB, OTHER).reused
    assert dimpipe.read("out/data.zarr").shape[1] == dimpipe.load("out")[0].n_components_ == 3


def test_rows_of_an_old_result_do_not_outlive_it():
    dimpipe.run(JOB)
    dimpipe.run(JOB, {"output.rows": False}, overwrite=True)
    assert not Path("out/data.zarr").exists()


@pytest.mark.parametrize(
    "output", ["data/x.zarr", "data/x.zarr/out", "data", ".", "link", "mine", "mine/run.json"]
)
def test_the_input_and_other_peoples_folders_are_never_touched(output):
    Path("mine").mkdir()
    Path("mine/run.json").write_text("{}")
    Path("link").symlink_to("data/x.zarr")
    before = contents()
    with pytest.raises(DimpipeError, match=r"overlaps the input|not a dimpipe result|is a file"):
        dimpipe.run(JOB, {"output": output}, overwrite=True)
    assert contents() == before


def test_apply_does_not_write_over_its_model():
    dimpipe.run(JOB)
    with pytest.raises(DimpipeError, match="overlaps"):
        dimpipe.apply("out", "data/x.zarr", "out", overwrite=True)


@pytest.mark.parametrize("fault", [None, errno.ENOSYS, errno.ENOLCK])
def test_a_second_writer_is_refused_even_on_a_disk_without_locks(fault, monkeypatch):
    def unsupported(*_):
        raise OSError(fault, "no locks")

    if fault:
        monkeypatch.setattr("fcntl.flock", unsupported)
    folder = ResultFolder(Path("out"), [])
    with folder.writing():
        with pytest.raises(DimpipeError, match="Another run is writing"):
            dimpipe.run(JOB)
        assert folder.work.exists()
    assert not dimpipe.run(JOB).reused


@pytest.mark.parametrize("chunk", ["components/c/0/0", "n_components/c", "solver/c"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"other bytes")])
def test_a_damaged_model_is_named(chunk, harm):
    dimpipe.run(JOB)
    harm(Path("out/model.zarr/pca", chunk))
    with pytest.raises(
        DimpipeError, match=f"{chunk.split('/')[0]}: chunk c.* is (missing|damaged)"
    ):
        dimpipe.load("out")


def test_a_newer_format_asks_for_an_upgrade():
    manifest = dimpipe.run(JOB).manifest
    Path("out/run.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(DimpipeError, match="Upgrade dimpipe"):
        dimpipe.load("out")


def test_a_result_that_has_lost_a_chunk_is_not_called_done():
    dimpipe.run(JOB)
    Path("out/data.zarr/X/c/0/0").unlink()
    with pytest.raises(DimpipeError, match=r"X: chunk c/0/0 is missing.*Add --overwrite"):
        dimpipe.run(JOB)
    assert np.isnan(zarr.open_array("out/data.zarr/X")[0]).all()


def test_a_damaged_manifest_is_called_that():
    dimpipe.run(JOB)
    Path("out/run.json").write_text('{"format')
    with pytest.raises(DimpipeError, match=r"run\.json is damaged"):
        dimpipe.run(JOB, overwrite=True)
