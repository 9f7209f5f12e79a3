"""Fits a pass into the memory budget by choosing block size, threads and tasks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dimpipe.data.dataset import Dataset, held_bytes
from dimpipe.engine.executor import capacity
from dimpipe.engine.session import current
from dimpipe.errors import BudgetError
from dimpipe.storage.source import Axis
from dimpipe.units import GB, MB, format_size

NUMBA_BYTES = 160 * MB
"""What loading Numba and compiling a few loops adds to a process.

Rather than add it, say `numba=True` to a `Footprint`, a `StepPlan` or `reserving`.
"""

LEAST_CACHED_BYTES = 4 * MB
"""A smaller source is read again as quickly as it is cached."""

# Persisted values leave part of the free memory to the steps that follow.
_PERSISTED_SHARE = 0.6
# The share of the spare budget that is kept for passes that have not been planned yet.
_UNPLANNED_SHARE = 1 / 3

# Small enough to stay in the processor's cache, large enough that Python's share of time is small.
_BLOCK_BYTES = 8 * MB
# Each block costs a merge, so it should outweigh the summary; past the cap that gains little.
_BLOCK_TO_SUMMARY = 4
_LARGEST_BLOCK_BYTES = 64 * MB
# Each block also reads the arrays that a row map holds; this many rows make up for that.
_LINES_FOR_OPERANDS = 64
# Longer float32 sums would gather more rounding than the error estimates allow for.
_LONGEST_BLOCK = 2**15
# Enough tasks to keep threads evenly busy, each short enough for progress to move.
_TASKS_PER_THREAD = 8
# A task costs milliseconds on a cluster, or when its summary is large.
_COSTLY_TASKS_PER_THREAD = 2
_TASK_BYTES = 1 * GB
_MOST_TASKS = 2**16
# A pass that touches less memory than this is over before a journal could help.
_BRIEF_BYTES = 250 * MB
# A thread holds its running total, a block's summary and one temporary.
_SUMMARIES_PER_THREAD = 3
# Stacks, BLAS buffers, and memory that the allocator does not hand back.
_THREAD_BYTES = 16 * MB
_ALLOCATOR_SLACK = 1.1


@dataclass(frozen=True)
class Footprint:
    """The memory that a method adds to a pass, in bytes."""

    cell: int = 8
    """Working memory for each cell of a block; with sparse blocks, for each stored one."""
    line: int = 0
    """And for each of its rows, or each of its columns in a pass by columns."""
    summary: int = 0
    held: int = 0
    """Held throughout: operands, a solver's state, a result that is being gathered."""
    thread: int = 0
    """Held by each thread, whatever the size of its blocks."""
    finish: int = 0
    """For the algebra after the pass, in place of blocks and summaries."""
    densifies: bool = False
    """Whether it asks sparse blocks for their dense values."""
    sums_in_float32: bool = True
    """Whether it may, which limits the length of a block."""
    numba: bool = False
    """Whether it runs compiled loops."""


@dataclass(frozen=True)
class Schedule:
    axis: Axis
    tile_length: int
    """Rows (or columns) in one read."""
    block_length: int
    """Rows (or columns) handed to the method at once."""
    threads: int
    tasks: int
    peak: int
    """The projected resident size of the process."""
    brief: bool


def schedule(data: Dataset, footprint: Footprint, axis: Axis = Axis.ROWS) -> Schedule:
    """The quickest schedule that fits the budget."""
    least = math.inf
    for candidate in _candidates(data, footprint, axis):
        if candidate.peak <= current().memory:
            return candidate
        least = min(least, candidate.peak)
    raise over_budget(f"{data.name}: a pass over this data", int(least))


def fits(data: Dataset, footprint: Footprint, axis: Axis = Axis.ROWS) -> bool:
    return any(option.peak <= current().memory for option in _candidates(data, footprint, axis))


def spare_bytes(data: Dataset) -> int:
    """What the budget has left while this dataset is in use."""
    return int((current().memory - standing_bytes(data)) / _ALLOCATOR_SLACK)


def persist_room(data: Dataset, peak: int | None = None) -> int:
    """The memory that values may take to be kept at hand, beside passes with this peak."""
    free = (1 - _UNPLANNED_SHARE) * spare_bytes(data) if peak is None else current().memory - peak
    return int(_PERSISTED_SHARE * free)


