"""Prepares one input, or runs one contestant.

python -m benchmarks.child SUBJECT CASE FOLDER prepare SCALE
python -m benchmarks.child SUBJECT CASE FOLDER time|judge NUMBER
"""

import json
import sys
from pathlib import Path

from benchmarks.cases import cases_of
from benchmarks.process import peak_bytes


def main(subject: str, name: str, path: str, action: str, argument: str) -> None:
    case = next(case for case in cases_of(subject) if case.name == name)
    folder = Path(path)
    if action == "prepare":
        case.input.write(folder, float(argument))
        return
    outcome = case.contestants[int(argument)].run(folder, folder / "output")
    # The peak is read before the judge adds to it.
    figures = {**outcome.seconds, "peak": outcome.peak or peak_bytes(), "passes": outcome.passes}
    if action == "judge" and case.measure and outcome.answer is not None:
        figures["quality"] = float(case.measure.judge(outcome, folder))
    (folder / "output/figures.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
