"""Published and independently recomputed values for real data, each read from its own format."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dimpipe

ITEMS = {"from": "A1", "to": "O5"}

RATIOS = [
    ("Yale.mat", {"target": "Y"}, [0.1942174, 0.1350778, 0.1145686]),
    ("ORL.mat", {}, [0.2386676, 0.1420933, 0.0785666]),
    ("COIL20.mat", {"array": "X"}, [0.2798645, 0.1441817, 0.0821646]),
    ("colon.mat", {"target": "Y"}, [0.3999207, 0.0781926, 0.0582641]),
    ("lung_small.mat", {}, [0.2787222, 0.0923487, 0.0569317]),
    ("testfile15.mat", {"array": "x_10_10"}, [0.3182754, 0.2596472, 0.1594719]),
    ("sonar.csv", {"target": -1}, [0.3197115, 0.2038306, 0.0855582]),
    ("ionosphere.csv", {}, [0.3134426, 0.1227159, 0.0747532]),
    ("winequality-red.csv", {"target": "quality"}, [0.9465770, 0.0483683, 0.0025892]),
    ("foetal_ecg.dat", {"id": 0}, [0.9497341, 0.0405648, 0.0079304]),
    ("filtered_feature_bc_matrix", {}, [0.4371096, 0.0943386, 0.0362055]),
    ("sst_ndjfm_anom.nc", {}, [0.4600997, 0.1317273, 0.0758773]),
    ("air_temperature.zarr", {}, [0.7968353, 0.0270206, 0.0222654]),
    ("sf-airbnb-clean.parquet", {}, [0.7226211, 0.2358068, 0.0377349]),
]
CORRELATION_EIGENVALUES = [
    ("decathlon.csv", {"exclude": ["Classement", "Points"]}, [3.2719055, 1.7371310, 1.4049167]),
    ("USArrests.csv", {}, np.square([1.5748783, 0.9948694, 0.5971291])),
    ("winequality-red.csv", {"target": "quality"}, [3.0991324, 1.9259097, 1.5505435]),
    ("sf-airbnb-clean.parquet", {}, [7.7936876, 3.7927431, 3.0122690]),
]
PCA = {"pca": {"n_components": 3}}


@pytest.fixture
def fitted(reference_data, tmp_path):
    def fit(file, options, *steps):
        job = {"input": {"path": str(reference_data / file), **options}, "steps": steps}
        (tmp_path / "job.yaml").write_text(json.dumps(job | {"output": "out"}))
        return dimpipe.load(dimpipe.run(tmp_path / "job.yaml"))[-1]

    return fit


@pytest.mark.parametrize(("file", "options", "ratios"), RATIOS, ids=[one[0] for one in RATIOS])
def test_explained_variance_ratios(fitted, file, options, ratios):
    assert_allclose(fitted(file, options, PCA).explained_variance_ratio_, ratios, atol=6e-8)


@pytest.mark.parametrize(("file", "options", "values"), CORRELATION_EIGENVALUES)
def test_correlation_eigenvalues(fitted, file, options, values):
    assert_allclose(
        fitted(file, options, "standardize", PCA).explained_variance_, values, atol=2e-7
    )


def test_the_variances_of_the_pancreas_cells(fitted):
    pca = fitted("pancreas_50obs_preprocessed.h5ad", {"target": "n_counts"}, PCA)
    assert_allclose(pca.explained_variance_, [37.0124546, 10.1244227, 5.9044119], atol=1e-6)


def test_air_temperature_is_in_kelvin_with_times_for_ids(fitted, tmp_path):
    pca = fitted("air_temperature.zarr", {}, PCA)
    assert_allclose(pca.explained_variance_, [86542.960, 2934.662, 2418.209], atol=6e-4)
    assert_allclose(pca.mean_.mean(), 281.255037, atol=1e-6)
    assert pca.grid.unflatten(pca.components_).shape == (3, 25, 53)
    assert dimpipe.read(tmp_path / "out/data.zarr").ids[1] == "2013-01-01T06:00:00"


def test_madelon_has_twenty_columns_that_correlate(fitted):
    correlation = fitted("madelon.mat", {"target": "Y"}, "covariance").correlation_
    related = np.flatnonzero((np.abs(correlation) > 0.5).sum(axis=0) > 1)
    assert len(related) == 20 and related[:4].tolist() == [28, 48, 64, 105]


def test_a_gap_costs_a_row_only_in_a_column_that_is_used(reference_data):
    complete = {"drop_incomplete_rows": True}
    assert dimpipe.read(reference_data / "bfi.csv", columns=ITEMS, **complete).shape == (2436, 25)
    pupils = dimpipe.read(reference_data / "HolzingerSwineford1939.csv", columns="x*", **complete)
    assert pupils.shape == (301, 9) and pupils.ids[:2].tolist() == [1, 2]


def test_sea_temperatures_weighted_by_area(fitted):
    pca = fitted("sst_ndjfm_anom.nc", {}, {"weight": "coslat"}, PCA)
    assert_allclose(pca.explained_variance_ratio_[0], 0.4898629, atol=6e-8)


@pytest.mark.parametrize(
    ("file", "columns", "factors", "published"),
    [
        ("bfi.csv", ITEMS, 5, [0.830, 0.576, 0.466, 0.691, 0.512]),
        ("HolzingerSwineford1939.csv", "x*", 3, [0.513, 0.749, 0.543, 0.279, 0.243]),
    ],
)
def test_uniquenesses(fitted, file, columns, factors, published):
    options = {"columns": columns, "drop_incomplete_rows": True}
    analysis = fitted(file, options, {"factor_analysis": {"n_components": factors}})
    assert_allclose(analysis.uniquenesses_[:5], published, atol=6e-4)
