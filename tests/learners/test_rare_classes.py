"""Samples, holdouts and folds keep every class."""

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from zarr.codecs import Crc32cCodec, ZstdCodec

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.evaluation.splits import TrainTestSplit
from dimpipe.learners.folds import Labels
from dimpipe.learners.splitters import Holdout, Shuffled
from dimpipe.learners.target import Target
from dimpipe.report.embedding import sample_written
from dimpipe.stats.sampling import draw_stratified

class_sizes = st.lists(st.integers(1, 5) | st.integers(1, 400), min_size=2, max_size=8)


def codes_of(sizes):
    return np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))


def labels_of(codes, groups=None, seed=0):
    return Labels("X", len(codes), Target(codes, np.unique(codes)), groups, seed)


@given(class_sizes, st.integers(1, 600), st.integers(1, 50))
def test_a_sample_has_its_size_and_every_class(sizes, count, floor):
    codes = codes_of(sizes)
    drawn = draw_stratified(codes, count, 0, floor)
    assert len(set(drawn)) == len(drawn) == min(max(count, len(sizes)), len(codes))
    least = max(min(floor, count // (2 * len(sizes))), 1)
    assert (np.bincount(codes[drawn]) >= np.minimum(sizes, least)).all()


def test_common_classes_stay_in_proportion_beside_a_rare_one():
    codes = codes_of([30_000, 10_000, 40])
    assert np.bincount(codes[draw_stratified(codes, 2040, 0, 200)]).tolist() == [1500, 500, 40]


@pytest.mark.filterwarnings("ignore:the columns were chosen on a sample")
def test_a_selector_learns_a_rare_class_from_its_sample():
    y = codes_of([40_000, 30])
    x = np.random.default_rng(1).normal(size=(len(y), 12))
    x[:, [3, 7]] += 2 * y[:, None]
    selector = dimpipe.FilterSelector(n_features=2, max_rows=300).fit(x, y)
    assert selector.get_support(indices=True).tolist() == [3, 7]


def test_evaluation_samples_keep_the_real_shares_and_every_class():
    codes = codes_of([9000, 998, 2])
    side = as_dataset(np.zeros((len(codes), 1)))
    target = Target(np.tile(codes, 2), np.arange(3))
    sampled = TrainTestSplit(side, side, target).subsampled(101, 0).target.values
    assert [np.bincount(part).tolist() for part in np.split(sampled, 2)] == [[90, 10, 1]] * 2


@given(class_sizes, st.sampled_from([0.1, 0.2, 0.5, 0.9]))
def test_a_holdout_trains_on_every_class_and_tests_all_it_has_room_for(sizes, share):
    codes = codes_of([*sizes, 2])
    tested = Holdout(test_size=share).folds(labels_of(codes)).testing(0)
    assert set(codes[~tested]) == set(codes)
    divisible = set(np.flatnonzero(np.bincount(codes) > 1))
    wanted = min(max(round(share * len(codes)), 1), len(codes) - len(set(codes)))
    assert tested.sum() == wanted
    assert wanted < len(divisible) or set(codes[tested]) == divisible


@pytest.mark.parametrize("seed", range(5))
def test_groups_in_which_a_rare_class_is_the_minority_are_spread(seed):
    groups, codes = np.repeat(np.arange(100), 10), np.zeros(1000, int)
    codes[[5, 205, 415, 635, 995]] = 1
    folds = Shuffled().folds(labels_of(codes, groups, seed))
    assert sorted(folds.part[codes == 1]) == [0, 1, 2, 3, 4]


def test_very_many_groups_give_balanced_folds():
    random = np.random.default_rng(0)
    sizes = np.append(random.geometric(0.5, 100_000), 5000)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    codes = random.choice(3, len(sizes), p=[0.9, 0.099, 0.001])[groups]
    part = Shuffled().folds(labels_of(codes, groups)).part
    assert len(np.unique(groups * 5 + part)) == len(sizes)
    for code in range(3):
        assert np.ptp(np.bincount(part[codes == code], minlength=5)) <= 30


@pytest.mark.parametrize("packing", [[], [ZstdCodec()]])
def test_the_report_shows_a_class_of_one_row_among_very_many(tmp_path, packing):
    rows, codecs = 400_000, [*packing, Crc32cCodec()]
    array = zarr.create_array(
        tmp_path / "X", shape=(rows, 1), chunks=(10_000, 1), dtype="f4", compressors=codecs
    )
    array[:, 0] = np.arange(rows)
    target = np.zeros(rows, int)
    target[[12_345, 333_333]] = 1, 2
    sample = sample_written(tmp_path / "X", np.array([0]), target, 0)
    assert sorted(sample.points[sample.labels > 0, 0]) == [12_345, 333_333]
