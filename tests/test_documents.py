"""Every example in the docs, every config and every study runs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dimpipe
from dimpipe.job.reference import steps_as_markdown

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page, tmp_path, monkeypatch):
    """Python blocks share their variables. A YAML block with `input` and `steps` is a whole job."""
    monkeypatch.chdir(tmp_path)
    variables = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(code, variables)
        elif language == "yaml" and all(
            re.search(f"^{key}:", code, re.M) for key in ("input", "steps")
        ):
            Path("job.yaml").write_text(code)
            dimpipe.run("job.yaml", overwrite=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_step_reference_is_current():
    assert (ROOT / "docs/steps.md").read_text() == steps_as_markdown() + "\n", "run: make docs"


@pytest.mark.parametrize("job", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda job: job.name)
def test_a_config_runs(job, tmp_path):
    copy = shutil.copytree(ROOT / "configs", tmp_path / "configs") / job.name
    assert dimpipe.load(dimpipe.run(copy))[-1].findings()


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_out_of_core_study_runs(tmp_path):
    printed = python("workflows.out_of_core", "--rows", 20_000, "--folder", tmp_path)
    assert "20,000 rows x 32 columns" in printed


def test_the_benchmarks_run(tmp_path):
    options = ["--scale", 0.005, "--rounds", 1, "--only", "dimpipe", "--folder", tmp_path]
    row = python("workflows.benchmarks", "tall", *options).strip().splitlines()[-1]
    assert float(row.split("|")[-2]) < 1e-4
