"""Where in the user's model a node came from."""

import functools
import re
from pathlib import Path

import torch
from torch.fx import Node

from cutlass_ops import settings

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (Path(torch.__file__).parent, Path(settings.__file__).parent)
# Dynamo names a module by the expression that reaches it, such as L['self']._modules['layers'][0].
_ROOT = re.compile(r"^L\['self'\]|^L\['args'\]\[0\]|\._modules\b|\._orig_mod\b|^[LG](?=\[)")
_INDEX = re.compile(r"\[slice\([^]]*\)\]|\['?([^]']*)'?\]")


def source_of(node: Node) -> str:
    """Returns the innermost line that is not in PyTorch, torchao or this package."""
    return _innermost_line(node.meta.get("stack_trace") or "")


def module_of(node: Node) -> str:
    """Returns the path of the innermost module, such as "layers.0.mlp". A backward node has that of its forward."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next((path for path, _ in reversed(stack.values())), "")
    return _INDEX.sub(lambda index: f".{index[1]}" if index[1] else "", _ROOT.sub("", path)).lstrip(".")


@functools.lru_cache(maxsize=1024)
def _innermost_line(trace: str) -> str:
    frames = [(Path(path), line) for path, line in _FRAME.findall(trace)]
    outside = [
        (path, line)
        for path, line in frames
        if "torchao" not in path.parts and not any(path.is_relative_to(library) for library in _LIBRARIES)
    ]
    return "{}:{}".format(*(outside or frames)[-1]) if frames else ""
