"""The kinds of contestant, and the survey's way of setting dimpipe beside one peer."""

import json
import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Contestant, Input, Measure, Outcome
from benchmarks.inputs import input_section, load_arrays
from benchmarks.process import Stopwatch, execute, peak_bytes, seconds_since_start, touch_memory

JOBS = 2
"""The cores that either side is told to use, where it has to be told."""


@dataclass(frozen=True)
class Script(Contestant):
    """Any function of the two folders. If its whole process is timed, so is the measure."""

    function: Callable[[Path, Path], Outcome]

    def run(self, folder: Path, output: Path) -> Outcome:
        return self.function(folder, output)


@dataclass(frozen=True)
class Command(Contestant):
    """The whole process of `dimpipe run`."""

    job: dict[str, Any]
    """Without the paths of its input and output."""
    file: str = "x.zarr"
    _: KW_ONLY
    apply: bool = False
    """Also time `dimpipe apply`."""
    judged: bool = True
    count_imports: bool = True

    def run(self, folder: Path, output: Path) -> Outcome:
        job, result = _with_paths(self.job, folder, self.file, output), output / "result"
        (output / "job.yaml").write_text(json.dumps(job))
        program = [sys.executable, "-m", "dimpipe"]
        whole, peak = execute(*program, "run", output / "job.yaml")
        manifest = json.loads((result / "run.json").read_text())
        seconds = {"run": whole if self.count_imports else manifest["seconds"]}
        if self.apply:
            source = job["input"]["path"]
            seconds["apply"], _ = execute(*program, "apply", result, source, output / "applied")
        model = named("dimpipe.load")(result)[-1] if self.judged else None
        return Outcome(model, seconds, manifest["passes"], peak=peak)


def run_job(job: dict[str, Any], folder: Path, output: Path, file: str = "x.*") -> Outcome:
    """Times a call of `dimpipe.run` as `fit`. The answer is the manifest."""
    from dimpipe import run

    job = _with_paths(job, folder, file, output)
    with Stopwatch() as watch:
        result = run(job, overwrite=True)
    return Outcome(result.manifest, {"fit": watch.seconds}, result.manifest["passes"])


def _with_paths(job: dict[str, Any], folder: Path, file: str, output: Path) -> dict[str, Any]:
    return job | {
        "input": input_section(folder, file) | job.get("input", {}),
        "output": {"path": str(output / "result")} | job.get("output", {}),
    }


@dataclass(frozen=True)
class Estimator(Contestant):
    """Calls in Python, on anything with scikit-learn's interface."""

    build: Callable[[], Any]
    """Imports the library and makes the estimator, before the clock starts."""
    _: KW_ONLY
    rows_from_fit: bool = False
    """Time `fit_transform` as `fit`."""
    transform: bool = False
    """Also time `transform`, if there is one."""
    from_file: bool = False
    """Count reading the input in each call. Otherwise it is in memory beforehand."""
    load: Callable[[Path], tuple[Any, Any]] = load_arrays


@dataclass(frozen=True, kw_only=True)
class Dimpipe(Estimator):
    file: str = "x.*"
    settings: dict[str, Any] = field(default_factory=dict)

    def run(self, folder: Path, output: Path) -> Outcome:
        import dimpipe

        model = self.build()
        if self.from_file:
            read, y = partial(dimpipe.read, **input_section(folder, self.file)), None
        else:
            x, y = self.load(folder)

        def call(method: Callable, *target: Any) -> tuple[Any, float, int]:
            touch_memory()
            with dimpipe.settings(**self.settings) as session, Stopwatch() as watch:
                rows = method(read() if self.from_file else x, *target)
                if isinstance(rows, dimpipe.Dataset):
                    rows = rows.to_numpy()
            return rows, watch.seconds, len(session.passes)

        seconds = {}
        fit = model.fit_transform if self.rows_from_fit else model.fit
        fitted, seconds["fit"], passes = call(fit, y)
        rows = fitted if self.rows_from_fit else None
        if self.transform:
            placed, seconds["transform"], _ = call(model.transform)
            rows = placed if rows is None else rows
        return Outcome(model, seconds, passes, rows)


