"""Stores small results of every step, and what this dimpipe reads from them, in one archive.

Run `python -m tests.result.stored.make` for each release that changes what is stored.
"""

import contextlib
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import xarray

import dimpipe
from dimpipe.errors import JobError
from dimpipe.job.inspection import describe
from dimpipe.result.manifest import FORMAT_VERSION

TABLE = {"path": "table.csv", "id": "name", "target": "kind", "groups": "batch"}
GAPS = TABLE | {"path": "gaps.csv", "missing_values": [-99]}
TYPED = {"path": "typed.parquet", "id": "name", "target": "kind", "categorical": "auto"}
TYPED |= {"keep": ["day", "seen", "note"], "exclude": "exposure"}
TWO, THREE = {"n_components": 2}, {"n_features": 3}

JOBS = {
    "prepared": {
        "input": GAPS,
        "steps": [
            {"impute": {"strategy": "median"}},
            "log1p",
            "normalize",
            "standardize",
            {"weight": {"weights": {"a": 2, "d": 0.5}}},
            "covariance",
            {"pca": {"n_components": 3, "whiten": True}},
        ],
        "evaluate": {"learner": "lda", "cv": 3},
    },
    "sweep": {"steps": ["standardize", "pca"], "sweep": {"pca.n_components": {"from": 1, "to": 4}}},
    "nested": {
        "steps": ["select_filter"],
        "sweep": {"select_filter.n_features": [1, 2]},
        "evaluate": {"nested": True, "repeats": 2, "cv": 2},
    },
    "compare": {
        "compare": {"axes": [{"svd": TWO}], "columns": [{"select_filter": THREE}]},
        "evaluate": {"learner": "knn", "test": 0.25},
    },
    "maps": {"input": "maps.zarr", "steps": [{"weight": "coslat"}, {"pca": TWO}]},
    "anomalies": {"input": TYPED, "steps": [{"regress_out": ["day", "b"]}, {"pca": TWO}]},
    "rotated": {"steps": [{"pca": TWO | {"rotation": "promax", "whiten": True}}]},
    "counted": {"steps": ["standardize", {"pca": {"n_components": "auto", "rotation": "varimax"}}]},
    "moments": {
        "input": TYPED,
        "steps": ["standardize", "covariance", {"pca": TWO | {"save_moments": True}}],
    },
    "sparse_svd": {"input": "counts.npz", "steps": [{"svd": TWO}], "output": {"rows": False}},
    "sparse_kernel": {"input": "counts.npz", "steps": [{"kernel_pca": TWO | {"kernel": "cosine"}}]},
    "kernel": {"steps": [{"kernel_pca": TWO | {"n_landmarks": 30}}]},
    "indefinite_kernel": {"steps": ["standardize", {"kernel_pca": TWO | {"kernel": "sigmoid"}}]},
    "isomap": {"steps": [{"isomap": {"n_landmarks": 30}}]},
    "lle": {"steps": ["lle"]},
    "ltsa": {"steps": [{"lle": {"method": "ltsa"}}]},
    "umap": {"steps": [{"umap": {"metric": "cosine"}}]},
    "laplacian": {"steps": [{"laplacian_eigenmaps": {"weights": "heat", "max_rows": 60}}]},
    "nmf": {"steps": [{"nmf": TWO | {"alpha_W": 0.01, "l1_ratio": 0.5}}]},
    "factors": {"steps": [{"factor_analysis": TWO | {"rotation": "promax"}}]},
    "ica": {"steps": [{"ica": TWO}]},
    "lda": {"steps": ["lda"]},
    "pls": {"steps": ["pls"]},
    "pls_of_two": {"input": TABLE | {"target": ["e", "f"], "exclude": "kind"}, "steps": ["pls"]},
    "filter": {"steps": [{"select_filter": THREE | {"criterion": "mrmr"}}]},
    "wrapper": {"steps": [{"select_wrapper": THREE | {"learner": {"knn": {"n_neighbors": 3}}}}]},
    "embedded": {"steps": [{"select_embedded": THREE}]},
    "rfe": {"steps": [{"select_embedded": THREE | {"method": "rfe"}}]},
    "boruta": {"steps": [{"select_embedded": THREE | {"method": "boruta"}}]},
    "sparse_rows": {"input": "counts.npz", "steps": ["log1p"]},
    "originals": {"input": TYPED, "steps": [{"select_filter": THREE | {"include": ["room", "n"]}}]},
    "mixed": {
        "input": TYPED | {"weights": "exposure", "where": {"day": {"to": "2024-02"}}},
        "steps": ["standardize", {"pca": TWO}],
        "output": {"rows": ["standardize", "pca"]},
    },
    "cells": {
        "input": "genes.npz",
        "steps": [
            {"normalize": {"target_sum": "median"}},
            "log1p",
            {"select_filter": THREE | {"criterion": "seurat_v3"}},
            {"weight": "idf"},
            {"standardize": {"clip": 2}},
        ],
    },
    "filtered": {
        "input": "counts.npz",
        "steps": [{"filter_rows": {"min_nonzero": 3}}, {"filter_columns": {"min_nonzero": 40}}],
    },
}


