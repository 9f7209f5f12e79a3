import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.arrays.core import Workspace
from dimpipe.storage.source import Tile

X = np.arange(600).reshape(40, 15)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u2", "f2", "?"])
def test_tiles_read_as_they_were_saved(order, dtype, tmp_path):
    x = X.astype(dtype, order=order)
    np.save(tmp_path / "x.npy", x)
    data = dimpipe.read(tmp_path / "x.npy")
    assert_array_equal(data.to_numpy(), x)
    assert_array_equal(data.source.read(Tile(slice(3, 9), slice(2, 7)), Workspace()), x[3:9, 2:7])


@pytest.mark.parametrize("length", [0, 20, 1000])
def test_a_truncated_file_is_refused(length, tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:length])
    with pytest.raises(DimpipeError, match=r"x\.npy"):
        dimpipe.read(tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [(np.empty((0, 3)), "is empty"), (X.astype(object), "numbers"), (X * 1j, "Complex")],
)
def test_what_is_not_a_matrix_of_numbers_is_refused(values, complaint, tmp_path):
    np.save(tmp_path / "x.npy", values)
    with pytest.raises(DimpipeError, match=complaint):
        dimpipe.read(tmp_path / "x.npy")
