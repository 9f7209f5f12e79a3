"""Jobs on so many rows that their labels alone are more than the budget."""

from pathlib import Path

import numpy as np

from benchmarks.case import Case
from benchmarks.contestants import Command
from benchmarks.inputs import survey_input

CLASSES = ["B cell", "monocyte", "natural killer cell", "CD4-positive, alpha-beta memory T cell"]
GROUP_ROWS = 500_000


def write_visits(folder: Path, rows: int) -> None:
    """Four columns, of which the first two decide the labels. A user has about 50 rows."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    def table(count: int) -> pa.Table:
        x = random.random((5, count), np.float32)
        first, second = x[:2] + 0.5 * x[4]
        users = pa.array(random.integers(max(rows // 50, 20), size=count)).cast(pa.string())
        labels = {
            "kind": pa.array(CLASSES).take((first > 0.75) + 2 * (second > 0.75)),
            "rare": (first > 1.25).astype(np.int8),
            "user": pc.binary_join_element_wise("user", users, "-"),
        }
        return pa.table(dict(zip("abcd", x, strict=False)) | labels)

    random = np.random.default_rng(0)
    with pq.ParquetWriter(folder / "x.parquet", table(1).schema, use_dictionary=["kind"]) as file:
        for top in range(0, rows, GROUP_ROWS):
            file.write_table(table(min(GROUP_ROWS, rows - top)))


def visits_job(**labels: str) -> dict:
    return {
        "input": {"columns": list("abcd"), **labels},
        "steps": [{"select_filter": {"n_features": 2}}],
        "evaluate": True,
        "memory": "600MB",
    }


VISITS = survey_input("visits", "100,000,000 x 4 float32, Parquet", 100_000_000, write_visits)


def _case(name: str, title: str, **labels: str) -> Case:
    contestant = Command("dimpipe", visits_job(**labels), "x.parquet", judged=False)
    title = f"`select_filter`, `evaluate`, {title}, `memory: 600MB`"
    return Case(f"labels-{name}", title, VISITS, None, [contestant])


CASES = [
    _case("text", "text target and text groups", target="kind", groups="user"),
    _case("rare", "a rare class, by `roc_auc`", target="rare"),
]
