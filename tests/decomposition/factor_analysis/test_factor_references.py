"""Jobs on real tables give what R's `factanal` published, and what FastICA finds."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

import dimpipe


@pytest.fixture
def run(command, reference_data):
    def run(file, step, **options):
        source = {"path": str(reference_data / file), **options}
        Path("job.yaml").write_text(json.dumps({"input": source, "steps": [step], "output": "out"}))
        printed = command("run", "job.yaml")
        assert printed.status == 0, printed.err
        return printed.out

    return run


def test_holzinger_and_swineford(run):
    tests = [f"x{number}" for number in range(1, 10)]
    step = {"factor_analysis": {"n_components": 3}}
    assert "chi-square 22.38 on 12 " in run("HolzingerSwineford1939.csv", step, columns=tests)
    published = [0.513, 0.749, 0.543, 0.279, 0.243, 0.305, 0.502, 0.469, 0.543]
    assert_allclose(dimpipe.load("out")[-1].uniquenesses_, published, atol=5e-4)


def test_big_five_inventory(run):
    options = {"exclude": ["gender", "education", "age"], "drop_incomplete_rows": True}
    summary = run("bfi.csv", {"factor_analysis": {"n_components": 5}}, **options)
    assert "chi-square 1,490.59 on 185 " in summary
    published = [0.830, 0.576, 0.466, 0.691, 0.512]
    assert_allclose(dimpipe.load("out")[-1].uniquenesses_[:5], published, atol=5e-4)


def test_the_decathlon_prints_its_events_grouped_by_factor(run):
    step = {"factor_analysis": {"n_components": 3, "rotation": "varimax"}}
    summary = run("decathlon.csv", step, exclude=["Classement", "Points"])
    events = re.findall(r"^ +(\S.*?)  +-?0\.\d\d .* 0\.\d{3}$", summary, re.MULTILINE)
    assert set(events[:4]) == {"100m", "400m", "110m H", "Longueur"}
    assert set(events[4:8]) == {"Poids", "Disque", "Javelot", "Hauteur"}
    assert events[8:] == ["1500m", "Perche"]


def rows_between_beats(source):
    energy = source**2 - np.mean(source**2)
    return max(range(60, 210), key=lambda lag: energy[lag:] @ energy[:-lag])


def test_ica_finds_the_foetal_heartbeat(run):
    run("foetal_ecg.dat", "ica", exclude=[0])
    periods = np.array([rows_between_beats(one) for one in zarr.open("out/data.zarr/X")[:].T])
    kurtosis = dimpipe.load("out")[-1].kurtosis_
    foetal, maternal = kurtosis[abs(periods - 112) <= 2], kurtosis[abs(periods - 186) <= 3]
    assert_allclose(np.sort(foetal)[-2:], [2.5, 7.1], atol=0.1)
    assert_allclose(np.sort(maternal)[-2:], [26, 27], atol=0.5)
