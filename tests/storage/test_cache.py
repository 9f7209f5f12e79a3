import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dimpipe.arrays.core import Workspace
from dimpipe.storage.cache import ScratchCache
from dimpipe.storage.stored import Loaded

X = np.asfortranarray(np.random.default_rng(0).random((12, 3)))
spans = st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted)


@given(st.lists(st.tuples(spans, st.booleans()), min_size=8, max_size=30))
def test_the_original_is_read_only_for_rows_that_were_never_read_whole(tmp_path, reads):
    original, seen = Loaded(X.copy("F")), np.zeros(12, bool)
    values = ScratchCache(original, tmp_path)
    for (start, stop), whole in reads:
        region = slice(start, stop), slice(0 if whole else 1, 3)
        original.values = np.full_like(X, np.nan) if seen[start:stop].all() else X
        assert_array_equal(values.read(region, Workspace()), X[region])
        seen[start:stop] |= whole
