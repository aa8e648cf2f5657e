"""The encodings of packed weights, alone and as experts, against a bare read and our own kernels in bf16."""

import copy
from dataclasses import dataclass
from functools import partial

import torch

import cutlass_ops
from cutlass_ops.bench.baselines import HUMMING, Adapter, humming
from cutlass_ops.bench.cases import FLOOR, Suite, Target
from cutlass_ops.bench.inputs import MLP, MLP_ROWS, Inputs, floor_bytes
from cutlass_ops.bench.kernel_case import Problem
from cutlass_ops.bench.suites import grouped
from cutlass_ops.bench.suites.matmul import Gemm
from cutlass_ops.kernels.gemm.formats.encoding import E8M0
from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.packed_weight import PackedWeight

TOLERANCE = 2**-7  # The weights are rounded to bf16, and so is the result.
GPT_OSS_UP, GPT_OSS_DOWN = (32, 5760, 2880), (32, 2880, 2880)


def random_weight(name: str, k: int, n: int, device: str, *stack: int) -> PackedWeight:
    """Returns a weight of order `1 / sqrt(K)`, in the encoding's largest groups. Integers are symmetric."""
    encoding = packed_layout.encoding_of(name)
    bits, group, dtype = (
        encoding.bits[0],
        max(size for size in encoding.groups if size and k % size == 0),
        encoding.scales[0],
    )
    shape, data_dtype = packed_layout.data_like(k, n, bits, name == "int", encoding)
    if bits == 4:
        data = torch.randint(-(2**31), 2**31, (*stack, *shape), dtype=data_dtype, device=device)
    else:
        data, group = torch.randn(*stack, *shape, device=device).to(data_dtype), k
    scales, column_scales = (0.5 + torch.rand(*stack, k // group, n, device=device)) * k**-0.5 / 3, None
    if encoding.has_column_scales:
        scales, column_scales = scales * k**0.5, torch.full((*stack, n), k**-0.5, device=device)
    scales = (scales.log2() + 127 if dtype == E8M0 else scales).to(dtype)
    return PackedWeight(data, scales, k=k, bits=bits, signed=name == "int", encoding=name, column_scales=column_scales)


def nbytes(weight: PackedWeight) -> int:
    return sum(tensor.nbytes for tensor in weight.buffers())


def _copies(weight: PackedWeight, count: int) -> list[PackedWeight]:
    return [weight, *(copy.deepcopy(weight) for _ in range(count - 1))]


@dataclass(frozen=True)
class Encoded(Gemm):
    encoding: str

    label = "packed"

    def problem(self, make: Inputs) -> Problem:
        a = make.activations(self.m, self.k, "bf16")
        weight = random_weight(self.encoding, self.k, self.n, make.device)
        ours = [partial(cutlass_ops.mixed_mm, a, each) for each in _copies(weight, make.copies(nbytes(weight)))]
        dense = make.rotation(weight.dequantize(torch.bfloat16).T.contiguous().T)
        baselines = {"cublas": [partial(torch.mm, a, *each) for each in dense]}
        floor = floor_bytes(a, nbytes(weight), self.n)
        return Problem(ours, baselines, lambda: a.float() @ weight.dequantize(), TOLERANCE, floor)  # type: ignore[arg-type]


@dataclass(frozen=True)
class PackedExperts(grouped.Experts):
    """`mode` is the encoding."""

    label = "packed_grouped"

    def optional_baselines(self) -> dict[str, Adapter]:
        return {HUMMING: humming.grouped_mm}

    def problem(self, make: Inputs) -> Problem:
        (sizes, _), stack = self.routing(), random_weight(self.mode, self.k, self.n, make.device, self.groups)
        a, offs = make.activations(int(sizes.sum()), self.k, "bf16"), sizes.cumsum(0).to(make.device, torch.int32)
        read = nbytes(stack) * int(sizes.count_nonzero()) // self.groups
        ours = [partial(cutlass_ops.grouped_mm, a, each, offs) for each in _copies(stack, make.copies(read))]
        wide = stack.dequantize(torch.bfloat16).mT.contiguous().mT

        def expected() -> torch.Tensor:
            return torch.cat([x.float() @ b.float() for x, b in zip(a.split(sizes.tolist()), wide, strict=True)])

        in_bf16 = [partial(cutlass_ops.grouped_mm, a, b, offs) for (b,) in make.rotation(wide, nbytes=4 * read)]
        return Problem(ours, {}, expected, TOLERANCE, read + a.nbytes + 2 * len(a) * self.n, {"bf16": in_bf16})


def _experts(*tokens: int) -> list[PackedExperts]:
    shapes = [(grouped.QWEN_UP, "int"), (grouped.QWEN_DOWN, "int"), (GPT_OSS_UP, "mxfp4"), (GPT_OSS_DOWN, "mxfp4")]
    return [PackedExperts(*shape, count, encoding) for shape, encoding in shapes for count in tokens]


SUITE = Suite(
    "packed",
    "mixed_mm in each encoding against cuBLAS in bf16, and grouped_mm on 4-bit experts",
    [
        *(Target(name, [Encoded(m, *MLP, name) for m in MLP_ROWS]) for name in ("mxfp4", "nvfp4", "nf4", "fp8")),
        Target("4-bit experts, decode, over a bare read", _experts(*grouped.TOKENS[:2]), 0.8, versus=FLOOR),
        Target("4-bit experts, decode, over Humming", _experts(*grouped.TOKENS[:2]), 1.0, versus=HUMMING),
        Target("4-bit experts, prefill, over ours in bf16", _experts(*grouped.TOKENS[2:]), versus="bf16"),
    ],
)
