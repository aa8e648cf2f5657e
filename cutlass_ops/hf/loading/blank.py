"""Tensors of zeros on the CPU that take no memory, so that a model of any size can be optimized and traced."""

import mmap
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.


def blank(like: Tensor) -> Tensor:
    """Returns zeros in the layout of a dense meta tensor. A page takes memory only once it is written."""
    if is_traceable_wrapper_subclass(like):
        return transform_subclass(like, lambda _, inner: blank(inner))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, max(like.numel(), 1) * like.itemsize, flags=flags)
    return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())


def fill_with_blanks(module: nn.Module) -> None:
    """Replaces each meta tensor of the module. Tied weights stay tied."""
    slots: list[Any] = [(held, name) for x in module.modules() for held in (x._parameters, x._buffers) for name in held]
    tensors = {id(x): x for held, name in slots if (x := held[name]) is not None and x.is_meta}
    filled = {
        key: nn.Parameter(blank(x), requires_grad=False) if isinstance(x, nn.Parameter) else blank(x)
        for key, x in tensors.items()
    }
    for held, name in slots:
        held[name] = filled.get(id(held[name]), held[name])
