"""One side of a trial: `python -m workflows.survey.child ACTION TRIAL FOLDER OUTPUT STARTED`."""

import json
import pickle
import resource
import sys
import time
from pathlib import Path
from typing import Any

from workflows.benchmarks.case import Stopwatch
from workflows.benchmarks.encoding import write_rows
from workflows.benchmarks.process import RSS_UNIT
from workflows.survey import trials_by_module
from workflows.survey.growth import GROWTH
from workflows.survey.trial import Fitted, Trial


def time_dimpipe(trial: Trial, folder: Path, output: Path) -> tuple[dict[str, float], Any, Any]:
    """The times through the Python API, the rows and the model."""
    import dimpipe
    from dimpipe.base.estimators import estimator_class

    if trial.sections:
        run = dimpipe.run
        with Stopwatch() as fit:
            run(trial.job(folder) | {"output": str(output / "python")})
        return {"fit": fit.seconds}, None, output / "python"

    named = [(one, {}) if isinstance(one, str) else next(iter(one.items())) for one in trial.steps]
    steps = [estimator_class(name)(**parameters) for name, parameters in named]
    model = steps[0] if len(steps) == 1 else dimpipe.Pipeline(steps)
    read = dimpipe.read
    x, y = (None, None) if trial.from_file else trial.input.load(folder)
    rows_from_fit = trial.peer is not None and trial.peer.rows_from_fit

    def in_memory(rows: Any) -> Any:
        return rows.to_numpy() if isinstance(rows, dimpipe.Dataset) else rows

    with Stopwatch() as fit:
        x = read(**trial.input.section(folder)) if trial.from_file else x
        rows = in_memory(model.fit_transform(x, y)) if rows_from_fit else model.fit(x, y)
    if steps[-1].name == "covariance":
        return {"fit": fit.seconds}, None, steps[-1]
    with Stopwatch() as transform:
        x = read(**trial.input.section(folder)) if trial.from_file else x
        placed = in_memory(model.transform(x))
    times = {"fit": fit.seconds, "transform": transform.seconds}
    return times, rows if rows_from_fit else placed, steps[-1]


def time_peer(trial: Trial, folder: Path, output: Path, started: float) -> tuple[dict, Fitted]:
    """One process stands for four: `run` and `apply` are sums of its stages.

    That favours the peer, which saves no model, loads none and never has to exit.
    """
    import zarr  # noqa: F401  (counted among the imports)

    model = trial.peer.build()
    imports = time.time() - started
    with Stopwatch() as load:
        x, y = trial.input.load(folder)
    with Stopwatch() as fit:
        rows = (model.fit_transform if trial.peer.rows_from_fit else model.fit)(x, y)
    rows = rows if trial.peer.rows_from_fit else None
    reading = load.seconds * trial.from_file
    times = {"fit": fit.seconds + reading, "run": imports + load.seconds + fit.seconds}
    times["peak"] = peak_bytes()
    if hasattr(model, "transform") and not trial.sections:
        with Stopwatch() as transform:
            placed = model.transform(x)
        times["transform"] = transform.seconds + reading
        times["apply"] = imports + load.seconds + transform.seconds
        if rows is None:
            rows, times["peak"] = placed, peak_bytes()
            times["run"] += transform.seconds
    if rows is not None and trial.commands:
        with Stopwatch() as write:
            sparse = hasattr(rows, "indptr")
            for number, part in enumerate([rows.data, rows.indices] if sparse else [rows]):
                write_rows(output / f"rows{number}.zarr", part)
        times |= {key: times[key] + write.seconds for key in ("run", "apply") if key in times}
    return times, Fitted(x, y, rows, model)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT


def main(action: str, name: str, *rest: str) -> None:
    trials = {one.name: one for some in [*trials_by_module().values(), GROWTH] for one in some}
    trial, folder = trials[name], Path(rest[0])
    if action == "prepare":
        trial.input.write(folder, int(rest[1]))
        return
    output = Path(rest[1])
    if action == "dimpipe":
        figures, *answer = time_dimpipe(trial, folder, output)
        (output / "answer.pickle").write_bytes(pickle.dumps(answer))
    else:
        # The peers' Python judges both sides, since only it may be able to load the input.
        figures, (x, y) = {}, (None, None) if trial.peer else trial.input.load(folder)
        if trial.peer:
            figures, theirs = time_peer(trial, folder, output, float(rest[2]))
            figures["quality"], x, y = float(trial.measure.judge(theirs)), theirs.x, theirs.y
        ours = Fitted(x, y, *pickle.loads((output / "answer.pickle").read_bytes()))
        figures["our_quality"] = float(trial.measure.judge(ours))
    (output / f"{action}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
