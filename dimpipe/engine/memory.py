"""Fits a pass into the memory budget by choosing block size, threads and tasks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dimpipe.data.dataset import Dataset, held_bytes
from dimpipe.data.fusing import fused, is_fused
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

# The usual size of a block: it stays in the processor's cache, yet Python's overhead is small.
_BLOCK_BYTES = 8 * MB
# Each block costs a merge of summaries, so it should be several times a summary's size.
_BLOCK_TO_SUMMARY = 4
# Each block also reads all the arrays that its row maps hold, so it should be several times their
# size, or have this many rows.
_BLOCK_TO_OPERANDS, _LINES_FOR_OPERANDS = 4, 64
# Larger blocks than this gain little on either count.
_LARGEST_BLOCK_BYTES = 64 * MB
# Fused sparse rows touch little of what is allowed for them, and take less time than Python does.
_FUSED_BLOCKS, _LARGEST_FUSED_BYTES = 6, 200 * MB
# A shorter block is worked through sooner than its task is scheduled on a cluster.
_LEAST_SHARED_BYTES = 1 * MB
# Longer float32 sums would gather more rounding than the error estimates allow for.
_LONGEST_BLOCK = 2**15
# Enough tasks to keep threads evenly busy, each short enough for progress to move.
_TASKS_PER_THREAD = 8
# Fewer where each task costs milliseconds: on a cluster, or when its summary is large.
_COSTLY_TASKS_PER_THREAD = 2
# Very large data gets more tasks, of about this size.
_TASK_BYTES, _MOST_TASKS = 1 * GB, 2**16
# A pass that touches less memory than this ends too soon for a checkpoint to help.
_BRIEF_BYTES = 250 * MB
# A thread holds its running total, a block's summary and one temporary.
_SUMMARIES_PER_THREAD = 3
# Stacks, BLAS buffers, and memory that the allocator does not hand back.
_THREAD_BYTES = 16 * MB
_ALLOCATOR_SLACK = 1.1
# Reads of a remote source that a process should have under way, and the most for one task.
_REMOTE_READS, _MOST_AHEAD = 16, 8
# A remote tile's stored bytes, a copy as they arrive, and any that lie between the wanted ones.
_FETCHED_COPIES = 3


@dataclass(frozen=True)
class Footprint:
    """The memory that a method adds to a pass, in bytes."""

    cell: int = 8
    """Working memory for each cell of a block; with sparse blocks, for each stored one."""
    line: int = 0
    """Working memory for each row of a block, or each column in a pass by columns."""
    summary: int = 0
    """The size of one block's summary."""
    held: int = 0
    """Held throughout: operands, a solver's state, a result that is being gathered."""
    thread: int = 0
    """Held by each thread, whatever the size of its blocks."""
    finish: int = 0
    """For the algebra after the pass, in place of blocks and summaries."""
    densifies: bool = False
    """Whether it asks sparse blocks for their dense values."""
    sums_in_float32: bool = True
    """Whether it may add up rows in float32, which limits the length of a block."""
    numba: bool = False
    """Whether it runs compiled loops."""


@dataclass(frozen=True)
class Schedule:
    """How a pass is cut up and run."""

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
    """Whether the pass is too short to be worth a checkpoint."""
    ahead: int = 0
    """How many tiles each task reads beyond the one that it works on."""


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
    """The refusal of some work, with the budget that it needs and any other remedy."""
    figure = format_size(needed, round_up=True)
    alternative = f", or {otherwise}" if otherwise else ""
    return BudgetError(
        f"{work} needs {figure} of memory, but the budget is {format_size(current().memory)}. "
        f'Set "memory: {figure.replace(" ", "")}" or more{alternative}.',
        needed,
    )


def standing_bytes(*datasets: Dataset, numba: bool = False) -> int:
    """What the process holds between passes over these datasets. Sparse ones need Numba."""
    session = current()
    total = session.reserved + held_bytes(*session.live, *datasets)
    sparse = any(one.sparse or one.source.density is not None for one in datasets)
    return total + NUMBA_BYTES if numba or session.numba or sparse else total


