"""Every example in the docs, and every config, runs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import dimpipe
from dimpipe.job.config.reference import steps_as_markdown

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall("^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def numbers(text):
    return set(re.findall(r"\d[\d.,]*\d|\d", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_on_a_page_run_in_order(page, command):
    """Python blocks share their variables. A whole job is saved under the name in its first line,
    or else run. Text that follows commands is their output, and must have the true figures.
    """
    variables, printed = {}, None
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "text" and printed:
            assert numbers(code) <= numbers(printed), printed
        printed = ""
        if language == "python":
            exec(code, variables)
        elif language == "yaml" and (named := re.match(r"# (\S+\.yaml)\n", code)):
            Path(named[1]).write_text(code)
        elif language == "yaml" and re.search("^input:.*^(steps|compare):", code, re.M | re.S):
            Path("job.yaml").write_text(code)
            dimpipe.run("job.yaml", overwrite=True)
        elif language == "sh":
            for line in re.findall("^dimpipe (.*)", code, re.M):
                outcome = command(*shlex.split(line, comments=True))
                assert outcome.status == 0, outcome.err
                printed += outcome.out


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    links = [f"({page.relative_to(ROOT).as_posix()})" for page in PAGES[1:]]
    assert [link for link in links if link not in PAGES[0].read_text()] == []


def test_the_step_reference_is_current():
    assert (ROOT / "docs/reference/steps.md").read_text() == steps_as_markdown() + "\n", (
        "run: make docs"
    )


@pytest.mark.parametrize("job", sorted((ROOT / "configs").iterdir()), ids=lambda job: job.name)
def test_a_config_runs(job, tmp_path):
    copy = shutil.copytree(ROOT / "configs", tmp_path / "configs") / job.name
    assert dimpipe.load(dimpipe.run(copy))[-1].findings()
