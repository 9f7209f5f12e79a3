"""Synthetic counts of genes in cells, about 5% filled, with types, donors and damaged cells.

Each molecule comes from the cell's type or from one of three programs that are active in it.
"""

from pathlib import Path
from typing import Any

import numpy as np

TYPES, PROGRAMS, MITOCHONDRIAL = 20, 60, 13
# Each type or program is a table of this many genes, in which each recurs by its share.
_QUANTILES = 2**17
_MOLECULES_PER_GENE, _BAND = 0.067, 2000


def _tables(genes: int, donor: int) -> np.ndarray:
    """One for each type and program, and a last one of mitochondrial genes alone."""
    random = np.random.default_rng(0)
    shares = np.tile(random.lognormal(0, 1.7, genes), (TYPES + PROGRAMS + 1, 1))
    marked = random.random(shares.shape) < 0.02
    shares[marked] *= random.lognormal(2, 1, marked.sum())
    shares *= np.random.default_rng([1, donor]).lognormal(0, 0.1, genes)
    shares[:, :MITOCHONDRIAL] = 0.03 * shares.sum(axis=1, keepdims=True) / MITOCHONDRIAL
    shares[-1, MITOCHONDRIAL:] = 0
    ends = np.cumsum(shares, axis=1)
    points = (np.arange(_QUANTILES) + random.random(_QUANTILES)) / _QUANTILES
    return np.array([np.searchsorted(one, points * one[-1]) for one in ends], np.uint16)


def _counts(tables: np.ndarray, types: np.ndarray, genes: int, random: Any) -> Any:
    from scipy.sparse import csr_matrix

    cells = len(types)
    programs = TYPES + random.integers(0, PROGRAMS, (cells, 3))
    sources = np.column_stack([types, programs, np.full(cells, len(tables) - 1)])
    shares = random.dirichlet([6, 1, 1, 1, 0.1], cells)
    depths = _MOLECULES_PER_GENE * genes * random.lognormal(0, 0.4, cells)
    depths[random.random(cells) < 0.01] /= 20  # droplets with no cell
    molecules = random.poisson(shares * depths[:, None])
    draws = np.repeat(sources * _QUANTILES, molecules.ravel())
    draws += random.integers(0, _QUANTILES, len(draws))
    places = np.repeat(np.arange(cells, dtype=np.int32) * genes, molecules.sum(axis=1))
    places, counts = np.unique(places + tables.ravel()[draws], return_counts=True)
    indptr = np.searchsorted(places, np.arange(cells + 1) * genes)
    return csr_matrix((counts.astype(np.float32), places % genes, indptr), (cells, genes))


def sample(cells: int, genes: int = 20_000, donor: int = 0) -> Any:
    """One donor's cells, as an `AnnData`."""
    import anndata
    import pandas as pd
    from scipy.sparse import vstack

    random, tables = np.random.default_rng([2, donor]), _tables(genes, donor)
    types = random.zipf(1.3, cells) % TYPES
    bands = np.split(types, range(_BAND, cells, _BAND))
    obs = pd.DataFrame(
        {
            "donor": pd.Categorical([f"donor{donor}"] * cells),
            "cell_type": pd.Categorical([f"type{one}" for one in types]),
            "pass_qc": random.random(cells) < 0.98,
        },
        index=[f"cell{donor}-{at}" for at in range(cells)],
    )
    names = [f"MT-{at}" if at < MITOCHONDRIAL else f"G{at}" for at in range(genes)]
    counts = vstack([_counts(tables, band, genes, random) for band in bands])
    return anndata.AnnData(counts, obs, pd.DataFrame(index=names))


def write_samples(folder: Path, cells: int, donors: int, genes: int = 20_000) -> None:
    """A file for each donor. Every other one lacks the last few genes."""
    folder.mkdir(parents=True, exist_ok=True)
    for donor in range(donors):
        one = sample(cells // donors, genes, donor)
        one = one[:, : genes - 10].copy() if donor % 2 else one
        one.write_h5ad(folder / f"donor{donor}.h5ad")
