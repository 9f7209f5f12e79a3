"""Makes a few labels count as many."""

from functools import cache
from importlib import import_module
from pathlib import Path

import dimpipe
from dimpipe.storage import labels


@cache
def _modules_with(name):
    """Imported now: one that is imported under a patch would keep the patched value for good."""
    root = Path(dimpipe.__file__).parent
    paths = (path for path in root.rglob("*.py") if f" {name}" in path.read_text())
    names = (".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths)
    modules = [import_module(one) for one in names]
    return [module for module in modules if hasattr(module, name)]


def set_band(monkeypatch, rows):
    sizes = {"BAND": rows, "GRAIN": min(rows, labels.GRAIN)}
    for name, modules in {name: _modules_with(name) for name in sizes}.items():
        for module in modules:
            monkeypatch.setattr(module, name, sizes[name])
