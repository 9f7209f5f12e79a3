"""A pass that finds a few numbers for each column, read whichever way the layout allows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimpipe.arrays.core import Array
from dimpipe.data.block import Block
from dimpipe.data.dataset import Dataset
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import reduce_blocks
from dimpipe.engine.rows import cheapest_access
from dimpipe.storage.source import Axis


def reduce_by_column(
    data: Dataset, summarize: Callable[[Block], Any], footprint: Footprint, *, label: str
) -> Array:
    """Numbers x columns. A block's summary is such an array, or converts to one."""
    if cheapest_access(data, footprint).axis is Axis.ROWS:
        return np.asarray(reduce_blocks(data, summarize, footprint, label=label))
    return by_columns(data, summarize, footprint, label)


def by_columns(
    data: Dataset, summarize: Callable[[Block], Any], footprint: Footprint, label: str
) -> Array:
    """As `reduce_by_column`, from blocks of whole columns."""
    of_columns = partial(_of_columns, summarize)
    pieces = reduce_blocks(data, of_columns, footprint, label=label, axis=Axis.COLUMNS)
    numbers = np.empty((len(pieces[0][1]), data.shape[1]))
    for columns, piece in pieces:
        numbers[:, columns] = piece
    return numbers


def _of_columns(summarize: Callable[[Block], Any], block: Block) -> list[tuple[Any, Array]]:
    return [(block.columns, np.asarray(summarize(block)))]
