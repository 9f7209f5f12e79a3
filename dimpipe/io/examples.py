"""Small data sets that need no file."""

import numpy as np

from dimpipe.data.dataset import Dataset
from dimpipe.data.grid import Grid
from dimpipe.errors import DataError, suggestion
from dimpipe.io.columns import select_from_matrix
from dimpipe.io.request import Request
from dimpipe.params import EXAMPLE
from dimpipe.storage.source import MemorySource


def _digits(name: str) -> Dataset:
    """1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), from scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = MemorySource(digits.data, name, owned=True)
    names = np.array(digits.feature_names, object)
    return Dataset(source, names, target=digits.target, grid=Grid(("y", "x"), (8, 8)))


def _circles(name: str) -> Dataset:
    """5,000 points on two noisy concentric circles. The target is 1 on the inner one."""
    from sklearn.datasets import make_circles

    points, inner = make_circles(5000, factor=0.3, noise=0.05, random_state=0)
    source = MemorySource(points, name, owned=True)
    return Dataset(source, np.array(["x", "y"], object), target=inner)


def _wine(name: str) -> Dataset:
    """13 measurements of 178 wines from three cultivars (Forina and others, UCI)."""
    from sklearn.datasets import load_wine

    wine = load_wine()
    source = MemorySource(wine.data, name, owned=True)
    return Dataset(source, np.array(wine.feature_names, object), target=wine.target)


def _signals(name: str) -> Dataset:
    """5,000 readings of six sensors, each a mixture of a sine, a square wave, a saw and spikes."""
    random, time = np.random.default_rng(0), np.arange(5000)
    spikes = random.laplace(size=len(time)) ** 3 / 30
    waves = [np.sin(time / 17), np.sign(np.sin(time / 41)), time % 73 / 36 - 1, spikes]
    readings = np.transpose(waves) @ random.standard_normal((4, 6))
    readings += 0.01 * random.standard_normal(readings.shape)
    sensors = np.array([f"sensor{number}" for number in range(6)], object)
    return Dataset(MemorySource(readings, name, owned=True), sensors)


def _swiss_roll(name: str) -> Dataset:
    """5,000 points on a rolled-up sheet. The target is the position along the roll."""
    from sklearn.datasets import make_swiss_roll

    points, position = make_swiss_roll(5000, random_state=0)
    source = MemorySource(np.ascontiguousarray(points), name, owned=True)
    return Dataset(source, np.array(["x", "y", "z"], object), target=position)


_EXAMPLES = {
    f"{EXAMPLE}digits": _digits,
    f"{EXAMPLE}circles": _circles,
    f"{EXAMPLE}swiss_roll": _swiss_roll,
    f"{EXAMPLE}wine": _wine,
    f"{EXAMPLE}signals": _signals,
}


def read_example(request: Request) -> Dataset:
    name = request.options.path
    if name not in _EXAMPLES:
        raise DataError(f'There is no "{name}". {suggestion(name, _EXAMPLES)}')
    return select_from_matrix(_EXAMPLES[name](name), request, request.own_labels)
