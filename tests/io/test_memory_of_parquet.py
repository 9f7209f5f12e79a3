"""Parquet layouts that once broke the budget. These run the real command."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.processes import assert_inside_budget

JOB = {"input": "x.parquet", "steps": [{"pca": {"n_components": 3}}]}


def test_a_wide_table_in_many_row_groups(tmp_path):
    random = np.random.default_rng(0)
    x = (random.normal(size=(2000, 3)) @ random.normal(size=(3, 20))).astype(np.float32)
    table = pa.table({f"x{at}": column for at, column in enumerate(x)})
    with pq.ParquetWriter(tmp_path / "x.parquet", table.schema) as writer:
        for _ in range(60):
            writer.write_table(table)
    assert_inside_budget(tmp_path, JOB | {"memory": "500MB"})


def test_a_row_group_of_lists_that_is_larger_than_the_budget(tmp_path):
    values = pa.array(np.resize(np.arange(251, dtype=np.uint8), 150_000 * 400))  # 480 MB as floats
    table = pa.table({"e": pa.FixedSizeListArray.from_arrays(values, 400)})
    pq.write_table(table, tmp_path / "x.parquet")
    assert_inside_budget(tmp_path, JOB | {"memory": "450MB"})
    shutil.rmtree(tmp_path)
