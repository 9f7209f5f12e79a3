"""Dimensionality reduction and feature selection for data larger than memory.

Names are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dimpipe.registry import STEPS as _STEPS

if TYPE_CHECKING:
    from dimpipe.base.pipeline import Pipeline as Pipeline
    from dimpipe.data.dataset import Dataset as Dataset
    from dimpipe.engine.session import settings as settings
    from dimpipe.errors import DimpipeError as DimpipeError
    from dimpipe.io.dispatch import read as read
    from dimpipe.job.apply import apply as apply
    from dimpipe.job.convert import convert as convert
    from dimpipe.job.plan import plan as plan
    from dimpipe.job.run import run as run
    from dimpipe.result.export import export as export
    from dimpipe.result.model import load as load

__version__ = "0.1.0"

_PATHS = [
    "data.dataset.Dataset",
    "base.pipeline.Pipeline",
    "engine.session.settings",
    "errors.DimpipeError",
    "job.apply.apply",
    "job.convert.convert",
    "job.plan.plan",
    "job.run.run",
    "io.dispatch.read",
    "result.export.export",
    "result.model.load",
]
_MODULES = {name: module for module, _, name in (path.rpartition(".") for path in _PATHS)}

_ESTIMATORS = {path.rpartition(".")[2]: name for name, path in _STEPS.items()}

__all__ = sorted(_MODULES | _ESTIMATORS)


def __getattr__(name: str) -> Any:
    if name in _ESTIMATORS:
        return import_module("dimpipe.base.estimators").estimator_class(_ESTIMATORS[name])
    if name not in _MODULES:
        raise AttributeError(f"module 'dimpipe' has no attribute {name!r}")
    return getattr(import_module(f"dimpipe.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
