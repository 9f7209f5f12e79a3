"""Lazy vectors and masks give what the arrays that they stand for give."""

import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dimpipe.storage import masks
from dimpipe.storage.hashing import hashes_of
from dimpipe.storage.labels import BAND, GRAIN, StoredLabels, concatenate_labels, hashed
from dimpipe.storage.tally import MOST_LEVELS, tally

SHARES = st.sampled_from([0, 1e-4, 0.3, 1])


@settings(max_examples=25)
@given(st.sampled_from([1, GRAIN, BAND + 1, 3 * BAND]), SHARES, SHARES, st.integers(0, 99))
def test_masks_of_masks_pick_what_numpy_picks(rows, outer, inner, seed):
    random = np.random.default_rng(seed)
    keep = random.random(rows) < outer
    mask = random.random(keep.sum()) < inner
    expected = np.arange(rows)[keep][mask]
    lazy = pickle.loads(pickle.dumps(StoredLabels(np.arange, rows)[keep][StoredLabels.of(mask)]))
    start, stop = np.sort(random.integers(len(expected) + 1, size=2))
    assert_array_equal(lazy[start:stop], expected[start:stop])
    both = masks.narrowed_mask(StoredLabels.of(keep), mask)
    assert_array_equal(masks.true_rows(both), expected)
    row = int(random.integers(rows + 1))
    assert masks.count_before(both, row) == np.count_nonzero(expected < row)


def test_a_lazy_vector_does_what_an_array_does():
    names, codes = np.array(["b", "a", "unused"], object), np.arange(10) % 2
    lazy, plain = StoredLabels.of(codes, names), names[codes]
    assert lazy.tolist() == list(lazy) == plain.tolist() and (lazy == "a").sum() == 5
    assert np.unique(lazy).tolist() == tally(lazy).values.tolist() == ["a", "b"]
    assert (StoredLabels.of(codes) + 1).max() == 2


def test_texts_that_differ_anywhere_have_different_hashes():
    texts = ["", "\0", "é", *(f"{'x' * at}y{'x' * more}" for at in range(20) for more in range(20))]
    hashes = hashes_of(np.array(texts, object))
    assert hashes[0] == 0 and len(set(hashes.tolist())) == len(texts)
    assert_array_equal(hashes_of(np.array(texts[::-1], object))[::-1], hashes)


def test_files_with_other_levels_are_joined_by_their_labels(monkeypatch):
    monkeypatch.setattr("dimpipe.storage.labels.MOST_HELD", 3)
    first = StoredLabels.of(np.array([0, 1, 0]), np.array(["c", "a"], object))
    second = StoredLabels.of(np.array([1, 0]), np.array(["a", "b"], object))
    joined = concatenate_labels([first, second])
    assert "".join(joined) == "cacba" and tally(joined).counts.tolist() == [2, 1, 2]
    assert_array_equal(hashed(joined), hashes_of(np.array(list("cacba"), object)))


def test_a_long_vector_is_tallied_only_while_its_values_are_few():
    rows = 20 * BAND
    found = tally(StoredLabels.of(np.arange(rows) // BAND))
    assert found.values.tolist() == list(range(20)) and (found.counts == BAND).all()
    assert tally(StoredLabels.of(np.arange(rows) // (rows // MOST_LEVELS - 1))) is None
