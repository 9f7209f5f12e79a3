"""Runs the contestants of each case in turn, round after round, and prints a Markdown table."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from workflows.benchmarks.case import Case, Command
from workflows.benchmarks.child import all_cases
from workflows.benchmarks.process import execute, warm_cache

CHILD = ["-m", "workflows.benchmarks.child"]


@dataclass
class Record:
    seconds: list[float] = field(default_factory=list)
    peak: int = 0
    quality: float = float("nan")
    passes: int | None = None


def main() -> None:
    cases = all_cases()
    parser = argparse.ArgumentParser(prog="python -m workflows.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(cases)}")
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the inputs")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-data"))
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--only", default="", help="contestants whose names hold this text")
    options = parser.parse_args()
    for name in options.cases or cases:
        case = cases[name]
        folder = prepared(cases[case.data or name], options)
        if options.rounds:
            print(table(case, contest(case, folder, options)), flush=True)


def prepared(case: Case, options: argparse.Namespace) -> Path:
    folder = (options.folder / f"{case.name}-{options.scale:g}").absolute()
    if not (folder / "ready").exists():
        folder.mkdir(parents=True, exist_ok=True)
        execute([options.peers, *CHILD, "prepare", case.name, folder, options.scale])
        (folder / "ready").touch()
    return folder


def contest(case: Case, folder: Path, options: argparse.Namespace) -> dict[str, Record]:
    output = folder / "output"
    records = {one.name: Record() for one in case.contestants if options.only in one.name}
    for round_number in range(options.rounds):
        for number, contestant in enumerate(case.contestants):
            if contestant.name not in records or (contestant.slow and round_number):
                continue
            shutil.rmtree(output, ignore_errors=True)
            output.mkdir()
            place = [case.name, folder, number, output]
            if isinstance(contestant, Command):
                job = contestant.job(folder) | {"output": "result"}
                (output / "job.yaml").write_text(json.dumps(job))
                command = [sys.executable, "-m", "dimpipe", "run", output / "job.yaml"]
            else:
                ours = contestant.name.startswith("dimpipe")
                command = [sys.executable if ours else options.peers, *CHILD, "run", *place]
            warm_cache(folder)
            seconds, peak = execute(command)
            record = records[contestant.name]
            if (output / "outcome.json").exists():
                seconds = json.loads((output / "outcome.json").read_text())["seconds"] or seconds
            record.seconds.append(seconds)
            record.peak = max(record.peak, peak)
            if round_number == 0:
                verdict = subprocess.check_output(
                    list(map(str, [sys.executable, *CHILD, "judge", *place]))
                )
                record.quality, record.passes = map(json.loads, verdict.split())
    shutil.rmtree(output, ignore_errors=True)
    return records


def table(case: Case, records: dict[str, Record]) -> str:
    lines = [
        f"### {case.title}",
        "",
        f"| Contestant | Time | Ratio | Peak memory | Passes | {case.measure} |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    ours = statistics.median(next(iter(records.values())).seconds)
    for name, record in records.items():
        seconds = statistics.median(record.seconds)
        quality = f"{record.quality:.0e}" if 0 < record.quality < 0.01 else f"{record.quality:.4g}"
        once = " (one run)" * (len(record.seconds) == 1)
        lines.append(
            f"| {name}{once} | {seconds:.3g} s | {seconds / ours:.1f}x "
            f"| {record.peak / 1e9:.2f} GB | {record.passes or ''} | {quality} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
