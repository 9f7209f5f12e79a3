"""An input that changes, between runs or during one; and outputs that would become input."""

import hashlib
import json
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import dimpipe
from dimpipe import DimpipeError
from dimpipe.result import atomic
from tests.oracles import store, with_spectrum

X = with_spectrum(60, 4)
CHANGED = "has changed since. Add --overwrite"

pytestmark = pytest.mark.usefixtures("command")


def job_on(source, **keys):
    return {"input": source, "steps": [{"pca": {"n_components": 2}}], "output": "out", **keys}


def table(path, x=X):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame(x, columns=list("abcd"))
    (frame.to_csv if path.endswith("csv") else frame.to_parquet)(path, index=False)


def before_writing(monkeypatch, module, action):
    """Does something after a command has opened its input, just before it writes the rows."""
    owner = import_module(f"dimpipe.job.{module}")
    save = owner.save_rows

    def act_and_save(*arguments, **options):
        action()
        return save(*arguments, **options)

    monkeypatch.setattr(owner, "save_rows", act_and_save)


def rewrite_a_chunk():
    zarr.open_array("x.zarr")[40:] = 100 * X[40:]


def test_a_change_during_a_run_is_refused_and_the_old_result_stays(monkeypatch):
    store("x.zarr", X, (20, 4))
    dimpipe.run(job_on("x.zarr"))
    old = Path("out/run.json").read_bytes()
    before_writing(monkeypatch, "run", rewrite_a_chunk)
    with pytest.raises(DimpipeError, match=r"x\.zarr changed while it was being read"):
        dimpipe.run(job_on("x.zarr"), overwrite=True)
    assert Path("out/run.json").read_bytes() == old
    assert not Path("out/.dimpipe-unfinished").exists()


@pytest.mark.parametrize("output", ["new", "new.csv", "new.zarr"])
def test_apply_and_convert_refuse_a_change_too(output, monkeypatch):
    store("x.zarr", X, (20, 4))
    dimpipe.run(job_on("x.zarr"))
    converts = output.endswith(".zarr")
    before_writing(monkeypatch, "convert" if converts else "apply", rewrite_a_chunk)
    with pytest.raises(DimpipeError, match="changed while it was being read"):
        (dimpipe.convert if converts else partial(dimpipe.apply, "out"))("x.zarr", output)
    assert sorted(os.listdir()) == ["out", "x.zarr"]


def test_what_a_run_does_not_read_may_change_meanwhile(monkeypatch):
    table("d/1.parquet")
    Path("d/slurm-1.out").write_text("started")

    def arrive():
        table("d/2.parquet")
        Path("d/slurm-1.out").write_text("started, and going on")

    before_writing(monkeypatch, "run", arrive)
    assert dimpipe.run(job_on("d")).manifest["output_shape"] == [60, 2]
    with pytest.raises(DimpipeError, match=CHANGED):
        dimpipe.run(job_on("d"))


@pytest.mark.parametrize("path", ["d", "d/*/*.parquet", "d/*"])
def test_renaming_a_folder_is_a_change_but_coming_by_a_link_is_not(path):
    table("d/label=a/p.parquet")
    table("d/label=b/p.parquet", -X)
    Path("link").symlink_to(Path.cwd())
    dimpipe.run(job_on({"path": path, "target": "label"}))
    assert dimpipe.run(job_on({"path": f"link/{path}", "target": "label"})).reused
    Path("d/label=b").rename("d/label=c")
    with pytest.raises(DimpipeError, match=CHANGED):
        dimpipe.run(job_on({"path": path, "target": "label"}))


def hdf5(path, source):
    """A file whose X is these values, a link, or made of the X of the file with this name."""
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        if not isinstance(source, str):
            file["X"] = source
        elif "%b" in source:
            endless = (h5py.h5s.UNLIMITED, 4)
            space, layout = (
                h5py.h5s.create_simple(X.shape, endless),
                h5py.h5p.create(h5py.h5p.DATASET_CREATE),
            )
            space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (60, 1), X.shape)
            layout.set_virtual(space, source.encode(), b"X", h5py.h5s.create_simple(X.shape))
            h5py.h5d.create(file.id, b"X", h5py.h5t.NATIVE_DOUBLE, space, layout)
        else:
            layout = h5py.VirtualLayout(X.shape, "f8")
            layout[:] = h5py.VirtualSource(source, "X", X.shape)
            file.create_virtual_dataset("X", layout)


