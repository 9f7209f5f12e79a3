"""What editors and type checkers are told of the public names is what a program gets."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import dimpipe
from dimpipe.registry import STEPS, step_class


@pytest.fixture(scope="module")
def declared():
    names = runpy.run_path(str(Path(dimpipe.__file__).with_suffix(".pyi")))
    return {name: names[name] for name in names if name[0] != "_" and name != "SklearnMixin"}


def test_the_stub_declares_every_public_name_and_no_other(declared):
    assert sorted(declared) == dimpipe.__all__
    for name, stub in declared.items():
        real = getattr(dimpipe, name)
        assert stub is real or stub.__bases__ == real.__bases__


@pytest.mark.parametrize("name", STEPS)
def test_an_estimators_signature_lists_its_parameters(name, declared):
    step = step_class(name)
    signature = inspect.signature(getattr(dimpipe, step.__name__))
    assert set(signature.parameters) == set(step.parameters().model_fields)
    assert inspect.signature(declared[step.__name__]) == signature


def test_a_selector_takes_groups_in_fit_transform_as_in_fit():
    x = np.random.default_rng(0).random((60, 4))
    y, groups = x[:, 2] > 0.5, np.arange(60) // 5
    selector = dimpipe.WrapperSelector(n_features=1)
    expected = selector.fit(x, y, groups=groups).transform(x)
    np.testing.assert_array_equal(selector.fit_transform(x, y, groups=groups), expected)
