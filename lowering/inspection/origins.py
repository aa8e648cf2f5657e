"""Where in the user's model a node came from."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import FrameSummary, format_list
from typing import Any

import torch
from torch.fx import Node

from cutlass_ops import settings
from cutlass_ops.lowering.patches.inspection.new_nodes import watching_new_nodes

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (Path(torch.__file__).parent, Path(settings.__file__).parent)
# Dynamo names a module by the expression that reaches it, such as L['self']._modules['layers'][0].
_ROOT = re.compile(r"^L\['self'\]|^L\['args'\]\[0\]|\._modules\b|\._orig_mod\b|^[LG](?=\[)")
_INDEX = re.compile(r"\[slice\([^]]*\)\]|\['?([^]']*)'?\]")


def source_of(node: Node) -> str:
    """Returns the innermost line that is not in PyTorch, torchao or this package."""
    return innermost_line(node.meta.get("stack_trace") or "")


def module_of(node: Node) -> str:
    """Returns the path of the innermost module, such as "layers.0.mlp". A backward node has that of its forward."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    return _INDEX.sub(lambda index: f".{index[1]}" if index[1] else "", _ROOT.sub("", path)).lstrip(".")


@functools.lru_cache(maxsize=1024)
def innermost_line(trace: str) -> str:
    frames = _FRAME.findall(trace)
    outside = [(path, line) for path, line in frames if not _is_library(path)]
    return "{}:{}".format(*(outside or frames)[-1]) if frames else ""


def with_origins(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Calls a function under `make_fx`, and gives each node the line and the module that dynamo would give it."""
    outermost = sys._getframe()

    @functools.cache
    def paths_in(root: torch.nn.Module) -> dict[torch.nn.Module, str]:
        return {module: path for path, module in root.named_modules()}

    def note_origin(node: Node) -> None:
        modules, line = [], None
        frame = sys._getframe().f_back
        while frame is not None and frame is not outermost:
            code = frame.f_code
            if code is torch.nn.Module._call_impl.__code__:
                modules.append(frame.f_locals["self"])
            elif line is None and not _is_library(code.co_filename):
                line = node.meta["stack_trace"] = _formatted(code.co_filename, frame.f_lineno, code.co_name)
            frame = frame.f_back
        if modules and (path := paths_in(modules[-1]).get(modules[0])):
            node.meta["nn_module_stack"] = {path: (path, type(modules[0]))}

    with watching_new_nodes(note_origin):
        return function(*args)


@functools.cache
def _is_library(name: str) -> bool:
    path = Path(name)
    return "torchao" in path.parts or any(path.is_relative_to(library) for library in _LIBRARIES)


@functools.cache
def _formatted(path: str, line: int, function: str) -> str:
    return format_list([FrameSummary(path, line, function)])[0]
