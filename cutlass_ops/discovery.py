"""Finds the modules of a package, so that a new rewrite or lowering is one new file."""

import importlib
import pkgutil
from types import ModuleType


def modules_with(attribute: str, package: str) -> list[ModuleType]:
    """The package's modules that define `attribute`, by name."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = (importlib.import_module(f"{package}.{module.name}") for module in found)
    return [module for module in modules if hasattr(module, attribute)]
