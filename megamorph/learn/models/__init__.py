"""The models of `Study.fit`. `registry` lists them, and `base` defines the interface that they implement.

A submodule is imported when it is first accessed as an attribute, so that the registry can refer to every model
without importing scikit-learn.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if not TYPE_CHECKING:  # A type checker resolves the submodules itself, and so reports a misspelled name.

    def __getattr__(name: str) -> ModuleType:
        if find_spec(f"{__name__}.{name}") is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")
