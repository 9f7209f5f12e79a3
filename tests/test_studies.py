"""Every study in `workflows/` runs at a small size."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import loadmat, savemat
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

from dimpipe.base.step import Role
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import PerClass
from dimpipe.learners.target import Target
from dimpipe.registry import STEPS, step_class
from workflows.faces import __main__ as faces
from workflows.methods import __main__ as methods

ROOT = Path(__file__).parents[1]
STUDIES = {file.parent.name for file in ROOT.glob("workflows/[a-z]*/*.*")}


@pytest.mark.parametrize("study", sorted(STUDIES))
def test_a_study_has_a_test_that_runs_it(study):
    tests = (file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    assert any(f"def test_the_{study}_study_runs" in text for text in tests)


def test_the_out_of_core_study_runs(tmp_path):
    study = [sys.executable, "-m", "workflows.out_of_core", "--rows", "20000", "--folder", tmp_path]
    assert "20,000 rows x 32 columns" in subprocess.check_output(study, cwd=ROOT, text=True)


def recognised(path, folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["faces", str(path), "--output", str(folder / "out")])
    faces.main()
    report = (folder / "out/report.html").read_text()
    assert "Rows recognised against pca.n_components" in report and "<img" in report
    return pd.read_csv(folder / "out/evaluation.csv").correct.tolist()


def counts(x, y, tested, most):
    pca = PCA(most, svd_solver="full").fit(x[~tested])
    scores = (pca.transform(x)[:, :size] for size in range(1, most + 1))
    model = KNeighborsClassifier(1)
    return [
        np.sum(model.fit(one[~tested], y[~tested]).predict(one[tested]) == y[tested])
        for one in scores
    ]


def test_each_count_on_the_yale_faces_is_scikit_learns(reference_data, tmp_path, monkeypatch):
    yale = loadmat(reference_data / "Yale.mat")
    x, y = yale["X"].astype(float), yale["Y"].ravel()
    labels = Labels("X", len(y), Target(y - 1, np.unique(y)), None, 0)
    tested = PerClass(per_class=3).folds(labels).testing(0)
    assert (tested.sum(), (~tested).sum()) == (45, 120)
    found = recognised(reference_data / "Yale.mat", tmp_path, monkeypatch)
    assert found == counts(x, y, tested, 100)


def test_fisherfaces_beat_eigenfaces_on_the_yale_faces(reference_data, tmp_path, monkeypatch):
    path, out = reference_data / "Yale.mat", tmp_path / "fisher"
    monkeypatch.setattr(sys, "argv", ["faces", str(path), "--fisherfaces", "--output", str(out)])
    faces.main()
    found = pd.read_csv(out / "evaluation.csv").correct
    assert len(found) == 14 and found.iloc[-1] > max(recognised(path, tmp_path, monkeypatch))


def test_the_faces_study_runs_on_folders_of_images(tmp_path, monkeypatch):
    x, y = (part[:60] for part in load_digits(return_X_y=True))
    for at, (row, person) in enumerate(zip(x, y, strict=True)):
        (folder := tmp_path / f"people/p{person}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.reshape(8, 8).astype(np.uint8)).save(folder / f"{at}.png")
    x, y = x[np.argsort(y, kind="stable")], np.sort(y)
    tested = (
        PerClass(per_class=3).folds(Labels("X", 60, Target(y, np.unique(y)), None, 0)).testing(0)
    )
    assert recognised(tmp_path / "people", tmp_path, monkeypatch)[:25] == counts(x, y, tested, 25)


def test_the_faces_study_runs_on_a_file_that_holds_its_own_split(tmp_path, monkeypatch):
    x, y = (part[:90] for part in load_digits(return_X_y=True))
    tested = np.arange(90) >= 40
    arrays = {"train_fea": x[:40].T, "test_fea": x[40:].T}
    savemat(tmp_path / "split.mat", arrays | {"train_label": y[:40], "test_label": y[40:, None]})
    assert recognised(tmp_path / "split.mat", tmp_path, monkeypatch) == counts(x, y, tested, 40)


def test_the_methods_study_runs_every_reduction_of_the_guide(tmp_path, monkeypatch, capsys):
    x, y = (part[:150] for part in load_digits(return_X_y=True))
    np.savez(tmp_path / "digits.npz", x=x[:, 16:40], y=y)
    options = ["--output", str(tmp_path / "out"), "--folds", "2"]
    job = methods.JOB.read_text().replace(
        "example:digits", "{path: digits.npz, array: x, target: y}"
    )
    (tmp_path / "job.yaml").write_text(job)
    monkeypatch.setattr(methods, "JOB", tmp_path / "job.yaml")
    monkeypatch.setattr(sys, "argv", ["methods", *options])
    methods.main()
    guide = (ROOT / "docs/guide/choosing.md").read_text()
    reductions = {name for name in STEPS if step_class(name).role in (Role.REDUCES, Role.SELECTS)}
    for table in (capsys.readouterr().out, guide):
        assert set(re.findall(r"^\| `(\w+)` \| \d", table, re.M)) == reductions
