"""Delta tables, written and read by deltalake; and the tables that are refused."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_array_equal

import dimpipe
from dimpipe import DimpipeError

FRAME = pd.DataFrame(np.random.default_rng(0).random((24, 2)), columns=["a", "b"])
FRAME = FRAME.assign(id=range(24), year=[9, 10] * 12, site=["a b/c%20", "é:", "x"] * 8)


def assert_reads_as(path, frame):
    data, frame = dimpipe.read(path, target="site"), frame.set_index("id")
    assert sorted(data.ids) == sorted(frame.index)
    frame = frame.loc[np.asarray(data.ids)]
    assert data.target.tolist() == frame.pop("site").tolist()
    assert data.columns.tolist() == frame.columns.tolist()
    assert_array_equal(data.allowing_missing().to_numpy(), frame)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """A table that has been overwritten, cut, widened, compacted and checkpointed."""
    path = tmp_path_factory.mktemp("lake") / "a table"
    options = {"partition_by": ["year", "site"]}
    write_deltalake(path, FRAME.assign(a=0.0), **options)
    write_deltalake(path, FRAME[:20], mode="overwrite", **options)
    DeltaTable(path).delete("a > 0.7")
    DeltaTable(path).create_checkpoint()
    write_deltalake(path, FRAME[20:].assign(c=1.5), mode="append", schema_mode="merge", **options)
    DeltaTable(path).optimize.compact([("year", "=", "9")])
    return path


@pytest.mark.parametrize("pattern", ["", "a table", "a table/**/*.parquet", "a table/*", "**"])
def test_only_the_latest_version_is_read(lake, pattern):
    assert_reads_as(lake.parent / pattern, DeltaTable(lake).to_pandas())


def test_one_partition_is_read_by_the_log_too(lake):
    assert_reads_as(lake / "year=10", DeltaTable(lake).to_pandas().query("year == 10"))


@pytest.mark.parametrize("pattern", ["", "/*/*/*.parquet"])
def test_a_table_on_an_object_store_is_read_by_its_log(lake, monkeypatch, pattern):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    MemoryFileSystem().put(str(lake), "/lab/t", recursive=True)
    assert_reads_as(f"memory://lab/t{pattern}", DeltaTable(lake).to_pandas())


def edit_log(path, change):
    log = min((path / "_delta_log").glob("*.json"))
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    for action in actions:
        for kind in action.keys() & change.keys():
            action[kind] |= change[kind]
    log.write_text("\n".join(map(json.dumps, actions)))
    for checksum in log.parent.glob("*.crc"):
        checksum.unlink()


def test_partition_values_come_from_the_log_and_not_the_folders(tmp_path):
    write_deltalake(tmp_path, FRAME.assign(year=9), partition_by=["year"])
    edit_log(tmp_path, {"add": {"partitionValues": {"year": "2020"}}})
    assert_reads_as(tmp_path, FRAME.assign(year=2020))


def test_a_change_to_the_log_alone_is_not_taken_for_done(tmp_path):
    write_deltalake(tmp_path / "t", FRAME, partition_by=["year"])
    job = {"input": f"{tmp_path}/t/*/*.parquet", "steps": ["svd"], "output": f"{tmp_path}/out"}
    dimpipe.run(job)
    DeltaTable(tmp_path / "t").delete("year = 9")
    with pytest.raises(DimpipeError, match="overwrite"):
        dimpipe.run(job)
    with pytest.raises(DimpipeError, match="no rows of the latest version"):
        dimpipe.read(tmp_path / "t/year=9")


VECTOR = {"storageType": "u", "pathOrInlineDv": "a" * 20, "sizeInBytes": 40, "cardinality": 2}


@pytest.mark.parametrize(
    ("setting", "change", "cause"),
    [
        ({"enableDeletionVectors": "true"}, {"deletionVector": VECTOR}, "deletionVectors.*PURGE"),
        ({"columnMapping.mode": "name"}, {}, "columnMapping"),
        ({}, {"path": "file:///elsewhere/x.parquet"}, "outside its folder"),
        ({}, {"path": "lost.parquet"}, r"lost\.parquet is missing"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, setting, change, cause):
    write_deltalake(tmp_path, FRAME, configuration={f"delta.{k}": v for k, v in setting.items()})
    edit_log(tmp_path, {"add": change})
    with pytest.raises(DimpipeError, match=cause):
        dimpipe.read(tmp_path)


def test_deletion_vectors_that_are_allowed_but_unused_do_no_harm(tmp_path):
    write_deltalake(tmp_path, FRAME, configuration={"delta.enableDeletionVectors": "true"})
    assert_reads_as(tmp_path, FRAME)


def test_the_missing_extra_is_named(lake, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DimpipeError, match=r"dimpipe\[delta\]"):
        dimpipe.read(lake)


@pytest.mark.parametrize("pattern", ["", "t", "t/data", "t/*/*.parquet", "t/data/0.parquet"])
@pytest.mark.parametrize(
    ("marker", "kind"),
    [("metadata/00001-a.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_other_tables_are_refused_from_any_side(tmp_path, monkeypatch, pattern, marker, kind):
    for file in (tmp_path / "t/data/0.parquet", tmp_path / "t" / marker):
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    FRAME.to_parquet(tmp_path / "t/data/0.parquet")
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    MemoryFileSystem().put(str(tmp_path), "/lab", recursive=True)
    for path in (tmp_path / pattern, f"memory://lab/{pattern}"):
        with pytest.raises(DimpipeError, match=f"/t is an? {kind} table"):
            dimpipe.read(path)
