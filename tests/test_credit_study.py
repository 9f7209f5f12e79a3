"""The study of selection on a credit table."""

import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from workflows.credit.table import NEAR_COPIES, PLANTED


def test_the_credit_study_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("lightgbm")
    from workflows.credit import __main__ as credit

    quick = "n_estimators: 15, num_leaves: 8, learning_rate: 0.25"
    job = credit.JOB.read_text().replace("n_estimators: 60, num_leaves: 15", quick)
    (tmp_path / "job.yaml").write_text(job.replace("evaluate: {test: 0.2}", ""))
    monkeypatch.setattr(credit, "JOB", tmp_path / "job.yaml")
    monkeypatch.setattr(sys, "argv", ["credit", "--rows", "12000", "--folder", str(tmp_path)])
    credit.main()
    aucs = dict(
        re.findall(r"^\| ([\w, ]+) \| \d+ \| \d+ \| (\S+) \|", capsys.readouterr().out, re.M)
    )
    assert float(aucs["dimpipe"]) > max(float(aucs["RFE, as many"]), float(aucs["RFE, 15"])) - 0.003
    kept, given = (pq.read_table(tmp_path / f"{one}.parquet") for one in ("selected", "february"))
    # These few rows and trees do not show the interaction.
    expected = set(PLANTED) - {"rate_change", "term_change"}
    assert expected <= {NEAR_COPIES.get(name, name) for name in kept.column_names}
    for name in set(PLANTED) & set(kept.column_names):
        column = kept[name]
        column = column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column
        assert column.equals(given[name])