def write_inputs(folder: Path, rows: int, seed: int) -> None:
    """Two hidden causes and some noise, as tables of three kinds, maps and sparse counts."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    causes = random.random((rows, 2))
    mixing = np.array([[3, 2, 2, 0, 0, 1], [0, 1, 0, 3, 2, 2]])
    x = np.round(causes @ mixing + random.random((rows, 6)), 3)
    table = pd.DataFrame(x, columns=list("abcdef")).assign(
        name=[f"r{row}" for row in range(rows)],
        kind=np.where(causes[:, 0] > 0.5, "high", "low"),
        batch=np.arange(rows) // 4,
    )
    table.to_csv(folder / "table.csv", index=False)
    table.assign(b=table.b.mask(table.index % 7 == 0, -99)).to_csv(folder / "gaps.csv", index=False)
    days = pd.Series(pd.date_range("2024-01-01", periods=rows))
    table.drop(columns="batch").assign(
        room=pd.Categorical.from_codes(np.arange(rows) % 4 - 1, ["flat", "house", "tent"]),
        n=random.integers(0, 9, rows, np.int16),
        exposure=1 + causes[:, 1],
        day=days.dt.date,
        seen=days.dt.tz_localize("Europe/Oslo").mask(days.index % 5 == 0),
        note=table.name.mask(table.index % 3 == 0),
    ).to_parquet(folder / "typed.parquet")
    scipy.sparse.save_npz(folder / "counts.npz", scipy.sparse.csr_array(np.floor(x / 1.5)))
    genes = random.poisson(np.tile(x, 5) * np.geomspace(0.1, 3, 30))
    scipy.sparse.save_npz(folder / "genes.npz", scipy.sparse.csr_array(genes))
    places = {"lat": [0.0, 60.0], "lon": [10.0, 20.0, 30.0]}
    maps = {"heat": (("time", "lat", "lon"), x.reshape(rows, 2, 3).astype("float32"))}
    xarray.Dataset(maps, places).to_zarr(folder / "maps.zarr", consolidated=False)


def store(name: str, job: dict) -> None:
    """The result, and under `expected/` whatever the commands make of it."""
    result, expected = f"results/{name}", Path("expected", name)
    job = {"input": TABLE} | job | {"output": job.get("output", {}) | {"path": result}}
    source = dimpipe.run(job).manifest["job"]["input"]["path"]
    applied = dimpipe.apply(result, f"new/{source}", f"applied/{name}")
    dimpipe.export(applied, expected / "applied.csv")
    dimpipe.export(applied, expected / "applied.npy")
    for step in job["output"].get("rows") or ():
        dimpipe.export(result, expected / f"{step}.parquet", step=step)
    if source.endswith(".parquet"):
        dimpipe.export(result, expected / "rows.parquet")
    for what in ("rows", "loadings", "variance", "features"):
        with contextlib.suppress(JobError):  # it has no such table
            dimpipe.export(result, expected / f"{what}.csv", what)
    (expected / "inspect.txt").write_text(describe(result, {}))


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    path = Path(__file__).with_name(f"format-{FORMAT_VERSION}-dimpipe-{dimpipe.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs(Path(), rows=80, seed=0)
        write_inputs(Path("new"), rows=12, seed=1)
        for name, job in JOBS.items():
            store(name, job)
        with tarfile.open(path, "x:xz") as archive:
            for part in ("new", "results", "applied/prepared", "expected"):
                archive.add(part, filter=anonymous)


if __name__ == "__main__":
    main()
