"""Components to start from."""

from dataclasses import replace
from functools import partial

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.decomposition.nmf.objective import footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.linalg.eigen import NEGLIGIBLE
from dimpipe.linalg.spectrum.solve import Spectrum


def nndsvd(data: Dataset, spectrum: Spectrum) -> Array:
    """The larger non-negative part of each singular pair (Boutsidis and Gallopoulos, 2008)."""
    axes = spectrum.axes
    summarize = partial(_squares_by_sign, np.ascontiguousarray(axes.T))
    needs = replace(footprint(data, len(axes)), summary=0)
    score_lengths = np.sqrt(reduce_blocks(data, summarize, needs, label="NNDSVD"))
    parts = np.maximum([axes, -axes], 0)
    part_lengths = np.linalg.norm(parts, axis=2)
    sizes = score_lengths * part_lengths
    larger = sizes.argmax(axis=0), np.arange(len(axes))
    # Beyond the data's rank, an axis is only rounding.
    real = spectrum.singular_values**2 > NEGLIGIBLE * spectrum.singular_values[0] ** 2
    # Each part's size is shared evenly with its weights.
    scales = real * np.sqrt(sizes[larger]) / np.where(sizes[larger] > 0, part_lengths[larger], 1)
    return parts[larger] * scales[:, None]


def _squares_by_sign(factor: Array, block: Block) -> Array:
    scores = block.times(factor)
    return np.array([np.sum(np.maximum(signed, 0) ** 2, axis=0) for signed in (scores, -scores)])


def random_start(shape: tuple[int, int], squares: float, seed: list[int]) -> Array:
    """Of about the size that NNDSVD gives for data with this sum of squares."""
    components = np.random.default_rng(seed).exponential(size=shape)
    return components * (squares / shape[0]) ** 0.25 / np.linalg.norm(components, axis=1)[:, None]
