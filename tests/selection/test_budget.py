"""Selection, through the real command, on data that is larger than its spare memory."""

import numpy as np
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.engine.memory import Footprint, schedule
from tests.oracles import store
from tests.processes import assert_inside_budget


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("budget") / "data.zarr"
    x, group = random.random((400_000, 100), np.float32), zarr.create_group(path)
    group.create_array("X", data=x, chunks=(10_000, 100), compressors=None)
    group.create_array("amount", data=x[:, 7] + x[:, 70] + random.random(len(x)))
    group.create_array("kind", data=(group["amount"][:] > 1.5).astype(np.int8))
    return str(path)


@pytest.mark.parametrize(
    ("target", "step", "parameters", "memory"),
    [
        ("amount", "select_wrapper", {"learner": "ridge"}, "450MB"),
        ("kind", "select_wrapper", {"learner": "lda", "max_rows": 50_000}, "650MB"),
        ("kind", "select_filter", {"criterion": "relief"}, "550MB"),
    ],
    ids=["ridge", "lda", "relief"],
)
def test_selection_stays_inside_its_budget(stored, tmp_path, target, step, parameters, memory):
    source, steps = {"path": stored, "array": "X", "target": target}, [{step: parameters}]
    parameters["n_features"] = 2
    job = {"input": source, "steps": steps, "memory": memory}
    assert '"x7", "x70"' in assert_inside_budget(tmp_path, job)["steps"][0]["findings"][0]


def test_only_the_chunks_of_the_chosen_columns_are_read(tmp_path):
    x = np.random.default_rng(0).random((90, 41))
    x[:, [4, 40]] *= 9
    fitted = dimpipe.FilterSelector("variance", n_features=2).fit(x)
    store(tmp_path / "x.zarr", x, (50, 3))
    data = dimpipe.read(tmp_path / "x.zarr")
    (tmp_path / "x.zarr/c/1/5").write_bytes(b"not a chunk")
    assert_array_equal(fitted.transform(data).to_numpy(), x[:, [4, 40]])


def test_blocks_of_a_few_sparse_columns_are_not_sized_for_all():
    data = as_dataset(scipy.sparse.eye_array(50_000, format="csr")).select_columns([3, 7])
    assert schedule(data, Footprint(densifies=True)).block_length > 10_000