@pytest.mark.parametrize(
    ("path", "file", "source"),
    [
        ("d", "d/x.h5", "../0.h5"),
        ("d/x.nc", "d/x.nc", "../0.h5"),
        ("d/x.h5", "d/x.h5", "../middle.h5"),
        ("d/x.h5", "d/x.h5", "../%b.h5"),
        ("d", "d/x.h5", h5py.ExternalLink("../middle.h5", "X")),
    ],
)
def test_a_file_behind_an_hdf5_file_is_part_of_the_input(path, file, source):
    hdf5("0.h5", X)
    hdf5("middle.h5", "0.h5")
    hdf5(file, source)
    dimpipe.run(job_on(path))
    assert dimpipe.run(job_on(path)).reused
    hdf5("0.h5", 2 * X)
    with pytest.raises(DimpipeError, match=CHANGED):
        dimpipe.run(job_on(path))


class Handler(SimpleHTTPRequestHandler):
    """Under /tagged/ it sends an ETag and no time, under /bare/ neither; /secret/ is withheld."""

    def send_head(self):
        if "/secret/" in self.path and ("/c/1/" in self.path or self.path.endswith(".npy")):
            return self.send_error(403)
        return super().send_head()

    def send_header(self, name, value):
        if name != "Last-Modified":
            super().send_header(name, value)
        elif self.path.startswith("/tagged/"):
            contents = Path(self.translate_path(self.path)).read_bytes()
            super().send_header("ETag", hashlib.sha256(contents).hexdigest())

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    for folder in ("tagged", "bare", "secret"):
        store(f"{folder}/x.zarr", X, (20, 4))
        np.save(f"{folder}/x.npy", X)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_new_file_behind_a_web_address_is_a_change(web):
    job = job_on(f"{web}/tagged/x.npy")
    dimpipe.run(job)
    assert dimpipe.run(job).reused
    np.save("tagged/x.npy", 2 * X)
    with pytest.raises(DimpipeError, match=CHANGED):
        dimpipe.run(job)


@pytest.mark.parametrize("name", ["bare/x.npy", "tagged/x.zarr"])
def test_what_a_server_does_not_show_is_not_called_unchanged(web, name):
    dimpipe.run(job_on(f"{web}/{name}"))
    with pytest.raises(DimpipeError, match=f"does not show whether {web}/{name} has changed"):
        dimpipe.run(job_on(f"{web}/{name}"))


def test_nor_is_work_on_it_resumed(web, monkeypatch):
    def stop():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_writing(patch, "run", stop)
        dimpipe.run(job_on(f"{web}/bare/x.zarr"))
    zarr.open_array("bare/x.zarr")[:] = X + 5
    dimpipe.run(job_on(f"{web}/bare/x.zarr"))
    np.testing.assert_allclose(dimpipe.load("out")[0].mean_, X.mean(axis=0) + 5)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_refusal_names_the_address_and_the_remedy(web, name, command):
    Path("job.yaml").write_text(json.dumps(job_on(f"{web}/secret/{name}")))
    printed = command("run", "job.yaml")
    assert printed.status == 2
    assert f"{web}/secret/{name}" in printed.err and "ask the owner for the right" in printed.err


@pytest.mark.parametrize("pattern", ["d/**/*.csv", "d/*/*.csv", "d/*", "*/**/*.csv"])
@pytest.mark.parametrize("start", [dimpipe.run, dimpipe.plan])
def test_an_output_that_the_pattern_would_match_is_refused_at_once(pattern, start):
    table("d/a/p.csv")
    with pytest.raises(DimpipeError, match=r"d/results overlaps the input .* would match"):
        start(job_on(pattern, output="d/results", evaluate=True))


def test_an_output_beside_the_matches_is_accepted_every_time():
    table("d/p.csv")
    job = job_on("d/**/*.csv", output="d/results")
    assert [dimpipe.run(job).reused for _ in range(2)] == [False, True]
    with pytest.raises(DimpipeError, match=r"would match new\.csv"):
        dimpipe.apply("d/results", "d/*.csv", "d/new.csv")


def test_the_next_export_clears_what_a_killed_one_left(monkeypatch):
    dimpipe.run(job_on("example:wine"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process clears nothing
        with atomic.atomic_path(Path("x/r.csv")) as draft:
            draft.write_text("half")
            with pytest.raises(DimpipeError, match="Another run is writing"):
                dimpipe.export("out", "x/r.csv")
            raise KeyboardInterrupt
    assert draft.read_text() == "half"
    dimpipe.export("out", "x/r.csv")
    assert os.listdir("x") == ["r.csv"]


@pytest.mark.parametrize(
    "keys", [{"steps": ["log1p"] * 100_000}, {"compare": {str(at): ["pca"] for at in range(1001)}}]
)
def test_an_endless_job_is_refused(keys):
    with pytest.raises(DimpipeError, match="steps, and may have 1,000"):
        dimpipe.plan({"input": "example:wine", "output": "out", **keys})
