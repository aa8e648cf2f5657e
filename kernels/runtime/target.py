"""What the choice of a kernel needs to know about a GPU."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    arch: str  # such as "sm90"
    sm_count: int
    name: str


_NAMED = {"sm90": Target("sm90", 132, "NVIDIA H100")}


def named_target(arch: str) -> Target:
    """A typical card of an architecture, for work without a GPU."""
    if arch not in _NAMED:
        raise ValueError(f"target is {arch!r}; it must be one of {', '.join(_NAMED)}")
    return _NAMED[arch]


def target_of(device: torch.device) -> Target | None:
    """The card behind a device, or None if it is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    return gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def gpu_target(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    return Target(f"sm{card.major}{card.minor}", card.multi_processor_count, card.name)
