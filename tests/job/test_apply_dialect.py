"""`apply` reads a file of the training format with the job's options for text."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

import dimpipe

X = np.array([[1382, 7], [4120, 2], [2527, 3], [9980, 1]])
GROUPED = "a;b\n1.382;7\n4.120;2\n2.527;3\n9.980;1\n"


def test_apply_uses_the_jobs_options_unless_others_are_set(command):
    Path("x.csv").write_text(GROUPED)
    Path("plain.csv").write_text("a;b\n" + "".join(f"{a}.000;{b}\n" for a, b in X))
    dimpipe.run({"input": {"path": "x.csv", "decimal": ","}, "steps": ["pca"], "output": "out"})
    assert command("apply", "out", "x.csv", "same.csv").status == 0
    assert '"decimal"' in command("apply", "out", "plain.csv", "other.csv").err
    assert command("apply", "out", "plain.csv", "other.csv", "--set", "input.decimal=.").status == 0
    for rows in ("same.csv", "other.csv"):
        assert_allclose(pd.read_csv(rows)[["pca0", "pca1"]], PCA().fit_transform(X))


def test_apply_skips_the_footer_that_the_job_did(command):
    Path("x.csv").write_text("a,b\n" + "".join(f"{a},{b}\n" for a, b in X) + "0,0\n")
    dimpipe.run({"input": {"path": "x.csv", "skip_footer": 1}, "steps": ["pca"], "output": "out"})
    assert "1 line at the end skipped" in command("apply", "out", "x.csv", "rows.csv").out
    assert_allclose(pd.read_csv("rows.csv")[["pca0", "pca1"]], PCA().fit_transform(X))
