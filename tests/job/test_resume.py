"""A run that is cut off, in any way and at any moment, carries on to the same result."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import dimpipe
from dimpipe.engine import journal, rows
from dimpipe.job.versions import named_modules, versions
from tests.oracles import store, with_spectrum
from tests.processes import Background, dimpipe_process, require, stored_arrays


@pytest.fixture(scope="module")
def uninterrupted(long_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    with Background(folder, long_job | {"output": "out"}) as run:
        run.finish()
    return stored_arrays(folder / "out"), manifest(folder)


def manifest(folder):
    return json.loads((folder / "out/run.json").read_text())


def test_killed_at_twenty_random_moments(long_job, uninterrupted, tmp_path):
    arrays, whole = uninterrupted
    moments, kills, resumed = random.Random(0), 0, 0
    lock = tmp_path / "out/.dimpipe-unfinished/lock"
    while True:
        with Background(tmp_path, long_job | {"output": "out"}) as run:
            holding = lambda: any(Path(file.path) == lock for file in run.open_files())  # noqa: E731
            # Half of the moments count from the start, and half from the first saved work.
            if kills < 20 and run.wait_until(run.has_progress if kills % 2 else holding):
                time.sleep(moments.uniform(0, 0.5 * whole["seconds"]))
                if run.kill():
                    kills += 1
                    continue
            run.finish()
        assert stored_arrays(tmp_path / "out") == arrays
        assert sorted(os.listdir(tmp_path / "out")) == sorted([*whole["entries"], "run.json"])
        resumed += manifest(tmp_path)["resumed_passes"]
        if kills == 20:
            break
        shutil.rmtree(tmp_path / "out")
    assert resumed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_our_place_and_more_memory_is_no_change(
    number, long_job, uninterrupted, tmp_path
):
    arrays, whole = uninterrupted
    with Background(tmp_path, long_job | {"output": "out"}) as run:
        run.wait_for_progress()
        run.process.send_signal(number)
        assert "The same command carries on" in run.finish(status=1)
    assert not (tmp_path / "out/run.json").exists()
    with Background(tmp_path, long_job | {"output": "out", "memory": "3GB"}) as run:
        assert "earlier run" in run.finish()
    assert stored_arrays(tmp_path / "out") == arrays
    assert manifest(tmp_path)["passes"] < whole["passes"]


def test_a_second_run_is_refused_while_the_first_lives(long_job, uninterrupted, tmp_path):
    with Background(tmp_path, long_job | {"output": "out"}) as run:
        run.wait_for_progress()
        run.process.suspend()
        second = dimpipe_process("run", tmp_path / "job.yaml")
        run.process.resume()
        run.finish()
    assert second.returncode == 2 and "Another run is writing" in second.stderr
    assert stored_arrays(tmp_path / "out") == uninterrupted[0]


X = with_spectrum(900, 6)
JOB = {"input": "x.zarr", "steps": [{"pca": {"n_components": 2}}], "output": "out"}


@pytest.fixture
def cut_off(tmp_path, monkeypatch, small_blocks):
    """A run stopped while it wrote its rows. Gives the list of later writes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(journal, "_WORTHWHILE_RATE", float("inf"))
    store("x.zarr", X, (50, 6))
    write, writes = rows._write_bands, []

    def counted(array, blocks):
        if len(writes) == 5 and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt
        writes.append(write(array, blocks))

    monkeypatch.setattr(rows, "_write_bands", counted)
    with dimpipe.settings(threads=1):
        with pytest.raises(KeyboardInterrupt):
            dimpipe.run(JOB)
        writes.clear()
        yield writes


def draft_chunks():
    return sorted(Path("out/.dimpipe-unfinished/result/data.zarr/X/c").glob("*/0"))


def test_written_chunks_are_kept_and_damaged_ones_written_again(cut_off):
    damaged, truncated, *sound = draft_chunks()
    damaged.write_bytes(b"\x01" + damaged.read_bytes()[1:])
    truncated.write_bytes(b"")
    inodes = {chunk.stat().st_ino for chunk in sound}
    assert dimpipe.run(JOB).manifest["passes"] == 1
    assert inodes < {chunk.stat().st_ino for chunk in Path("out/data.zarr/X/c").glob("*/0")}
    dimpipe.run(JOB, {"output": "fresh"})
    assert stored_arrays("out") == stored_arrays("fresh")


@pytest.mark.parametrize("change", ["job", "input"])
def test_nothing_stale_is_used(cut_off, change):
    if change == "input":
        store("x.zarr", X[::-1] * 2, (50, 6))
    overrides = {"pca.whiten": change == "job"}
    assert dimpipe.run(JOB, overrides).manifest["resumed_passes"] == 0
    dimpipe.run(JOB, overrides | {"output": "fresh"})
    assert stored_arrays("out") == stored_arrays("fresh")


@pytest.mark.parametrize(
    "typo", [{"pca.n_components": 999}, {"input": "example:digitz"}, {"memory": "10MB"}]
)
def test_a_refused_command_costs_no_saved_work(cut_off, typo):
    chunks = draft_chunks()
    with pytest.raises(dimpipe.DimpipeError):
        dimpipe.run(JOB, typo)
    assert draft_chunks() == chunks
    assert dimpipe.run(JOB).manifest["resumed_passes"] == 2


@pytest.mark.parametrize("part", ["source_digest", "versions", "named_modules"])
def test_work_done_by_other_code_is_not_used(cut_off, part, monkeypatch):
    later = versions() | {"numpy": "later"}
    monkeypatch.setattr(f"dimpipe.job.context.{part}", lambda *_: later)
    assert dimpipe.run(JOB).manifest["resumed_passes"] == 0


def test_editing_a_learners_module_is_noticed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    job = {"steps": [{"select_wrapper": {"learner": {"estimator": {"class": "mine.Model"}}}}]}
    (tmp_path / "mine.py").write_text("class Model: ...")
    before = list(named_modules(job))
    (tmp_path / "mine.py").write_text("class Model: depth = 2")
    assert list(named_modules(job)) != before


@pytest.fixture
def small_disk(tmp_path):
    require("mount", "umount", root=True)
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "test", disk]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_loses_nothing(small_disk, command):
    store("x.zarr", with_spectrum(20_000, 20), (1000, 20))
    Path("job.yaml").write_text(json.dumps(JOB | {"output": "disk/out"}))
    assert command("run", "job.yaml").status == 0
    before = stored_arrays("disk/out")
    larger = ["run", "job.yaml", "--overwrite", "--set", "pca.n_components=20"]
    printed = command(*larger)
    assert printed.status == 1 and "disk/out: the disk is full" in printed.err
    assert stored_arrays("disk/out") == before and dimpipe.load("disk/out")[0].n_components_ == 2
    subprocess.run(["mount", "-o", "remount,size=20m", small_disk], check=True)
    assert command(*larger).status == 0
    assert dimpipe.read("disk/out/data.zarr").to_numpy().shape == (20_000, 20)
