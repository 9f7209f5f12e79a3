"""Peers that any module of trials can use."""

from workflows.survey.trial import Peer


def sklearn_peer(path: str, rows_from_fit: bool = False, **parameters) -> Peer:
    module, name = path.split(".")

    def build():
        from importlib import import_module

        return getattr(import_module(f"sklearn.{module}"), name)(**parameters)

    return Peer(f"`{name}`", build, rows_from_fit)
