"""Small data sets that need no file."""

import numpy as np

from dimpipe.core.dataset import Dataset
from dimpipe.declare import EXAMPLE
from dimpipe.errors import DataError, suggestion
from dimpipe.readers.options import Input
from dimpipe.store.memory import MemorySource


def _digits(name: str) -> Dataset:
    """1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), from scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = MemorySource(digits.data, name, owned=True)
    return Dataset(source, np.array(digits.feature_names, object), target=digits.target)


def _circles(name: str) -> Dataset:
    """5,000 points on two noisy concentric circles. The target is 1 on the inner one."""
    from sklearn.datasets import make_circles

    points, inner = make_circles(5000, factor=0.3, noise=0.05, random_state=0)
    source = MemorySource(points, name, owned=True)
    return Dataset(source, np.array(["x", "y"], object), target=inner)


_EXAMPLES = {f"{EXAMPLE}digits": _digits, f"{EXAMPLE}circles": _circles}


def read_example(options: Input) -> Dataset:
    if options.path not in _EXAMPLES:
        raise DataError(f'There is no "{options.path}". {suggestion(options.path, _EXAMPLES)}')
    return _EXAMPLES[options.path](options.path)
