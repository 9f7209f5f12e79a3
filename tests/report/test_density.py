import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import dimpipe
from dimpipe.report import density
from dimpipe.report.figures import PALETTE
from dimpipe.storage.zarr import writing


@pytest.mark.parametrize("role", [{"target": "kind"}, {"keep": ["kind"]}], ids=["target", "kept"])
def test_every_row_is_drawn_in_the_colour_of_its_label(tmp_path, monkeypatch, role):
    monkeypatch.setattr(writing, "CHUNK_BYTES", 24_000)
    x = np.random.default_rng(0).normal(size=(9000, 2)) * [2, 1]
    x[-1] = 60, 0
    kinds = np.repeat(["common", "lone"], [8999, 1])
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": kinds}).to_csv(
        tmp_path / "x.csv", index=False
    )
    job = {"input": {"path": str(tmp_path / "x.csv"), **role}, "output": str(tmp_path / "out")}
    result = dimpipe.run(job | {"steps": [{"pca": {"n_components": 2}}]})
    page = (result.path / "report.html").read_text()
    assert "All 9,000 rows" in page and "</i>lone<" in page and "Coloured by " in page
    [encoded] = re.findall('<image [^>]*base64,([^"]*)"', page)
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))
    left, right = (half[half[..., 3] > 0] for half in np.array_split(pixels, 2, axis=1))
    assert {f"#{bytes(pixel[:3]).hex()}" for pixel in left} == {PALETTE[0]}
    assert [f"#{bytes(pixel[:3]).hex()}" for pixel in right] == [PALETTE[1]]
    assert right[0, 3] == left[:, 3].min() < left[:, 3].max()


def test_workers_draw_a_long_result_alike(tmp_path, monkeypatch):
    monkeypatch.setattr("dimpipe.engine.rows.CHUNK_BYTES", 24_000)
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(9000, 2)) * [2, 1], columns=["a", "b"])
    table.assign(kind=np.repeat(["x", "y", "z"], 3000)).to_parquet(tmp_path / "x.parquet")
    job = {"input": {"path": str(tmp_path / "x.parquet"), "target": "kind"}, "steps": ["pca"]}

    def picture(name, **sections):
        result = dimpipe.run(job | {"output": str(tmp_path / name)} | sections)
        [encoded] = re.findall(
            '<image [^>]*base64,([^"]*)"', (result.path / "report.html").read_text()
        )
        return encoded

    short = picture("short")
    monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 1000)
    assert picture("threads") == short
    monkeypatch.delattr(density, "_bands")  # only the workers have it now
    assert picture("workers", cluster={"local": {"workers": 2, "cores": 1}}) == short
