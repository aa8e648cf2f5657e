"""What the choice of a kernel needs to know about a GPU."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    arch: str  # such as "sm90"
    sm_count: int
    name: str


_NAMED = {
    target.arch: target
    for target in (
        Target("sm80", 108, "NVIDIA A100"),
        Target("sm86", 72, "NVIDIA A10"),
        Target("sm89", 142, "NVIDIA L40S"),
        Target("sm90", 132, "NVIDIA H100"),
        Target("sm100", 148, "NVIDIA B200"),
        Target("sm103", 148, "NVIDIA B300"),
        Target("sm110", 20, "NVIDIA Thor"),
        Target("sm120", 170, "NVIDIA GeForce RTX 5090"),
        Target("sm121", 48, "NVIDIA GB10"),
    )
}
NAMED_ARCHS = tuple(_NAMED)
INTERPRETER = Target("sm0", 16, "Triton's interpreter")


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm"))


def named_target(arch: str) -> Target:
    """Returns a typical card of an architecture, for work without a GPU."""
    if arch not in _NAMED:
        raise ValueError(f"target is {arch!r}; it must be one of {', '.join(_NAMED)}")
    return _NAMED[arch]


def target_of(device: torch.device) -> Target | None:
    """Returns the card behind a device, or None if it is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.cuda is None:
        return None
    return gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def gpu_target(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    return Target(f"sm{card.major}{card.minor}", card.multi_processor_count, card.name)
