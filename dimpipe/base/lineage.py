"""Follows columns through fitted steps."""

from collections.abc import Sequence

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.base.step import Role, Step


def used_columns(steps: Sequence[Step], width: int) -> Array:
    """A mask of the columns that go into these steps, and can change what comes out."""
    used = np.ones(len(steps[-1].get_feature_names_out()) if steps else width, bool)
    for step in reversed(steps):
        used = step.inputs_used(used)
    return used


def passed_columns(steps: Sequence[Step]) -> Array:
    """The positions of the input's columns that reach the first reducing step, or the end."""
    positions = np.arange(steps[0].n_features_in_)
    for step in steps:
        if step.role is Role.REDUCES:
            break
        if len(step.get_feature_names_out()) < len(positions):
            positions = positions[used_columns([step], len(positions))]
    return positions
