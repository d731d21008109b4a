"""An optimizing compiler for PyTorch models that score a batch of independent rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowforge import models
    from rowforge.api import compile, load
    from rowforge.readers import read

__all__ = ["compile", "load", "models", "read"]

_HOMES = {"compile": "api", "load": "api", "read": "readers"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `rowforge --help` doesn't wait for torch.
    if name == "models":
        return import_module("rowforge.models")
    if name in _HOMES:
        return getattr(import_module(f"rowforge.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'rowforge' has no attribute {name!r}")