@dataclass(frozen=True, kw_only=True)
class Peer(Estimator):
    commands: bool = False
    """Also give `run` and `apply`, as sums of this one process's stages.

    That favours the peer, which saves no model, loads none and never has to exit.
    """

    def run(self, folder: Path, output: Path) -> Outcome:
        if self.commands or self.from_file:
            import_module("zarr")  # counts as an import, and not as reading or writing
        model = self.build()
        imports = seconds_since_start()
        with Stopwatch() as load:
            x, y = self.load(folder)
        touch_memory()
        with Stopwatch() as fit:
            fitted = model.fit_transform(x, y) if self.rows_from_fit else model.fit(x, y)
        rows = fitted if self.rows_from_fit else None
        peak = peak_bytes()
        calls, commands = {"fit": fit.seconds}, {"run": fit.seconds}
        if self.transform and hasattr(model, "transform"):
            touch_memory()
            with Stopwatch() as transform:
                placed = model.transform(x)
            calls["transform"] = commands["apply"] = transform.seconds
            if rows is None:  # a job would need this call too, to have rows to write
                rows, peak = placed, peak_bytes()
                commands["run"] += transform.seconds
        reading = load.seconds if self.from_file else 0
        seconds = {stage: reading + call for stage, call in calls.items()}
        if self.commands:
            touch_memory()
            with Stopwatch() as write:
                if rows is not None:
                    write_rows(output, rows)
            overhead = imports + load.seconds + write.seconds
            seconds |= {stage: overhead + calls_of_it for stage, calls_of_it in commands.items()}
        return Outcome(_last_step(model), seconds, 1 if self.from_file else None, rows, peak)


def load_fit_write(build: Callable[[], Any], folder: Path, output: Path) -> Outcome:
    """A peer's whole job, for a `Script`: it loads every row, reduces them and writes them."""
    model = build()
    write_rows(output, model.fit_transform(load_arrays(folder)[0]))
    return Outcome(_last_step(model), passes=1)


def _last_step(model: Any) -> Any:
    return model[-1] if hasattr(model, "steps") else model


class OnSample:
    """A peer fitted on some of the rows, as dimpipe is. It then places them all."""

    def __init__(self, build: Callable[[], Any], sample: Callable[[Any], Any]) -> None:
        self.model, self.sample = build(), sample

    def fit(self, x: Any, y: None) -> Any:
        return self.model.fit(self.sample(x))

    def fit_transform(self, x: Any, y: None) -> Any:
        return self.fit(x, y).transform(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


def encoding() -> dict[str, Any]:
    """Peers write their rows as dimpipe does: raw, with a checksum."""
    return {"compressors": [named("zarr.codecs.Crc32cCodec")()]}


def write_rows(output: Path, rows: Any) -> None:
    import zarr

    parts = [rows.data, rows.indices] if hasattr(rows, "indptr") else [rows]
    for number, part in enumerate(parts):
        zarr.create_array(output / f"rows{number}.zarr", data=part, **encoding())


def named(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def sklearn(path: str, *arguments: Any, **parameters: Any) -> Callable[[], Any]:
    """A function that imports a class such as "decomposition.PCA", and makes an instance."""
    return lambda: named(f"sklearn.{path}")(*arguments, **parameters)


def sklearn_peer(path: str, rows_from_fit: bool = False, **parameters: Any) -> Peer:
    name = path.rpartition(".")[2]
    return Peer(f"`{name}`", sklearn(path, **parameters), rows_from_fit=rows_from_fit)


def from_steps(*steps: str | dict[str, Any]) -> Callable[[], Any]:
    """A function that makes dimpipe's estimator for steps that are written as in a job."""

    def build() -> Any:
        import dimpipe

        # By name alone: looking at the classes would import every step's libraries.
        classes = {name.lower(): name for name in dimpipe.__all__}
        made = []
        for step in steps:
            [(name, parameters)] = [(step, {})] if isinstance(step, str) else step.items()
            if name.startswith("select_"):
                name = f"{name.removeprefix('select_')}_selector"
            made.append(getattr(dimpipe, classes[name.replace("_", "")])(**parameters))
        return made[0] if len(made) == 1 else dimpipe.Pipeline(made)

    return build


def survey_case(
    name: str,
    title: str,
    data: Input,
    steps: list[Any],
    peer: Peer | None,
    measure: Measure | None,
    *,
    file: str = "x.*",
    from_file: bool = False,
    transform: bool = True,
    commands: bool = False,
    **sections: Any,
) -> Case:
    """Both sides make the same calls in Python and, with `commands`, do the whole job as well.

    `sections` are more of the job for `dimpipe run`, such as `evaluate=False`.
    """
    job = {"steps": steps, **sections}
    calls = {"from_file": from_file, "transform": transform}
    calls["rows_from_fit"] = peer is not None and peer.rows_from_fit
    contestants: list[Contestant] = [Dimpipe("dimpipe", from_steps(*steps), file=file, **calls)]
    if commands:
        contestants.append(Command("dimpipe, commands", job, file, apply=transform, judged=False))
    if peer:
        contestants.append(replace(peer, commands=commands, **calls))
    return Case(name, title, data, measure, contestants, job)
