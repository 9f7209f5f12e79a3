import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from numpy.testing import assert_array_equal

import dimpipe

X = np.random.default_rng(0).poisson(0.7, (40, 12)).astype("f4")
CELLS, GENES = [f"c{at}" for at in range(40)], [f"g{at}" for at in range(12)]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def cells():
    obs = {
        "kind": pd.Categorical(["T", "B", None, "T"] * 10, ["T", "NK", "B"], ordered=True),
        "batch": pd.Categorical([3, 1] * 20),
        "depth": X.sum(axis=1),
        "doublet": np.zeros(40, bool),
        "age": pd.array([2**60 + 1, None] * 20, "Int64"),
        "passed": pd.array([True, False, None, True] * 10, "boolean"),
        "note": [f"note {at}" for at in range(40)],
        "donor": pd.array([None, *CELLS[1:]], "string"),
    }
    var = {"symbol": ["MT-CO1", "MT-ND1", *"ABCDEFGHIJ"], "variable": np.arange(12) % 2 == 0}
    frames = pd.DataFrame(obs, CELLS), pd.DataFrame(var, GENES)
    return anndata.AnnData(scipy.sparse.csr_matrix(X), *frames)


def save(adata, path):
    """Write every column as it is; AnnData's own methods would turn text into categories."""
    with anndata.settings.override(allow_write_nullable_strings=True):
        if path.suffix == ".h5ad":
            adata.write_h5ad(path, convert_strings_to_categoricals=False)
        else:
            anndata.io.write_elem(zarr.create_group(path, zarr_format=int(path.stem)), "/", adata)
    return path


@pytest.mark.parametrize("consolidated", [False, True])
def test_ranked_genes_in_a_type_that_zarr_lacks_do_not_spoil_the_store(tmp_path, consolidated):
    adata = cells()
    adata.uns["rank_genes_groups"] = {"scores": np.rec.fromarrays([X[0], X[1]], names="B,T")}
    path = save(adata, tmp_path / "3.zarr")
    if consolidated:
        zarr.consolidate_metadata(path)
    for file in path.rglob("zarr.json"):
        text = json.dumps(json.loads(file.read_text()))
        file.write_text(text.replace('"name": "struct', '"name": "newer_struct'))
    assert_array_equal(dimpipe.read(path).to_numpy(), X)
