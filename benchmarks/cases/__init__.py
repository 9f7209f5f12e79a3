"""The cases, in a module for each subject, which lists them as `CASES`.

Those that dimpipe was tuned on come first. The rest are the survey, which times every part of
dimpipe on other inputs. NumPy is the only library that a module may import at its top, so that no
contestant pays for another's.
"""

from importlib import import_module

from benchmarks.case import Case

SUBJECTS = [
    "preprocessing",
    "pca",
    "genotypes",
    "cells",
    "climate",
    "factors",
    "projections",
    "kernels",
    "manifolds",
    "readers",
    "selection",
    "wrappers",
    "elimination",
    "subsets",
    "evaluation",
    "workers",
    "remote",
    "growth",
    "labels",
    "embeddings",
]


def cases_of(subject: str) -> list[Case]:
    return import_module(f"benchmarks.cases.{subject}").CASES