def _candidates(data: Dataset, footprint: Footprint, axis: Axis) -> Iterator[Schedule]:
    """Schedules from the quickest to the smallest. Blocks shrink before a thread is given up."""
    source, available = data.source, capacity()
    extent, across = source.shape[axis], source.shape[axis.other]
    chunk = min(source.chunk_shape[axis], extent)
    line_bytes = _line_bytes(fused(data) if axis is Axis.ROWS else data, footprint, axis)
    ideal = _ideal_block_length(data, footprint, extent, line_bytes)
    # Where a row map consults a large model, even a short block is worth a thread.
    if available.cluster or any(stage.row_map.held_bytes > _BLOCK_BYTES for stage in data.stages):
        ideal = min(ideal, _share_of_a_thread(extent, chunk, line_bytes, footprint))
    standing = standing_bytes(data, numba=footprint.numba)
    costly = available.cluster or source.remote or footprint.summary > _BLOCK_BYTES
    tasks_per_thread = _COSTLY_TASKS_PER_THREAD if costly else _TASKS_PER_THREAD
    touched = max(source.nbytes, extent * line_bytes)
    tasks_by_size = min(touched // _TASK_BYTES, _MOST_TASKS)
    brief = touched < _BRIEF_BYTES

    for threads in range(available.threads, 0, -1):
        slots = threads * available.workers
        many_tasks = max(tasks_per_thread, tasks_by_size // slots) * slots
        for ahead, block in _read_sizes(source.remote, threads, ideal):
            tile = max(block // chunk, 1) * chunk
            tile_shape = (tile, across) if axis is Axis.ROWS else (across, tile)
            reading = source.tile_bytes(*tile_shape)
            if source.remote:
                reading += _FETCHED_COPIES * source.nbytes * min(tile, extent) // extent
            reads = min(ahead + 1, -(-extent // chunk))
            per_thread = reads * reading + block * line_bytes + _THREAD_BYTES
            per_thread += footprint.thread + _SUMMARIES_PER_THREAD * footprint.summary
            for tasks in (many_tasks, slots):
                tasks = min(tasks, -(-extent // tile))
                # Finished summaries wait to be merged, one at each level of the tree.
                waiting = math.ceil(math.log2(tasks)) if tasks > threads else 0
                during = min(threads, tasks) * per_thread + waiting * footprint.summary
                used = _ALLOCATOR_SLACK * (footprint.held + max(during, footprint.finish))
                peak = standing + int(used)
                yield Schedule(axis, tile, block, threads, tasks, peak, brief, reads - 1)


def _share_of_a_thread(extent: int, chunk: int, line_bytes: int, footprint: Footprint) -> int:
    """The longest block, in whole chunks, that leaves no thread without one."""
    available = capacity()
    least = max(_LEAST_SHARED_BYTES, _BLOCK_TO_SUMMARY * footprint.summary) // max(line_bytes, 1)
    return max(-(-extent // (available.workers * available.threads * chunk)) * chunk, least)


def _read_sizes(remote: bool, threads: int, ideal: int) -> Iterator[tuple[int, int]]:
    """Tiles to read ahead, and the length of a block. Blocks shrink before reads are given up."""
    most = min(-(-_REMOTE_READS // threads), _MOST_AHEAD) if remote else 0
    for ahead in (most >> halving for halving in range(most.bit_length() + 1)):
        halvings = 4 if threads > 1 or ahead else ideal.bit_length()
        yield from ((ahead, max(ideal >> halving, 1)) for halving in range(halvings))


def _ideal_block_length(data: Dataset, footprint: Footprint, extent: int, line_bytes: int) -> int:
    operands = sum(stage.row_map.held_bytes for stage in data.stages)
    for_operands = min(_BLOCK_TO_OPERANDS * operands, _LINES_FOR_OPERANDS * line_bytes)
    larger = min(max(_BLOCK_TO_SUMMARY * footprint.summary, for_operands), _LARGEST_BLOCK_BYTES)
    size = max(_BLOCK_BYTES, larger, footprint.summary)
    if is_fused(data):
        size = min(_FUSED_BLOCKS * size, max(_LARGEST_FUSED_BYTES, size))
    longest = min(_LONGEST_BLOCK, extent) if footprint.sums_in_float32 else extent
    return max(1, min(size // max(line_bytes, 1), longest))


def _line_bytes(data: Dataset, footprint: Footprint, axis: Axis) -> int:
    """Working memory for one row of a block (or one column), through every pending stage."""
    width, dtype, density = data.source.shape[axis.other], data.source.dtype, data.source.density
    # Filtering rows or choosing columns copies the values.
    filtered, total = data.keep is not None, 0.0
    for stage in data.stages:
        row_map = stage.row_map
        copy = dtype.itemsize if filtered or stage.view.columns is not None else 0
        share = 1 if axis is Axis.ROWS else width / row_map.width
        total += _cells(width, density) * (8 + copy) + share * row_map.row_bytes
        width = row_map.width if axis is Axis.ROWS else width
        dtype, density = row_map.dtype, row_map.density
        total += _cells(width, density) * dtype.itemsize
        filtered = False
    copied = filtered or data.view.columns is not None
    if density is not None and footprint.densifies:
        if data.view.columns is not None:  # they are chosen first, and only then made dense
            sparse_copies = 1 if data.keep is None else 2
            total += sparse_copies * _cells(width, density) * dtype.itemsize
            if axis is Axis.ROWS:
                width = len(data.view.columns)
        density, copied = None, True
    copy = dtype.itemsize if copied else 0
    return int(total + _cells(width, density) * (footprint.cell + copy)) + footprint.line


def _cells(width: int, density: float | None) -> float:
    """The cells in a line. A sparse entry counts twice, for its index."""
    return width if density is None else 2 * density * width
