import io
import pickle
import zipfile
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dimpipe
from dimpipe.base.inputs import as_dataset
from dimpipe.engine import journal, serialization, tasks
from dimpipe.engine.journal import Checkpoint, Journal
from dimpipe.engine.memory import Footprint
from dimpipe.engine.passes import map_tasks, reduce_blocks
from dimpipe.engine.session import using


class Bracketed(str):
    def __iadd__(self, other):
        return Bracketed(f"({self} {other})")


def _name(operands, number):
    return Bracketed(number)


@given(st.integers(1, 40), st.lists(st.integers(1, 9), min_size=40, max_size=40))
def test_the_tree_of_merges_does_not_depend_on_where_waves_are_cut(count, sizes):
    work = tasks.Tasks(_name, None, lambda number: [number], count, threads=2)
    whole = tasks.run_tasks(work, "test", merge=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "_wave_size", lambda *_, **__: sizes.pop())
        assert tasks.run_tasks(work, "test", merge=True) == whole
    assert whole[0].replace("(", "").replace(")", "").split() == list(map(str, range(count)))


def _product(factor, block):
    if len(CALLS) == CALLS.limit:
        raise KeyboardInterrupt
    CALLS.append(block.rows.start)
    return block.times(factor).sum(axis=0)


class Calls(list):
    limit = None


CALLS = Calls()


@pytest.fixture
def summed(tmp_path, small_blocks, monkeypatch):
    """One journaled pass, as a new run would make it; returns the sum and the blocks it read."""
    monkeypatch.setattr(tasks, "_wave_size", lambda *_, **__: 1)
    monkeypatch.setattr(journal, "_WORTHWHILE_RATE", np.inf)
    x = np.random.default_rng(0).standard_normal((1000, 5))

    def run(factor, limit=None):
        CALLS.clear()
        CALLS.limit = limit
        with using(journal=Journal(tmp_path), threads=1) as session:
            summarize = partial(_product, factor)
            total = reduce_blocks(as_dataset(x), summarize, Footprint(), label="sum")
            session.journal.flush()
        np.testing.assert_allclose(total, (x @ factor).sum(axis=0))
        return total.tobytes(), len(CALLS)

    return run


def test_a_long_pass_carries_on_from_its_last_wave(summed, tmp_path):
    expected, blocks = summed(np.eye(5))
    for file in tmp_path.iterdir():
        file.unlink()
    with pytest.raises(KeyboardInterrupt):
        summed(np.eye(5), limit=blocks * 3 // 4)
    total, read = summed(np.eye(5))
    assert total == expected and 0 < read < blocks / 2
    assert summed(np.eye(5)) == (expected, 0)


def test_other_operands_never_get_a_stored_result(summed):
    _, blocks = summed(np.eye(5))
    assert summed(-np.eye(5))[1] == blocks


@pytest.mark.parametrize("share", [0.3, 0.5, 0.99])
def test_a_damaged_journal_costs_only_time(summed, tmp_path, share):
    expected, _ = summed(np.eye(5))
    for file in tmp_path.iterdir():
        stored = bytearray(file.read_bytes())
        stored[int(share * len(stored))] ^= 1
        file.write_bytes(stored)
    assert summed(np.eye(5))[0] == expected


def test_scored_tasks_are_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_WORTHWHILE_RATE", np.inf)
    for reused in (0, 1):
        with using(journal=Journal(tmp_path)) as session:
            assert map_tasks(pow, 2, [1, 2, 3], label="powers") == [2, 4, 8]
            session.journal.flush()
        assert session.journal.reused == reused


def test_the_journal_stays_inside_its_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "LARGEST_BYTES", 100_000)
    for run in range(3):
        book = Journal(tmp_path)
        for number in range(50):
            book.save_result(book.next_key((run, number)), Checkpoint(1, [np.zeros(1000)]), 60)
        book.flush()
    assert 50_000 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 110_000


@pytest.mark.parametrize("code", [print, np.load, zipfile.ZipFile, serialization.load])
def test_reading_a_journal_runs_no_code(code):
    with pytest.raises(pickle.UnpicklingError, match="is not data"):
        serialization.load(io.BytesIO(pickle.dumps(code)))


@pytest.mark.parametrize("shape", [(200, 8), (8, 200)])
def test_every_pass_of_a_fit_has_a_key(tmp_path, shape):
    with using(journal=Journal(tmp_path)) as session:
        dimpipe.PCA(2).fit(np.random.default_rng(0).random(shape))
    assert session.journal.next_key("the next") is not None
