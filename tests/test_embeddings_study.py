"""From Parquet shards of float16 vectors to shorter ones, against Faiss."""

import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import dimpipe
from workflows.embeddings import shards
from workflows.embeddings.__main__ import JOB

ROWS, WIDTH, SHORT = 2500, 48, 8


def vectors_in(path):
    return np.stack(pq.read_table(path)["embedding"].to_numpy())


def by_faiss(rows, whiten, like):
    """The rows' scores, with the signs of the given ones."""
    pca = pytest.importorskip("faiss").PCAMatrix(WIDTH, SHORT, -0.5 if whiten else 0)
    pca.train(rows.astype(np.float32))
    scores = pca.apply(rows.astype(np.float32))
    # Faiss whitens to sums of squares of 1, and not to variances.
    scores *= np.sqrt(len(rows) - 1) if whiten else 1
    return scores * np.sign(np.vecdot(scores, like, axis=0))


@pytest.mark.parametrize("whiten", [False, True])
def test_shards_and_projections_are_those_of_faiss(command, tmp_path, monkeypatch, whiten):
    monkeypatch.setattr(shards, "SHARD_ROWS", 1000)
    monkeypatch.setattr("dimpipe.io.parquet.lists._FEWEST_PAGED_CELLS", 0)
    shards.write_shards(tmp_path / "old", ROWS, WIDTH)
    shards.write_shards(tmp_path / "new", 700, WIDTH, first=ROWS)
    changes = {"input.path": "old/*.parquet", "pca.n_components": SHORT, "pca.whiten": whiten}
    dimpipe.run(JOB, changes | {"output": "out"})
    dimpipe.export("out", "short.parquet/", vector="embedding", dtype="float16")
    given, short = pq.read_table("old"), vectors_in("short.parquet")
    for name in ("id", "source"):
        assert pq.read_table("short.parquet")[name].to_pylist() == given[name].to_pylist()
    assert short.dtype == np.float16
    assert_allclose(short, by_faiss(vectors_in("old"), whiten, short), rtol=1e-3, atol=1e-3)

    dimpipe.update("out", "new/*.parquet", "updated")
    dimpipe.export("updated", "p.npz", "projection")
    dimpipe.apply("updated", "new/*.parquet", "more.parquet/", vector="embedding", dtype="float16")
    every = np.concatenate([vectors_in("old"), vectors_in("new")])
    with np.load("p.npz") as saved:
        served = every @ saved["matrix"] + saved["offset"]
    assert_allclose(served, by_faiss(every, whiten, served), atol=1e-3)
    assert_allclose(vectors_in("more.parquet"), served[ROWS:], rtol=1e-3, atol=1e-5)
    assert pq.read_table("more.parquet").column_names == ["id", "source", "embedding"]


def test_the_embeddings_study_runs(tmp_path):
    study = [sys.executable, "-m", "workflows.embeddings", "--rows", "1000", "--folder", tmp_path]
    subprocess.run(study, cwd=JOB.parents[2], check=True)
    with np.load(tmp_path / "projection.npz") as saved:
        served = vectors_in(tmp_path / "shards") @ saved["matrix"] + saved["offset"]
    assert_allclose(vectors_in(tmp_path / "short.parquet"), served, rtol=1e-3, atol=1e-4)
    assert dimpipe.load(tmp_path / "updated")[-1].n_samples_ == 1100
