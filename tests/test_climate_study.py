"""The study of a field's modes, against Xarray and xeofs."""

import re
import sys

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import dimpipe
from workflows.climate import __main__ as climate

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("climate")
    with pytest.MonkeyPatch.context() as patch:
        options = ["--years", "3", "--degrees", "10", "--folder", str(folder)]
        patch.setattr(sys, "argv", ["climate", *options])
        climate.main()
    return folder


def test_the_climate_study_runs_and_agrees_with_xeofs(folder):
    xeofs = pytest.importorskip("xeofs")
    years = [xarray.load_dataarray(path) for path in sorted(folder.glob("*/tas_*.nc"))]
    field = xarray.concat(years, "time").sel(time=slice("1981", None), lat=slice(20, None))
    field = field.astype(float)

    def less_months(values):
        return values.groupby("time.month") - values.groupby("time.month").mean()

    # A joint fit's slope is that between the two anomalies (Frisch and Waugh, 1933).
    days = less_months((field.time - field.time[0]).dt.days)
    anomalies = less_months(field) - days * (less_months(field) * days).sum("time") / (days @ days)
    model = xeofs.single.EOF(6, use_coslat=True, solver="full")
    model.fit(anomalies.drop_vars("month"), "time")
    rotated = xeofs.single.EOFRotator(6, rtol=1e-14, max_iter=5000).fit(model)

    modes = xarray.load_dataset(folder / "modes.nc")
    assert_allclose(modes.explained_variance_ratio, rotated.explained_variance_ratio(), rtol=1e-4)
    signs = np.sign((modes.components * rotated.components()).sum(["lat", "lon"]))
    assert abs(modes.components * signs - rotated.components()).max() < 1e-4
    assert abs(modes.scores * signs - rotated.scores()).max() < 1e-3 * modes.scores.std()

    dimpipe.export(folder / "modes", folder / "rebuilt.nc", "reconstruction", components=2)
    rebuilt = xarray.load_dataarray(folder / "rebuilt.nc").sel(lat=field.lat)
    leading = rotated.inverse_transform(rotated.scores().sel(mode=[1, 2]))
    assert (rebuilt.name, rebuilt.units, rebuilt.shape) == ("tas", "K", field.shape)
    assert abs(rebuilt - (field - anomalies + leading)).max() < 5e-3


def test_the_report_has_each_map_beside_its_time_series(folder):
    page = (folder / "modes/report.html").read_text()
    shares = xarray.load_dataset(folder / "modes.nc").explained_variance_ratio.values
    expected = [
        title
        for at, share in enumerate(shares)
        for title in (f"pca{at}: {share:.1%} of the variance", f"pca{at} over time")
    ]
    assert re.findall("<h3>(pca.*)</h3>", page) == expected
    assert page.count('class="ramp') == page.count("lat (degrees north)") == 6
    assert ">1981-01<" in page and ">pca0</text>" in page[: page.index("Cumulative variance")]


@pytest.mark.parametrize(
    ("steps", "share"), [([], 0.780), ([{"regress_out": "time.month"}], 0.226)]
)
def test_the_first_mode_of_air_temperature(steps, share, reference_data, tmp_path):
    steps = [*steps, {"weight": "coslat"}, {"pca": {"n_components": 1}}]
    job = {"input": str(reference_data / "air_temperature.zarr"), "steps": steps}
    pca = dimpipe.load(dimpipe.run(job | {"output": tmp_path / "air"}))[-1]
    assert pca.explained_variance_ratio_[0] == pytest.approx(share, abs=5e-4)