def over_budget(work: str, needed: int, otherwise: str = "") -> BudgetError:
    figure = format_size(needed, round_up=True)
    return BudgetError(
        f"{work} needs {figure} of memory, but the budget is {format_size(current().memory)}. "
        f'Set "memory: {figure.replace(" ", "")}" or more{otherwise and ", or "}{otherwise}.',
        needed,
    )


def standing_bytes(*datasets: Dataset, numba: bool = False) -> int:
    """What the process holds between passes over these datasets. Sparse ones need Numba."""
    session = current()
    total = session.reserved + held_bytes(*session.live, *datasets)
    sparse = any(one.sparse or one.source.density is not None for one in datasets)
    return total + NUMBA_BYTES if numba or session.numba or sparse else total


def _candidates(data: Dataset, footprint: Footprint, axis: Axis) -> Iterator[Schedule]:
    """From the quickest to the smallest: blocks shrink a little before a thread is given up."""
    source, available = data.source, capacity()
    extent, across = source.shape[axis], source.shape[1 - axis]
    chunk = min(source.chunk_shape[axis], extent)
    line_bytes = _line_bytes(data, footprint, axis)
    wanted = min(_BLOCK_TO_SUMMARY * footprint.summary, _LARGEST_BLOCK_BYTES)
    operands = sum(stage.row_map.held_bytes for stage in data.stages)
    for_operands = min(4 * operands, _LINES_FOR_OPERANDS * line_bytes, _LARGEST_BLOCK_BYTES)
    wanted = max(wanted, footprint.summary, for_operands, _BLOCK_BYTES)
    longest = min(_LONGEST_BLOCK, extent) if footprint.sums_in_float32 else extent
    ideal = max(1, min(wanted // max(line_bytes, 1), longest))
    standing = standing_bytes(data, numba=footprint.numba)
    costly = available.cluster or footprint.summary > _BLOCK_BYTES
    each = _COSTLY_TASKS_PER_THREAD if costly else _TASKS_PER_THREAD
    touched = max(source.nbytes, extent * line_bytes)
    by_size, brief = min(touched // _TASK_BYTES, _MOST_TASKS), touched < _BRIEF_BYTES

    for threads in range(available.threads, 0, -1):
        halvings = 4 if threads > 1 else ideal.bit_length()
        for block in (max(ideal >> halving, 1) for halving in range(halvings)):
            tile = max(block // chunk, 1) * chunk
            tiles = -(-extent // tile)
            reading = source.tile_bytes(*((tile, across) if axis is Axis.ROWS else (across, tile)))
            working = reading + block * line_bytes + footprint.thread + _THREAD_BYTES
            working += _SUMMARIES_PER_THREAD * footprint.summary
            slots = threads * available.workers
            for tasks in (max(each * slots, by_size // slots * slots), slots):
                tasks = min(tasks, tiles)
                # Finished summaries wait for their neighbours, one at each level of the tree.
                waiting = math.ceil(math.log2(tasks)) if tasks > threads else 0
                during = min(threads, tasks) * working + waiting * footprint.summary
                used = _ALLOCATOR_SLACK * (footprint.held + max(during, footprint.finish))
                yield Schedule(axis, tile, block, threads, tasks, standing + int(used), brief)


def _line_bytes(data: Dataset, footprint: Footprint, axis: Axis) -> int:
    """Working memory for one row of a block (or one column), through every pending stage."""
    source = data.source
    width, dtype, density = source.shape[1 - axis], source.dtype, source.density
    copied = data.keep is not None
    total = 0.0
    for stage in data.stages:
        step, cells = stage.row_map, width * (2 * density if density else 1)
        total += cells * (8 + dtype.itemsize * (copied or stage.view.columns is not None))
        width, dtype, density, copied = step.width, step.dtype, step.density, False
        total += step.row_bytes + width * dtype.itemsize * (2 * density if density else 1)
    copied = copied or data.view.columns is not None
    if density is not None and footprint.densifies:
        if data.view.columns is not None:  # only the chosen columns are filled in
            total += 2 * density * width * dtype.itemsize * (1 + (data.keep is not None))
            width = len(data.view.columns) if axis is Axis.ROWS else width
        density, copied = None, True
    cells = width * (1 if density is None else 2 * density)
    return int(total + cells * (footprint.cell + dtype.itemsize * copied)) + footprint.line
