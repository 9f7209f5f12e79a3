"""Data frames of any library, the labels that `fit` takes, and the wording of errors in Python."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline

import dimpipe
from dimpipe import DimpipeError

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.normal(size=(120, 4)) * [4, 3, 2, 1], columns=list("abcd"))
Y, GROUPS = (FRAME.b > 0).to_numpy(int), np.arange(120) // 10


def polars(frame):
    return pytest.importorskip("polars").from_arrow(pa.Table.from_pandas(frame))


LIBRARIES = {
    "pandas": lambda frame: frame,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
    "arrow": pa.Table.from_pandas,
    "polars": polars,
    "lazy polars": lambda frame: polars(frame).lazy(),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_frames_are_matched_by_name(library):
    make = LIBRARIES[library]
    fitted = dimpipe.PCA(2).fit(make(FRAME))
    rows = fitted.transform(make(FRAME.assign(note="text").iloc[:, ::-1]))
    assert fitted.feature_names_in_.tolist() == list("abcd")
    assert_allclose(np.asarray(rows), PCA(2).fit_transform(FRAME), atol=1e-9)
    with pytest.raises(DimpipeError, match=r'column "note".*categorical="auto"'):
        dimpipe.PCA(2).fit(make(FRAME.assign(note="text")))


@pytest.mark.parametrize("numbers", [[900, 950, 1000, 1050], [0.5, 1, 2, 3], [0, 1, 2, 3]], ids=str)
def test_columns_named_by_numbers_are_matched_too(numbers):
    frame = FRAME.set_axis(numbers, axis=1)
    fitted = dimpipe.PCA(2).fit(frame)
    for given in (frame.iloc[:, ::-1], frame.to_numpy()):
        assert_allclose(fitted.transform(given), PCA(2).fit_transform(FRAME), atol=1e-9)


def test_some_numbered_columns_are_found_in_a_frame_that_has_all():
    frame = FRAME.set_axis(range(4), axis=1)
    fitted = dimpipe.PCA(2).fit(frame[[3, 1, 2]])
    assert_allclose(fitted.transform(frame), PCA(2).fit_transform(frame[[3, 1, 2]]), atol=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_is_read_as_a_table_and_new_ones_are_encoded_alike(library):
    make, frame = LIBRARIES[library], FRAME.assign(kind=np.where(Y, "x", "y"), y=Y)
    data = dimpipe.read(make(frame), target="y", categorical="auto", where={"a": {"from": 0}})
    kept = frame[frame.a >= 0]
    assert_array_equal(data.target, kept.y)
    rows = dimpipe.Standardize(with_std=False).fit(data).transform(make(frame.iloc[:, ::-1]))
    indicators = pd.get_dummies(frame.drop(columns="y")).astype(float)
    assert_allclose(np.asarray(rows), indicators - indicators.loc[kept.index].mean(), atol=1e-12)


def test_groups_and_weights_pass_through_both_pipelines():
    def selector(**options):
        return dimpipe.WrapperSelector("lda", n_features=2, scoring="accuracy", **options)

    weights, noisy = RANDOM.integers(1, 4, 120), Y ^ (RANDOM.random(120) < 0.2)
    labels = {"groups": GROUPS, "sample_weight": weights}
    expected = selector(cv=GroupKFold(3)).fit(FRAME, noisy, **labels).search_score_
    assert expected != selector(cv=GroupKFold(3)).fit(FRAME, noisy, GROUPS).search_score_

    ours = dimpipe.Pipeline([selector(cv=GroupKFold(3))])
    ours.fit_transform(FRAME, noisy, **labels)
    theirs = make_pipeline(selector(cv=GroupKFold(3)), LogisticRegression())
    theirs.fit(FRAME, noisy, **{f"wrapperselector__{key}": one for key, one in labels.items()})
    with sklearn.config_context(enable_metadata_routing=True):
        asking = selector(cv=GroupKFold(3)).set_fit_request(groups=True, sample_weight=True)
        routed = make_pipeline(asking, LogisticRegression().set_fit_request(sample_weight=False))
        routed.fit(FRAME, noisy, **labels)
    assert [one[0].search_score_ for one in (ours, theirs, routed)] == [expected] * 3


def tight_budget():
    with dimpipe.settings(memory="2MB"):
        dimpipe.PCA().fit(FRAME)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: dimpipe.PCA().fit(FRAME.where(FRAME > 0)),
            "Impute step.*rows=True in dimpipe.read",
        ),
        (lambda: dimpipe.FilterSelector().fit(FRAME), r"is None\. Pass y\.$"),
        (lambda: dimpipe.LLE(n_neighbors=2, method="ltsa").fit(FRAME), "Set n_neighbors=4 or more"),
        (tight_budget, r'Set dimpipe.settings\(memory="\d+MB"\)'),
    ],
)
def test_messages_name_keywords(call, words):
    with pytest.raises(DimpipeError, match=words):
        call()
