"""Principal components of genotypes, beside both methods of Debian's `plink2`.

Install `libopenblas0-pthread` with it: on Debian's reference BLAS, it is needlessly slow.
"""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import Case, Input, Measure, Outcome
from benchmarks.contestants import JOBS, Command, Script
from benchmarks.genotypes import MISSING, allele_counts, write_bed
from benchmarks.process import execute

SAMPLES, VARIANTS, COMPONENTS = 5000, 100_000, 10
MAX_MISSING, MIN_MAF = 0.05, 0.01
STEPS = [
    {"filter_columns": {"max_missing": MAX_MISSING, "min_maf": MIN_MAF}},
    "impute",
    {"standardize": {"scale": "binomial"}},
    {"pca": {"n_components": COMPONENTS}},
]


def _write(populations: int, folder: Path, scale: float) -> None:
    """The oracle is the whole relationship matrix, summed in float64."""
    from scipy.sparse.linalg import eigsh

    variants = round(VARIANTS * scale)
    write_bed(folder / "x.bed", SAMPLES, variants, populations)
    gram, kept = np.zeros((SAMPLES, SAMPLES)), 0
    bands = allele_counts(SAMPLES, variants, populations)
    while some := [band for _, band in zip(range(10), bands, strict=False)]:
        counts = np.concatenate(some)
        called = counts != MISSING
        p = (counts * called).sum(axis=1) / (2 * called.sum(axis=1))
        good = ((~called).mean(axis=1) <= MAX_MISSING) & (np.minimum(p, 1 - p) >= MIN_MAF)
        p = p[good, None].astype(np.float32)
        z = called[good] * (counts[good] - 2 * p) / np.sqrt(2 * p * (1 - p))
        gram += z.T @ z
        kept += len(z)
    np.save(folder / "eigenvalues.npy", np.sort(eigsh(gram / kept, COMPONENTS)[0])[::-1])


def _error(outcome: Outcome, folder: Path) -> float:
    found = outcome.answer
    if not isinstance(found, np.ndarray):
        found = found.singular_values_**2 / found.n_features_in_
    return np.abs(found / np.load(folder / "eigenvalues.npy") - 1).max()


def _plink(method: str, folder: Path, output: Path) -> Outcome:
    options = ["--geno", MAX_MISSING, "--maf", MIN_MAF, "--pca", COMPONENTS, method]
    options += ["--threads", JOBS, "--out", output / "plink"]
    seconds, peak = execute("plink2", "--bfile", folder / "x", *options)
    return Outcome(np.loadtxt(output / "plink.eigenval"), {"run": seconds}, peak=peak)


def _case(name: str, populations: int) -> Case:
    title = f"{SAMPLES:,} x {VARIANTS:,} `.bed` of {populations} populations, 1% missing"
    contestants = [
        Command("dimpipe", {"steps": STEPS, "memory": "1GB"}, "x.bed"),
        Script("`plink2 --pca meanimpute`", partial(_plink, "meanimpute")),
        Script("`plink2 --pca approx`", partial(_plink, "approx")),
    ]
    data = Input(name, title, partial(_write, populations))
    return Case(name, "Genotypes to 10 components", data, Measure("Error", _error), contestants)


# With three populations, eight of the components are noise, in which iteration is slowest.
CASES = [_case("plink", 26), _case("plink-noise", 3)]
