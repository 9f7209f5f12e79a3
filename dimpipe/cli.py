"""The command line: parses, calls, prints. Heavy imports wait inside the commands."""

import errno
import gc
import io
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import dimpipe
from dimpipe.errors import DimpipeError
from dimpipe.units import counted

app = typer.Typer(
    help="Dimensionality reduction and feature selection for data larger than memory.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# These mean that the user gave a bad path, and so exit with status 2.
_PATH_ERRORS = {errno.ENOENT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR}
_WRITABLE = (
    "A .csv, .tsv, .parquet, .npy, .npz, .h5ad, .nc, .eigenvec or .eigenval; or NAME.parquet/ for "
    "shards."
)

ResultPath = Annotated[str, typer.Argument(metavar="RESULT", help="A finished result.")]
JobFile = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="The job.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a value, such as pca.n_components=10."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier output.")]
Cluster = Annotated[Path | None, typer.Option(metavar="FILE", help="A site's cluster section.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Peak memory, such as 4GB.")]
Vector = Annotated[
    str | None, typer.Option(metavar="NAME", help="Write the values as one Parquet list column.")
]
DType = Annotated[str | None, typer.Option(metavar="TYPE", help="float16, float32 or float64.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dimpipe {dimpipe.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    job: JobFile,
    memory: Memory = None,
    cluster: Cluster = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a job, write its result and print a summary. A run that was cut off carries on."""
    changes = _parsed(overrides, memory=memory)
    with _whole_process():
        print(dimpipe.run(job, changes, overwrite=overwrite, cluster=cluster))


@app.command()
def plan(
    job: JobFile, memory: Memory = None, cluster: Cluster = None, overrides: Overrides = None
) -> None:
    """Check a job and say what it would do. It prints the solver, passes, memory and disk."""
    changes = _parsed(overrides, memory=memory)
    with _whole_process():
        print(dimpipe.plan(job, changes, cluster=cluster))


@app.command()
def apply(
    result: ResultPath,
    data: Annotated[str, typer.Argument(metavar="INPUT", help="The new rows.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder, or as for export.")],
    original: Annotated[
        bool, typer.Option("--original", help="Write selected columns as the input has them.")
    ] = False,
    least_squares: Annotated[
        bool, typer.Option("--least-squares", help="Fit a row with gaps on the columns it has.")
    ] = False,
    vector: Vector = None,
    dtype: DType = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Transform new rows with a fitted result."""
    changes = _parsed(overrides, memory=memory)
    options: dict[str, Any] = {"original": original, "vector": vector, "dtype": dtype}
    options["least_squares"] = least_squares
    with _whole_process():
        print(
            dimpipe.apply(
                result, data, output, changes, overwrite=overwrite, cluster=cluster, **options
            )
        )


@app.command()
def update(
    result: ResultPath,
    data: Annotated[str, typer.Argument(metavar="INPUT", help="Only the new rows.")],
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder for the new model.")],
    memory: Memory = None,
    cluster: Cluster = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Merge new rows into a result's model, without reading the old ones."""
    changes = _parsed(overrides, memory=memory)
    with _whole_process():
        print(dimpipe.update(result, data, output, changes, overwrite=overwrite, cluster=cluster))


@app.command()
def export(
    result: ResultPath,
    file: Annotated[str, typer.Argument(metavar="FILE", help=_WRITABLE)],
    what: Annotated[
        str,
        typer.Option(
            metavar="TABLE",
            help="rows, loadings, variance, features, covariance, correlation, stability, "
            "predictions, projection or reconstruction.",
        ),
    ] = "rows",
    step: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Whose rows or table; by default the last."),
    ] = None,
    components: Annotated[
        int | None,
        typer.Option(metavar="K", help="Rebuild a reconstruction from only the first K."),
    ] = None,
    vector: Vector = None,
    dtype: DType = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the reduced rows, or a table of the model. Rows come with their ids and target."""
    with _whole_process("dimpipe.job.export"):
        rows, columns = dimpipe.export(
            result,
            file,
            what,
            step=step,
            components=components,
            vector=vector,
            dtype=dtype,
            overwrite=overwrite,
            memory=memory,
            cluster=cluster,
        )
    print(f"Wrote {file}: {counted(rows, 'row')} of {counted(columns, 'value')}.")


@app.command()
def convert(
    data: Annotated[str, typer.Argument(metavar="INPUT", help="Any data that dimpipe reads.")],
    output: Annotated[str, typer.Argument(metavar="OUT.zarr", help="The store to write.")],
    memory: Memory = None,
    cluster: Cluster = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Parse data once into Zarr, for many jobs to read quickly."""
    changes = _parsed(overrides, memory=memory)
    with _whole_process(), _without_a_job():
        print(dimpipe.convert(data, output, changes, overwrite=overwrite, cluster=cluster))


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="RESULT_OR_DATA")], overrides: Overrides = None
) -> None:
    """Describe a result, or how some data would be read."""
    from dimpipe.job.inspection import describe

    with _without_a_job():
        print(describe(path, _parsed(overrides)))


@app.command()
def init(
    job: JobFile = Path("job.yaml"),
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Suit the job to this data.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write a commented job that runs as it is: on your data, or on an example."""
    from dimpipe.job.config.starter import STARTER, write_new_job

    text = STARTER
    if data is not None:
        from dimpipe.job.recipes import suited_job

        with _without_a_job():
            text = suited_job(job, data, _parsed(overrides))
    elif overrides:
        raise DimpipeError('--set says how to read the data. Name that with "--data".')
    write_new_job(job, text)
    print(f'Wrote {job}. Run it with "dimpipe run {job}".')


@app.command()
def steps(
    names: Annotated[list[str] | None, typer.Argument(help="Only these steps.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="As a reference page.")] = False,
) -> None:
    """List every step and its parameters."""
    from dimpipe.job.config.reference import steps_as_markdown, steps_as_text

    print(steps_as_markdown() if markdown else steps_as_text(names or []))


@app.command()
def schema() -> None:
    """Print the JSON Schema of a job, for editors."""
    from dimpipe.job.config.reference import job_schema

    print(json.dumps(job_schema(), indent=2))


def _parsed(overrides: list[str] | None, **options: str | None) -> dict[str, Any]:
    from dimpipe.job.config.overrides import parse_override

    given = {name: value for name, value in options.items() if value is not None}
    return dict(map(parse_override, overrides or [])) | given


@contextmanager
def _whole_process(module: str = "dimpipe.job.run") -> Iterator[None]:
    """A session whose budget covers the whole process, including what it has imported."""
    # Imports make a great many lasting objects, which the collector would scan again and again.
    gc.disable()
    from dimpipe.engine.progress import progress_for_stderr
    from dimpipe.engine.session import using

    import_module(module)
    gc.freeze()
    gc.enable()
    with using(progress=progress_for_stderr(), whole_process=True), warnings.catch_warnings():
        warnings.showwarning = partial(_show_once, {})
        yield


@contextmanager
def _without_a_job() -> Iterator[None]:
    """Remedies are worded for a job's file. Say how a command that has none takes them."""
    try:
        yield
    except DimpipeError as error:
        if 'under "input"' in str(error).lower():
            error.args = (f"{error} Here, that is --set input.OPTION=VALUE.",)
        raise


def _show_once(shown: dict[str, object], message: object, *_: object) -> None:
    """Print each warning once, though an estimator may give it in many fits and threads."""
    first = object()
    if shown.setdefault(str(message), first) is first:
        sys.stderr.write(f"warning: {message}\n")


class _Stopped(BaseException):
    """Ctrl-C, or a queue's signal that time is up."""


def _stop(number: int, frame: object) -> None:
    # A queue may signal again while the journal is saved and workers are cancelled.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app()
    except _Stopped:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(1)
    except DimpipeError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"{place}{error.strerror or error}.", file=sys.stderr)
        sys.exit(2 if error.errno in _PATH_ERRORS else 1)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
