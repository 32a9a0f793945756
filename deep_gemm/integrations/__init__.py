"""The ways into other libraries. None of them is a dependency, so nothing here imports one until it is used."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name == "transformers":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
