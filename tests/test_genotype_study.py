"""The job of docs/guide/genotypes.md, against `plink2` and against dense NumPy."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import open_bed, to_bed
from numpy.testing import assert_allclose, assert_array_equal

import dimpipe
from benchmarks.genotypes import write_bed
from dimpipe import DimpipeError
from dimpipe.data.dataset import Dataset
from dimpipe.data.row_edits import Filling
from dimpipe.io.genotypes import plink
from dimpipe.stats import correlated
from dimpipe.storage.source import Axis

FILTER = {"filter_columns": {"max_missing": 0.03, "min_maf": 0.05}}
STEPS = [FILTER, "impute", {"standardize": {"scale": "binomial"}}, {"pca": {"n_components": 4}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    write_bed(folder / "x.bed", 203, 3000, populations=5)
    dimpipe.run(job(folder, folder / "model"))
    return folder


def job(folder, output, steps=STEPS):
    return {"input": str(folder / "x.bed"), "steps": steps, "output": str(output)}


def table(path):
    return pd.read_csv(path, sep="\t", index_col=[0, 1])


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")
def test_the_exports_are_plinks_own_and_plink_reads_them(folder, tmp_path):
    def plink2(options):
        command = ["plink2", "--bfile", folder / "x", "--memory", "640", *options.split()]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    plink2("--geno 0.03 --maf 0.05 --pca 4 meanimpute --write-snplist")
    kept = (tmp_path / "plink2.snplist").read_text().split()
    assert dimpipe.load(folder / "model")["pca"].feature_names_in_.tolist() == kept
    for ending in ("eigenval", "eigenvec"):
        dimpipe.export(folder / "model", tmp_path / f"ours.{ending}")
    values = (np.loadtxt(tmp_path / f"{name}.eigenval") for name in ("ours", "plink2"))
    assert_allclose(*values, rtol=1e-5)
    ours, theirs = table(tmp_path / "ours.eigenvec"), table(tmp_path / "plink2.eigenvec")
    pd.testing.assert_frame_equal(ours * np.sign((ours * theirs).sum()), theirs, atol=1e-5)
    plink2("--covar ours.eigenvec --write-covar")
    pd.testing.assert_frame_equal(table(tmp_path / "plink2.cov"), ours, atol=1e-6)


def test_one_pass_serves_three_steps_and_pca_reads_by_columns(folder, tmp_path):
    plan = dimpipe.plan(job(folder, tmp_path / "out"))
    assert [step.passes for step in plan.steps.values()] == [1, 0, 0, 2]
    assert "by columns" in plan.steps["pca"].method
    assert dimpipe.run(job(folder, tmp_path / "out")).manifest["passes"] == plan.passes


@pytest.mark.parametrize("impute", [{}, {"strategy": "constant", "fill_value": 0.7}])
@pytest.mark.parametrize("first", [[], [FILTER], [{"filter_rows": {"max_missing": 0.011}}, FILTER]])
def test_sums_of_calls_teach_what_the_floats_do(folder, tmp_path, first, impute):
    steps = [*first, {"impute": impute}, "standardize"]
    with open_bed(folder / "x.bed") as bed:
        np.save(tmp_path / "x.npy", bed.read())
    floats = job(folder, tmp_path / "floats", steps) | {"input": str(tmp_path / "x.npy")}
    ours, theirs = (
        dimpipe.load(dimpipe.run(one)) for one in (job(folder, tmp_path / "calls", steps), floats)
    )
    assert_array_equal(ours["impute"].n_missing_, theirs["impute"].n_missing_)
    assert_allclose(ours[-1].mean_, theirs[-1].mean_, atol=1e-12)
    assert_allclose(ours[-1].var_, theirs[-1].var_, atol=1e-12)


def test_people_with_few_calls_are_counted_and_least_squares_keeps_them_in_place(folder, tmp_path):
    with open_bed(folder / "x.bed") as bed:
        calls, about = bed.read(), bed.properties
    calls[:40][np.random.default_rng(0).random((40, 3000)) < 0.6] = np.nan
    # The new file counts the other allele.
    about |= {"allele_1": about["allele_2"], "allele_2": about["allele_1"]}
    to_bed(tmp_path / "new.bed", 2 - calls, about)
    dimpipe.export(folder / "model", tmp_path / "old.eigenvec")
    old = table(tmp_path / "old.eigenvec")[:40].to_numpy()
    for least_squares, slope in [(False, 0.4), (True, 1)]:
        path = tmp_path / f"{least_squares}.eigenvec"
        done = dimpipe.apply(
            folder / "model", tmp_path / "new.bed", path, least_squares=least_squares
        )
        assert "missing in 40 of 203 rows" in str(done)
        assert ("--least-squares" in str(done)) != least_squares
        new = table(path)[:40].to_numpy()
        assert np.sum(new * old) / np.sum(old**2) == pytest.approx(slope, abs=0.03)


def test_an_eigenvec_has_the_ids_of_the_fam_even_if_they_repeat(tmp_path):
    ids = {"fid": list("aabb"), "iid": list("1212")}
    to_bed(tmp_path / "x.bed", np.eye(4, dtype=np.float32), ids)
    model = dimpipe.run(job(tmp_path, tmp_path / "model", [{"pca": {"n_components": 2}}]))
    dimpipe.export(model, tmp_path / "x.eigenvec")
    assert list(table(tmp_path / "x.eigenvec").index) == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]
    applied = dimpipe.apply(model, tmp_path / "x.bed", tmp_path / "applied")
    with pytest.raises(DimpipeError, match="is for a fitted pca"):
        dimpipe.export(applied, tmp_path / "applied.eigenvec")


def test_the_genotypes_study_runs(tmp_path):
    sizes = ["--samples", "100", "--variants", "500", "--folder", tmp_path]
    study = [sys.executable, "-m", "workflows.genotypes", *sizes]
    subprocess.run(study, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    assert table(tmp_path / "cohort.eigenvec").shape == (100, 10)


@pytest.mark.parametrize("solver", ["gram", "randomized"])
def test_a_bed_that_fills_its_own_gaps_gives_the_dense_answer(tmp_path, monkeypatch, solver):
    """It does so only for over a thousand samples."""
    write_bed(tmp_path / "x.bed", 1031, 1300, populations=5)
    monkeypatch.setattr(plink, "_SLAB_BYTES", 5000)
    monkeypatch.setattr(Filling, "__call__", None)
    monkeypatch.setattr(Dataset, "axes", (Axis.COLUMNS,))
    rows, columns = np.arange(1031) % 9 > 0, np.flatnonzero(np.arange(1300) % 200 < 150)
    with open_bed(tmp_path / "x.bed") as bed:
        x = bed.read(dtype=float)[rows][:, columns]
    x = np.nan_to_num(x - np.nanmean(x, axis=0))[:, 5:]
    data = dimpipe.read(tmp_path / "x.bed").select_rows(rows).select_columns(columns)
    data = dimpipe.Impute().fit_transform(data).select_columns(range(5, len(columns)))
    fitted = dimpipe.PCA(3, solver=solver, save_moments=False).fit(data)
    assert_allclose(fitted.singular_values_**2, np.linalg.eigvalsh(x @ x.T)[:-4:-1], rtol=1e-4)
    assert_allclose(
        fitted.components_ @ x.T @ x, (fitted.components_.T * fitted.singular_values_**2).T, atol=5
    )


@pytest.mark.parametrize("variants", [150, 400])
@pytest.mark.parametrize("bits", [False, True])
def test_linked_variants_go_as_pandas_correlates_them(
    small_blocks, monkeypatch, folder, variants, bits
):
    monkeypatch.setattr(correlated, "_LEAST_FOR_BITS", 0 if bits else np.inf)
    data = dimpipe.read(folder / "x.bed").select_columns(range(variants))
    support = dimpipe.FilterColumns(max_correlation=0.45, window=7).fit(data).support_[:300]
    with open_bed(folder / "x.bed") as bed:
        linked = pd.DataFrame(bed.read()[:, : len(support)]).corr().abs().to_numpy() > 0.45
    kept = []
    for at in range(len(support)):
        kept += [] if any(linked[at, one] for one in kept if at - one <= 7) else [at]
    assert np.flatnonzero(support).tolist() == kept
