"""Runs the trials in turn, keeps each one's latest figures, and prints them as Markdown."""

import argparse
import json
import shutil
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from workflows import survey
from workflows.benchmarks.process import execute, warm_cache
from workflows.survey import tables
from workflows.survey.growth import GROWTH
from workflows.survey.trial import Trial

CHILD = ["-m", "workflows.survey.child"]
DIMPIPE = [sys.executable, "-m", "dimpipe"]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m workflows.survey",
        description=survey.__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="by default, everything")
    parser.add_argument("--rounds", type=int, default=1, help="0 only prepares the inputs")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the rows")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-data/survey"))
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--show", action="store_true", help="print the kept figures; run nothing")
    options, races = parser.parse_args(), []
    for module, trials in (survey.trials_by_module() | {"growth": GROWTH}).items():
        starts = ("",) if module in options.names or not options.names else tuple(options.names)
        chosen = [one for one in trials if one.name.startswith(starts)]
        measure, table = (growth, tables.growth) if module == "growth" else (race, tables.races)
        if chosen and options.rounds:
            print("\n" + tables.HEADINGS[table], flush=True)
        for trial in chosen:
            kept = options.folder / f"{trial.name}-{options.scale:g}.json"
            if not options.show:
                prepared(trial, options, options.scale)
                if not options.rounds:
                    continue
                rounds = [compiled(measure, trial, options) for _ in range(options.rounds)]
                middle = {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}
                kept.write_text(json.dumps(middle))
            if kept.exists():
                figures = json.loads(kept.read_text())
                print(table(trial, figures), flush=True)
                if measure is race:
                    races.append(figures)
    if races:
        print("\n" + tables.summary(races))


def prepared(trial: Trial, options: argparse.Namespace, scale: float) -> Path:
    rows = trial.input.rows_at(scale)
    folder = (options.folder / f"{trial.input.name}-{rows}").absolute()
    if not (folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        execute([options.peers, *CHILD, "prepare", trial.name, folder, rows])
        (folder / "ready").touch()
    warm_cache(folder)
    return folder


def compiled(measure, trial: Trial, options: argparse.Namespace) -> dict[str, float]:
    """Measures again if Numba had to compile, which happens once in an installation."""
    package = Path(find_spec("dimpipe").origin).parent

    def kernels() -> dict[Path, float]:
        return {path: path.stat().st_mtime for path in package.rglob("*.nbc")}

    output = (options.folder / f"{trial.name}-output").absolute()
    for _ in range(2):
        before = kernels()
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        figures = measure(trial, options, output)
        shutil.rmtree(output)
        if kernels() == before:
            break
    return figures


def race(trial: Trial, options: argparse.Namespace, output: Path) -> dict[str, float]:
    folder = prepared(trial, options, options.scale)
    place = [trial.name, folder, output]
    execute([sys.executable, *CHILD, "dimpipe", *place])
    figures = json.loads((output / "dimpipe.json").read_text())
    if trial.commands:
        figures["run"], figures["peak"] = run_job(trial.job(folder) | trial.settings, output)
        if "transform" in figures:
            section = trial.input.section(folder)
            command = ["apply", output / "result", section["path"], output / "applied"]
            figures["apply"], _ = execute([*DIMPIPE, *command])
    execute([options.peers, *CHILD, "peer", *place, time.time()])
    theirs = json.loads((output / "peer.json").read_text())
    figures["quality"] = theirs.pop("our_quality")
    return figures | {f"peer_{key}": value for key, value in theirs.items()}


def growth(trial: Trial, options: argparse.Namespace, output: Path) -> dict[str, float]:
    figures = {}
    for size, share in [("small", 0.1), ("large", 1)]:
        job = trial.job(prepared(trial, options, options.scale * share))
        _, figures[f"{size}_peak"] = run_job(job | trial.settings, output)
        manifest = json.loads((output / "result/run.json").read_text())
        figures[size], figures["passes"] = manifest["seconds"], manifest["passes"]
        shutil.rmtree(output / "result")
    return figures


def run_job(job: dict, output: Path) -> tuple[float, int]:
    place = {"path": "result", **job.get("output", {})}
    (output / "job.yaml").write_text(json.dumps(job | {"output": place}))
    return execute([*DIMPIPE, "run", output / "job.yaml"])


if __name__ == "__main__":
    main()
