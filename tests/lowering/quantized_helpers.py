"""Inputs and layers in int8, in blockwise FP8 and with integer weights, and what each computes in float64."""

from contextlib import contextmanager
from unittest import mock

import torch

from tests.lowering.helpers import BF16, fp8

BF16_EPS = torch.finfo(BF16).eps
ONE_BY_128, SQUARE_128 = 4, 5  # `ScalingType`'s values


def integers(*shape, dtype=torch.int8, device="cpu"):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=device)


def scales(*shape, size=0.01, dtype=torch.float32, device="cpu"):
    return ((torch.rand(shape, device=device) + 0.5) * size).to(dtype)


def block_inputs(m=5, n=384, k=256, device="cpu"):
    """`x`, `w` and their scales, in the layouts that `_scaled_mm` takes once `w` and its scales are transposed."""
    depth, width = -(-k // 128), -(-n // 128)
    scale_x, scale_w = scales(depth, m, size=0.3, device=device).t(), scales(width, depth, size=0.3, device=device)
    return fp8(m, k, device=device), fp8(n, k, device=device), scale_x, scale_w


def exact_block_linear(x, w, scale_x, scale_w):
    (n, k), spread = w.shape, torch.repeat_interleave
    wide_w = w.double() * spread(spread(scale_w, 128, 0), 128, 1)[:n, :k]
    return (x.double() * spread(scale_x, 128, 1)[:, :k]) @ wide_w.t()


def torchao_config(name, granularity="row", asymmetric=False):
    from torchao import quantization as ao

    by = {"row": ao.PerRow(), "tensor": ao.PerTensor()}.get(granularity) or ao.PerGroup(granularity)
    # torchao would change Inductor's config for the whole process.
    if name == "weight only":
        return ao.Int8WeightOnlyConfig(granularity=by, set_inductor_config=False)
    if name == "blockwise":
        blocks = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
        return ao.Float8DynamicActivationFloat8WeightConfig(granularity=blocks, set_inductor_config=False)
    mapping = ao.MappingType.ASYMMETRIC if asymmetric else ao.MappingType.SYMMETRIC
    return ao.Int8DynamicActivationInt8WeightConfig(mapping, granularity=by, set_inductor_config=False)


def quantized(module, *config, dtype=BF16, device="cpu", **options):
    from torchao.quantization import quantize_

    module = module.to(device, dtype).requires_grad_(False)
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):
        quantize_(module, torchao_config(*config, **options))
    return module


def relu_layer(k=256, n=128):
    return torch.nn.Sequential(torch.nn.Linear(k, n), torch.nn.ReLU())


class GatedMLP(torch.nn.Module):
    def __init__(self, width=128, hidden=256):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return x + self.down(torch.nn.functional.silu(self.gate(x)) * self.up(x))


@contextmanager
def torchao_as_on_a_gpu():
    """On a CPU, torchao spells its int8 matmul in other ways, which depend on the processor."""
    with (
        mock.patch("torchao.kernel.intmm._is_device", lambda *_: False),
        mock.patch("torchao.kernel.intmm.safe_int_mm", torch._int_mm),
    ):
        yield
