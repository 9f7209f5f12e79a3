"""Dimensionality reduction and feature selection for data larger than memory.

Names are imported on first use, so that the command line starts quickly. `__init__.pyi` declares
them for editors and type checkers.
"""

from typing import Any

from dimpipe import registry as _registry

__version__ = "0.2.0"

_PUBLIC = [
    "data.dataset.Dataset",
    "base.pipeline.Pipeline",
    "engine.session.settings",
    "errors.DimpipeError",
    "job.apply.apply",
    "job.convert.convert",
    "job.export.export",
    "job.plan.plan",
    "job.run.run",
    "job.update.update",
    "io.dispatch.read",
    "result.model.load",
]
_PATHS = {path.rpartition(".")[2]: path for path in _PUBLIC}
_STEP_NAMES = {path.rpartition(".")[2]: name for name, path in _registry.STEPS.items()}

__all__ = sorted(_PATHS | _STEP_NAMES)


def __getattr__(name: str) -> Any:
    if name in _STEP_NAMES:
        return _registry.resolve("base.estimators.estimator_class")(_STEP_NAMES[name])
    if name not in _PATHS:
        raise AttributeError(f"module 'dimpipe' has no attribute {name!r}")
    return _registry.resolve(_PATHS[name])


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
