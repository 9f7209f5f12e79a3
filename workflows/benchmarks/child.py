"""Does one piece of a benchmark: `python -m workflows.benchmarks.child ACTION CASE FOLDER ...`."""

import json
import sys
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from workflows.benchmarks.case import Case, Command, Outcome

MODULES = ["pca", "kernel_pca", "manifold", "factors", "selection", "readers", "clusters", "sweep"]


def all_cases() -> dict[str, Case]:
    modules = [import_module(f"workflows.benchmarks.{name}") for name in MODULES]
    return {case.name: case for module in modules for case in module.CASES}


def main(action: str, name: str, folder: str, *rest: str) -> None:
    case, data = all_cases()[name], Path(folder)
    if action == "prepare":
        case.prepare(data, float(rest[0]))
        return
    contestant, output = case.contestants[int(rest[0])], Path(rest[1])
    report = output / "outcome.json"
    if action == "run":
        outcome = contestant.run(data, output)
        report.write_text(json.dumps(asdict(outcome), default=lambda array: array.tolist()))
        return
    if isinstance(contestant, Command):
        import dimpipe

        passes = json.loads((output / "result/run.json").read_text())["passes"]
        outcome = Outcome(contestant.answer(dimpipe.load(output / "result")), passes)
    else:
        outcome = Outcome(**json.loads(report.read_text()))
    print(json.dumps(float(case.judge(data, outcome.answer))), json.dumps(outcome.passes))


if __name__ == "__main__":
    main(*sys.argv[1:])
