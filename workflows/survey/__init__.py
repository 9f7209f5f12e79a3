"""Times every part of dimpipe beside its best peer, on inputs that nothing was tuned to.

    python -m workflows.survey [NAME ...] --peers .venv-peers/bin/python

A name is a module of trials, the start of a trial's name, or `growth`. Each module in `MODULES`
lists its `TRIALS`, and imports libraries only inside its functions, so that no contestant pays for
another's.
"""

from importlib import import_module

from workflows.survey.trial import Trial

MODULES = [
    "linear",
    "factors",
    "kernels",
    "manifolds",
    "readers",
    "selection",
    "evaluation",
]


def trials_by_module() -> dict[str, list[Trial]]:
    return {name: import_module(f"workflows.survey.{name}").TRIALS for name in MODULES}
