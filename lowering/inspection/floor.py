"""The least time in which a card can do some work: that of its bytes or of its arithmetic, whichever is longer."""

import torch

from cutlass_ops.kernels.runtime.target import NAMED_ARCHS, Target, capability, named_target
from cutlass_ops.lowering.inspection.work import Work

_READ_SHARE = 3.1 / 3.35  # of an H100's rated bandwidth, which a kernel that only reads reaches
# As rated for each named target: TB/s, and dense 16-bit TFLOP/s with fp32 sums.
RATED = {
    "sm80": (2.04, 312), "sm86": (0.6, 125), "sm89": (0.864, 362), "sm90": (3.35, 989), "sm100": (8.0, 2250),
    "sm103": (8.0, 2250), "sm110": (0.273, 258), "sm120": (1.79, 209), "sm121": (0.273, 125),
}  # fmt: skip


def floor_us(work: Work, target: Target, device: torch.device) -> float:
    """A card that is present gives its own bandwidth. Its arithmetic is that of its named target, by their SMs."""
    arch = min(NAMED_ARCHS, key=lambda arch: abs(capability(arch) - capability(target.arch)))
    terabytes, teraflops = RATED[arch]
    if target != named_target(arch) and device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        terabytes = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8e12 or terabytes
    rate = teraflops * target.sm_count / named_target(arch).sm_count * 2 / work.dtype.itemsize
    return max(work.bytes / (terabytes * _READ_SHARE), work.flops / rate) / 1e6
