"""Finds a package's modules, and defers work until a module is imported."""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def modules_with(attribute: str, package: str) -> list[ModuleType]:
    """Returns the package's modules that define `attribute`, sorted by name."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = (importlib.import_module(f"{package}.{module.name}") for module in found)
    return [module for module in modules if hasattr(module, attribute)]


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with the module: now if it is loaded, else when someone else has imported it."""
    if name in sys.modules:
        action(importlib.import_module(name))
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.name = name
        self.action = action
        self.searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self.action(module)

        spec.loader.exec_module = execute_then_act
        return spec
