import re
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.io.arrays.matlab import matlab_variables
from dimpipe.io.options import Input
from dimpipe.io.request import Request

X = np.random.default_rng(0).normal(size=(30, 4))
Y = np.arange(30.0)[:, None] % 2


def save_7(path, variables, objects=()):
    """SciPy writes no objects, so each of these is added as MATLAB lays it out."""

    def element(code, contents):
        return struct.pack("<II", code, len(contents)) + contents + bytes(-len(contents) % 8)

    def matrix(kind, *parts):
        return element(14, element(6, struct.pack("<II", kind, 0)) + b"".join(parts))

    scipy.io.savemat(path, variables, do_compression=True)
    handle = matrix(
        13, element(5, struct.pack("<ii", 6, 1)), element(1, b""), element(6, bytes(24))
    )
    with path.open("ab") as file:
        for kind in objects:
            names = (element(1, text.encode()) for text in (f"my_{kind}", "MCOS", kind))
            packed = zlib.compress(matrix(17, *names, handle))
            file.write(struct.pack("<II", 15, len(packed)) + packed)
    return path


def save_73(path, variables, objects=()):
    def put(group, key, value):
        if isinstance(value, dict):
            group.create_group(key).attrs["MATLAB_class"] = b"struct"
            for name, field in value.items():
                put(group[key], name, field)
            return
        value = np.ascontiguousarray(np.atleast_2d(value).T)
        if value.dtype.kind == "c":
            value = value.view([("real", "f8"), ("imag", "f8")])
        group.create_dataset(key, data=value).attrs["MATLAB_class"] = b"double"

    with h5py.File(path, "w", userblock_size=512) as file:
        for key, value in variables.items():
            put(file, key, value)
        for kind in objects:
            handle = file.create_dataset(f"my_{kind}", (1, 6), "u4")
            handle.attrs.update(MATLAB_class=kind.encode(), MATLAB_object_decode=3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    return path


either_version = pytest.mark.parametrize("save", [save_7, save_73])


@either_version
def test_the_matrix_in_a_struct_is_taken_and_not_the_vector_beside_it(save, tmp_path):
    path = save(tmp_path / "x.mat", {"data": {"X": X, "fs": 250.0, "about": {"y": Y}}, "t": Y})
    for key, target in ((None, "y"), ("data/X", "y"), ("data.X", "data.about.y")):
        data = dimpipe.read(path, array=key, target=target)
        assert_array_equal(data.to_numpy(), X)
        assert_array_equal(data.target, Y[:, 0])


@either_version
def test_objects_beside_the_matrix_are_passed_over_with_a_notice(save, tmp_path):
    path = save(tmp_path / "x.mat", {"X": X}, ["string", "table", "datetime"])
    data = dimpipe.read(path)
    assert_array_equal(data.to_numpy(), X)
    assert '"my_table" is not read, as it is a MATLAB table' in data.notices[0]
    with pytest.raises(DimpipeError, match=r"a MATLAB string\. Save it with cellstr"):
        dimpipe.read(path, target="my_string")


@either_version
def test_nothing_stands_in_for_a_table_or_a_complex_matrix(save, tmp_path):
    with pytest.raises(DimpipeError, match=r"table2array.*y \(30, 1\)"):
        dimpipe.read(save(tmp_path / "table.mat", {"y": Y}, ["table"]))
    with pytest.raises(DimpipeError, match='"X" is not read, as it is complex'):
        dimpipe.read(save(tmp_path / "complex.mat", {"X": X + 1j, "y": Y, "small": np.eye(2)}))


@pytest.mark.parametrize("inside", [False, True])
def test_nothing_stands_in_for_cells_or_structs_of_matrices(tmp_path, inside):
    cells, trials = np.empty(2, object), np.zeros(2, [("X", object)])
    cells[0] = cells[1] = trials["X"][0] = trials["X"][1] = X
    for value, cause in ((cells, "a cell array"), (trials, "array of structs")):
        path = save_7(tmp_path / "x.mat", {"X": {"all": value} if inside else value, "y": Y})
        with pytest.raises(DimpipeError, match=cause):
            dimpipe.read(path)


def test_the_files_that_matlab_wrote_for_scipy_are_listed_as_scipy_lists_them():
    paths = sorted((Path(scipy.io.matlab.__file__).parent / "tests/data").glob("test*_[4-7]*.mat"))
    if not paths:
        pytest.skip("SciPy is installed without its tests")
    # `whosmat` lists neither version 7.3 nor a string.
    for path in (path for path in paths if not re.search("hdf5|matlabstring", path.name)):
        variables = matlab_variables(path, Request(Input(path=str(path))))
        loaded = scipy.io.loadmat(path)
        for key, shape, kind in scipy.io.whosmat(path):
            if kind in ("double", "logical", "sparse") and loaded[key].dtype.kind != "c":
                assert variables[key].shape == shape
                expected = scipy.sparse.csr_array(loaded[key].reshape(shape[0], -1).astype(float))
                assert_array_equal(dimpipe.read(path, array=key).to_numpy(), expected.toarray())
            else:
                assert key in {found.partition("/")[0] for found in variables}


def test_a_cut_or_altered_file_gives_a_result_or_a_named_error(tmp_path):
    whole = save_7(tmp_path / "x.mat", {"X": X[:3], "s": {"a": "b"}}, ["table"]).read_bytes()

    @given(st.integers(0, len(whole) - 1), st.integers(0, 255), st.booleans())
    def check(at, byte, cut):
        (tmp_path / "x.mat").write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :] * (not cut))
        with suppress(DimpipeError):
            assert_array_equal(dimpipe.read(tmp_path / "x.mat").to_numpy(), X[:3])

    check()


def test_a_matrix_saved_as_text_is_not_called_damaged(tmp_path):
    np.savetxt(tmp_path / "x.mat", X)
    with pytest.raises(DimpipeError, match="saved as text"):
        dimpipe.read(tmp_path / "x.mat")
