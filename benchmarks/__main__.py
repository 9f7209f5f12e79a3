"""Runs the contestants of each case in turn, round after round, and prints Markdown tables."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from benchmarks import published, tables
from benchmarks.case import STAGES, Case, is_peer
from benchmarks.cases import SUBJECTS, cases_of
from benchmarks.process import execute

CHILD = ["-m", "benchmarks.child"]
# After the first round, a peer stops if it took this many times as long as another.
OUTRUN = 1.3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=["*"],
        help=f"a case, a pattern such as pca-*, main, survey, or one of: {', '.join(SUBJECTS)}",
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the inputs")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-data"))
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--only", default="", help="contestants whose names hold this text")
    parser.add_argument("--list", action="store_true", help="name the cases; run nothing")
    parser.add_argument("--show", action="store_true", help="print the last figures; run nothing")
    parser.add_argument("--publish", action="store_true", help="put the figures in the manual")
    options = parser.parse_args()
    if options.publish and (options.scale != 1 or options.only):
        parser.error("only whole cases at their full size are published")
    measured = []
    for subject, case in chosen_cases(options.names):
        if options.list:
            print(f"{case.name}: {case.title}; {case.input.title}")
            continue
        saved = options.folder / f"figures/{case.name}-{options.scale:g}.json"
        results = latest = json.loads(saved.read_text()) if saved.exists() else {}
        if not options.show:
            results = run_case(subject, case, options)
            saved.parent.mkdir(exist_ok=True)
            saved.write_text(json.dumps(latest | results))
        if results:
            print(tables.table(case, results), flush=True)
            measured.append((case, results))
    if surveyed := [results for case, results in measured if case.job]:
        print(tables.summary(surveyed))
    if options.publish:
        published.publish(measured, {case.name for _, case in chosen_cases(["*"])})


def chosen_cases(names: list[str]) -> list[tuple[str, Case]]:
    """The cases that the names stand for, each once and with its subject."""
    chosen = {}
    main = {row.case for row in published.ROWS}
    for name in names:
        matches = {
            case.name: (subject, case)
            for subject in SUBJECTS
            for case in cases_of(subject)
            if name in (subject, case.job and "survey", case.name in main and "main")
            or fnmatchcase(case.name, name)
        }
        if not matches:
            sys.exit(f'No case is called "{name}". "python -m benchmarks --list" names them.')
        chosen |= matches
    return list(chosen.values())


def run_case(subject: str, case: Case, options: argparse.Namespace) -> dict[str, tables.Figures]:
    """Prepares the input if need be, and returns the figures of each contestant that ran."""
    folder = (options.folder / f"{case.input.name}-{options.scale:g}").absolute()
    child = [*CHILD, subject, case.name, folder]
    if not (folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        execute(options.peers, *child, "prepare", options.scale)
        (folder / "ready").touch()
    runs: dict[str, list[tables.Figures]] = {}
    for round_number in range(options.rounds):
        for number, contestant in enumerate(case.contestants):
            if options.only not in contestant.name:
                continue
            if round_number and is_outrun(contestant.name, runs):
                continue
            python = options.peers if is_peer(contestant.name) else sys.executable
            command = [python, *child, "time" if round_number else "judge", number]
            before = numba_cache()
            figures = run_contestant(command, folder)
            if numba_cache() != before:  # compiling happens once in an installation
                figures = run_contestant(command, folder)
            runs.setdefault(contestant.name, []).append(figures)
    return {name: combine(its_runs) for name, its_runs in runs.items()}


def is_outrun(name: str, runs: dict[str, list[tables.Figures]]) -> bool:
    """Whether this is a peer whose first run was clearly slower than another peer's."""
    first = runs[name][0]
    stages = [stage for stage in STAGES if stage in first]
    rivals = [its[0] for other, its in runs.items() if is_peer(name) and is_peer(other)]
    return all(
        any(first[stage] > OUTRUN * rival[stage] for rival in rivals if stage in rival)
        for stage in stages
    )


def run_contestant(command: list, folder: Path) -> tables.Figures:
    output = folder / "output"
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    warm_cache(folder)
    seconds, _ = execute(*command)
    figures = json.loads((output / "figures.json").read_text())
    shutil.rmtree(output)
    if not any(stage in figures for stage in STAGES):
        figures["run"] = seconds
    return figures


def combine(runs: list[tables.Figures]) -> tables.Figures:
    """The median times and the highest peak, with the first run's passes and quality."""
    stages = [stage for stage in STAGES if stage in runs[0]]
    medians = {stage: statistics.median(run[stage] for run in runs) for stage in stages}
    peak = max(run["peak"] for run in runs)
    return runs[0] | medians | {"peak": peak, "runs": len(runs), "commit": commit()}


def commit() -> str:
    described = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(described, capture_output=True, text=True).stdout.strip()


def numba_cache() -> dict[Path, float]:
    """When each of dimpipe's compiled loops was saved."""
    package = Path(find_spec("dimpipe").origin).parent
    return {path: path.stat().st_mtime for path in package.rglob("*.nbc")}


def warm_cache(folder: Path) -> None:
    buffer = bytearray(2**22)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


if __name__ == "__main__":
    main()
