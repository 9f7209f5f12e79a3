"""A Zarr chunk that was lost is refused; one left out for holding the fill value is read."""

import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError
from dimpipe.storage.zarr.chunks import Chunks

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((400, 12)) + 50
REMEDY = "accept_absent_rows=True"


@pytest.fixture(params=["v3", "v2", "sharded"])
def write(request, tmp_path):
    """Stores arrays in one group, less the chunks that `lost` names."""

    def write(arrays, lost=None, chunks=(100, 4, 4), name="a.zarr", **options):
        group = zarr.open_group(tmp_path / name, zarr_format=2 if request.param == "v2" else 3)
        for key, values in arrays.items():
            shape = chunks[: values.ndim]
            shards = (2 * shape[0], *shape[1:]) if request.param == "sharded" else None
            array = group.create_array(key, data=values, chunks=shape, shards=shards, **options)
            if key in (lost or {}):
                at = zip(lost[key], shape, strict=True)
                # Writing the fill value removes a chunk, even from inside a shard.
                region = tuple(slice(place * size, (place + 1) * size) for place, size in at)
                array[region] = Chunks(array, key).fill_value
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "x",
    [X, X.astype("f4"), RANDOM.integers(0, 256, X.shape), X * (np.arange(12) >= 8)],
    ids=["float64", "float32", "pixels", "beside columns of zeros"],
)
def test_a_lost_chunk_of_the_matrix_is_refused_until_accepted(write, x):
    path = write({"X": x}, {"X": (3, 2)})
    for attempt in (lambda: dimpipe.read(path), lambda: dimpipe.PCA().fit(zarr.open(path)["X"])):
        with pytest.raises(DimpipeError, match=REMEDY):
            attempt()
    assert not dimpipe.read(path, accept_absent_rows=True).to_numpy()[300:, 8:].any()


LABELS = {
    "measurements": X[:, 0],
    "ten classes": RANDOM.integers(0, 10, 400),
    "sorted from 1": np.repeat([1, 2], 200),
    "serial numbers": np.arange(400),
    "text": np.array([f"r{at}" for at in range(400)], np.dtypes.StringDType()),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize(("option", "chunk"), [("target", 3), ("groups", 1), ("id", 2)])
def test_a_lost_chunk_of_labels_is_refused(write, kind, option, chunk):
    path = write({"X": X, "y": LABELS[kind]}, {"y": (chunk,)})
    with pytest.raises(DimpipeError, match=rf"/y: chunk \S+ is absent.*{REMEDY}"):
        dimpipe.read(path, **{option: "y"})


def test_labels_with_no_chunk_are_refused(write):
    with pytest.raises(DimpipeError, match="/y: no chunk is stored for rows 0 to 399"):
        dimpipe.read(write({"X": X, "y": np.zeros(400)}), target="y")


@pytest.mark.parametrize(
    "y",
    [
        np.repeat([0, 1], 200),
        np.repeat([True, False], [300, 100]),
        np.repeat([1.0, 0, 1], [100, 100, 200]),
        np.repeat([0, 1, 2, 3], [105, 95, 100, 100]),
        np.repeat([-1, 0, 1], [200, 100, 100]),
        np.arange(400) == 250,
    ],
)
def test_a_class_that_fills_a_chunk_is_read(write, y):
    assert_array_equal(dimpipe.read(write({"X": X, "y": y}), target="y").target, y)


@pytest.mark.parametrize("border", [4, 5])
@pytest.mark.parametrize("share", [1, 0.02])
def test_images_with_empty_borders_are_read(write, border, share):
    images = RANDOM.random((200, 20 - 2 * border, 20 - 2 * border))
    images = np.pad(images * (images < share), [(0, 0), (border, border), (border, border)])
    assert_array_equal(dimpipe.read(write({"X": images})).to_numpy(), images.reshape(200, -1))


def test_a_chunk_lost_from_inside_a_border_is_refused(write):
    images = np.pad(RANDOM.random((200, 12, 12)), [(0, 0), (4, 4), (4, 4)])
    with pytest.raises(DimpipeError, match=REMEDY):
        dimpipe.read(write({"X": images}, {"X": (1, 2, 2)}))


def test_absent_chunks_of_nan_are_gaps(write):
    path = write({"X": X}, {"X": (3, 2)}, fill_value=np.nan)
    assert dimpipe.Impute().fit(dimpipe.read(path)).n_missing_.sum() == 400


def sparse_group(write, matrix, lost=None):
    rows = scipy.sparse.csr_array(matrix)
    path = write({f"X/{part}": getattr(rows, part) for part in ("data", "indices", "indptr")}, lost)
    zarr.open_group(path)["X"].attrs.update({"encoding-type": "csr_matrix", "shape": rows.shape})
    return path


@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
def test_a_lost_chunk_of_a_sparse_matrix_is_refused(write, part):
    with pytest.raises(DimpipeError, match=f"X/{part}: .*{REMEDY}"):
        dimpipe.read(sparse_group(write, np.ones((400, 3)), {f"X/{part}": (0,)}))


def test_a_sparse_matrix_may_start_with_empty_rows_and_then_one_column(write):
    x = np.repeat([[0, 0], [2.0, 0], [0, 3]], [150, 200, 50], axis=0)
    assert_array_equal(dimpipe.read(sparse_group(write, x)).to_numpy(), x)


def test_a_loss_is_found_in_a_stack_and_by_apply(write, tmp_path):
    whole, damaged = write({"X": X}), write({"X": X}, {"X": (1, 1)}, name="b.zarr")
    with pytest.raises(DimpipeError, match=r"b\.zarr/X: chunk"):
        dimpipe.read([whole, damaged])
    model = dimpipe.run({"input": str(whole), "steps": ["svd"], "output": str(tmp_path / "out")})
    with pytest.raises(DimpipeError, match=r"b\.zarr/X: chunk"):
        dimpipe.apply(model, damaged, tmp_path / "new")
